"""How much of an update survives rounding to FP8, and how fast the CPU dequantizes."""

import timeit
from functools import partial

import torch

from finetune.checkpoint.requantize import requantize
from finetune.models.fp8.layout import FP8, Fp8Layout, decode

LAYOUT = Fp8Layout(2048, 6144, (128, 128))
"""One matrix of an expert of GLM-5."""
UPDATE_SIZES = (0.001, 0.01, 0.03, 0.1, 0.3)


def main() -> None:
    """Print both measurements, for normally distributed weights and an update of rank 16."""
    torch.manual_seed(0)
    weight, zeros = torch.randn(LAYOUT.rows, LAYOUT.width) / 50, torch.zeros(LAYOUT.grid[1:])
    codes, scales, _ = requantize(weight, torch.zeros_like(weight, dtype=torch.uint8), zeros, LAYOUT.block)
    packed = torch.cat([codes.view(-1), LAYOUT.after_codes(scales)]).view(torch.float32)
    base, direction = LAYOUT.dequantize(packed), torch.randn(LAYOUT.rows, 16) @ torch.randn(16, LAYOUT.width)
    print("| Update, as a share of the weights' norm | Kept | Noise |\n|---|---|---|")
    for size in UPDATE_SIZES:
        tuned = base + direction * (size * base.norm() / direction.norm())
        survival = requantize(tuned, codes, scales, LAYOUT.block)[2]
        print(f"| {size:.1%} | {survival.kept:.0%} | {survival.noise:.0%} |")
    for name, call in (("Our decoding", partial(decode, codes, torch.float32)), ("torch's", codes.view(FP8).float)):
        print(f"{name}: {min(timeit.repeat(call, number=1, repeat=7)) / codes.numel() * 1e9:.2f} ns a weight")


if __name__ == "__main__":
    main()
