"""The operations of a decoder block and of the loss, each in a plain torch version and a fast one.

A caller chooses the fast version with `fast=True`. `selection.py` decides, before step 1, which of them a run may use.
"""

from typing import Literal

KernelName = Literal["attention", "rms_norm", "rotary", "swiglu", "cross_entropy"]
FastKernels = frozenset[KernelName]
"""The kernels whose fast version is in use. All others run as plain torch operations."""
