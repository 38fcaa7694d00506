"""Choosing the dtype that a model computes in."""

from collections.abc import Sequence

import torch

from finetune.config.schema import Precision
from finetune.errors import UserError

DTYPES: dict[Precision, torch.dtype] = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}


def has_bf16(device: torch.device) -> bool:
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return device.type == "cpu" or (device.type == "mps" and torch.backends.mps.is_macos_or_newer(14, 0))


def choose_precision(
    allowed: Sequence[Precision], stored: torch.dtype, device: torch.device, bf16_works: bool
) -> Precision:
    """The best of the allowed precisions for weights stored as `stored`."""
    preferred: list[Precision]
    if device.type == "cpu":
        # Most processors emulate 16-bit arithmetic, several times slower.
        preferred = ["fp32", "bf16", "fp16"]
    elif stored == torch.float16:
        # bf16 would round away three bits of each weight.
        preferred = ["fp16", "bf16", "fp32"]
    else:
        preferred = ["bf16", "fp16", "fp32"]
    for precision in preferred:
        if precision in allowed and (precision != "bf16" or bf16_works):
            return precision
    raise UserError("bf16 was asked for, but this device has none. Set model.dtype to fp16 or fp32.")
