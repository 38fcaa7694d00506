"""Chooses the dtype that a model computes in."""

from collections.abc import Sequence

import torch

from finetune.config.schema import Precision
from finetune.errors import UserError

DTYPES: dict[Precision, torch.dtype] = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}
"""These are the precisions, in the order in which a GPU prefers them."""


def has_bf16(device: torch.device) -> bool:
    """Tell whether a device can compute in bf16. A GPU that only emulates it does not count."""
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return device.type == "cpu" or (device.type == "mps" and torch.backends.mps.is_macos_or_newer(14, 0))


def choose_precision(
    allowed: Sequence[Precision], stored: torch.dtype, device: torch.device, bf16_works: bool
) -> Precision:
    """Return the best of the `allowed` precisions on `device`, for weights whose files have the dtype `stored`."""
    # Most CPUs emulate 16-bit arithmetic, several times more slowly. bf16 would drop three bits of an fp16 weight.
    best: Precision = "fp32" if device.type == "cpu" else "fp16" if stored == torch.float16 else "bf16"
    for precision in (best, *DTYPES):
        if precision in allowed and (precision != "bf16" or bf16_works):
            return precision
    raise UserError("The settings ask for bf16 arithmetic, but this device has none. Set model.dtype to fp16 or fp32.")
