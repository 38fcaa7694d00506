"""Describes the GPUs that can be modelled. Each rate is an assumption about good kernels, and none was measured."""

from typing import NamedTuple


class Card(NamedTuple):
    """The size of one GPU model, and the rates that it is assumed to sustain."""

    capability: int
    multiprocessors: int
    memory_mib: int
    gemm_tflops: float
    """This is the rate of 16-bit matrix products."""
    fp32_tflops: float
    attention_tflops: float
    """This is the rate of the forward pass of torch's own flash or memory-efficient kernel."""
    memory_gb_s: float
    pinned_gb_s: float
    pageable_gb_s: float
    link_gb_s: float
    """This is the rate to the other ranks, one way: NVLink where the GPU has it, and otherwise PCIe."""


# fmt: off
CARDS = {
    #            sm  SMs  MiB      GEMM fp32 attn  memory pinned pageable link
    "h100": Card(90, 132,  81_079, 700,  45, 290,  2600,  40,    10,      350),
    "h200": Card(90, 132, 143_156, 700,  45, 290,  3900,  40,    10,      350),
    "a100": Card(80, 108,  81_153, 250,  17, 190,  1650,  22,     8,      220),
    "4090": Card(89, 128,  24_210, 150,  50, 135,   880,  22,    10,       12),
    "3090": Card(86,  82,  24_250,  65,  22,  58,   800,  22,     8,       10),
    "v100": Card(70,  80,  32_494,  95,  14,  35,   750,  11,     5,      120),
    "t4":   Card(75,  40,  14_917,  35,   5,  15,   250,  11,     5,        6),
}
# fmt: on

LAUNCH_SECONDS = 2.5e-6
"""Each kernel, fill or copy costs the GPU this long, however small it is."""
STRIDED_SHARE = 0.6
"""An elementwise kernel with an operand that is not contiguous reaches this share of the memory rate."""
ATTENTION_BACKWARD_SHARE = 0.86
"""Attention's backward pass reaches this share of the forward pass's rate."""
ATTENTION_LEAST_SECONDS = {"forward": 10e-6, "backward": 25e-6}
"""Attention takes at least this long, because a short sequence cannot fill the GPU."""
COLLECTIVE_SECONDS = 15e-6
"""This is the latency of an NCCL call."""
