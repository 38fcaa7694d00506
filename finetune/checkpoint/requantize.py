"""Rounds tuned weights back to FP8, and measures how much of the update survives that.

An e4m3 code has three bits of mantissa, and the base's weights lie exactly on codes. So an update of less than 3 to 6%
of a weight is rounded away.
"""

import math
from dataclasses import dataclass

import torch

from finetune.models.fp8.layout import FP8, Block, by_block, decode, scale_blocks

_LARGEST_CODE = 448
# Up to here, a value is as near to the largest code as any other is to its own.
_ROUNDS_TO_LARGEST = 464
# A block whose largest weight is below this code would lose its smaller weights' precision.
_LEAST_USED_RANGE = _LARGEST_CODE / 16
_ENOUGH_KEPT, _TOLERABLE_NOISE = 0.9, 0.5


@dataclass(frozen=True)
class Survival:
    """Sums over weights that compare the update, tuned - base, with the change that is stored, rounded - base."""

    update_squared: float = 0.0
    change_squared: float = 0.0
    product: float = 0.0

    def __add__(self, other: "Survival") -> "Survival":
        return Survival(
            self.update_squared + other.update_squared,
            self.change_squared + other.change_squared,
            self.product + other.product,
        )

    @property
    def kept(self) -> float:
        """The projection of the change onto the update, as a share of the update."""
        return self.product / self.update_squared

    @property
    def noise(self) -> float:
        """The norm of the rest of the change, as a share of the update's norm."""
        return math.sqrt(max(self.change_squared / self.update_squared - self.kept**2, 0))

    def describe(self, *, has_adapter: bool) -> str | None:
        """Give both figures, with advice if they are poor. Return None if no FP8 weight was updated."""
        if not self.update_squared:
            return None
        text = (
            f"Rounding to FP8 kept {self.kept:.1%} of the update to the FP8 weights, and added noise of "
            f"{self.noise:.1%} of the update's size."
        )
        if self.kept >= _ENOUGH_KEPT and self.noise <= _TOLERABLE_NOISE:
            return text
        command = f"finetune export RUN --out DIR{' --merge' if has_adapter else ''} --dtype bf16"
        adapter = ", or serve the base model with the unmerged adapter" if has_adapter else ""
        return f"{text} So this model may not behave like the one that was trained. Use `{command}`{adapter}."


def requantize(
    tuned: torch.Tensor, codes: torch.Tensor, scales: torch.Tensor, block: Block, *, power_of_two_scales: bool = False
) -> tuple[torch.Tensor, torch.Tensor, Survival]:
    """Return new codes and scales for fp32 weights, [rows, width], given the base's codes, as bytes, and its scales.

    A block keeps its scale while its weights suit that range, because another scale rounds every weight afresh and
    so adds noise. A block that has not changed keeps its codes too.
    """
    old = scales.float()
    base = scale_blocks(decode(codes, torch.float32), old, block)
    update = tuned - base
    largest, has_moved = _largest(tuned, old, block), _largest(update, old, block) > 0
    is_unsuited = (largest > _ROUNDS_TO_LARGEST * old) | (largest < _LEAST_USED_RANGE * old)
    fitted = (largest / _LARGEST_CODE).clamp_(min=torch.finfo(scales.dtype).tiny)
    fitted = fitted.log2().ceil().exp2() if power_of_two_scales else fitted
    new_scales = torch.where(has_moved & is_unsuited, fitted.to(scales.dtype), scales)
    new, scaled = new_scales.float(), tuned.clone()
    for blocks, scale in by_block(scaled, new, block):
        blocks.div_(scale)
    new_codes = scaled.clamp_(-_LARGEST_CODE, _LARGEST_CODE).to(FP8).view(torch.uint8)
    both = by_block(new_codes, has_moved, block), by_block(codes, has_moved, block)
    for (blocks, is_new), (before, _) in zip(*both, strict=True):
        blocks.copy_(blocks.where(is_new, before))
    change = scale_blocks(decode(new_codes, torch.float32), new, block).sub_(base)
    pairs = ((update, update), (change, change), (change, update))
    return new_codes, new_scales, Survival(*((left * right).sum().item() for left, right in pairs))


def _largest(values: torch.Tensor, like: torch.Tensor, block: Block) -> torch.Tensor:
    """Return the largest magnitude in each block, in a tensor like the scales."""
    largest = torch.empty_like(like)
    for blocks, entries in by_block(values.abs(), largest, block):
        entries.copy_(blocks.amax(dim=(-3, -1), keepdim=True))
    return largest
