"""The operations of a decoder block and of the loss, each in a plain torch version and a fast one.

A caller chooses the fast version with `fast=True`. Before step 1, `selection.py` compares each fast kernel with its
plain version, and the run uses only those that agree.
"""

from typing import Literal

KernelName = Literal["attention", "rms_norm", "rotary", "swiglu", "cross_entropy"]
FastKernels = frozenset[KernelName]
"""This set names the kernels whose fast version is in use. All others run as plain torch operations."""
