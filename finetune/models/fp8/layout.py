"""A matrix in FP8: an e4m3 code for each weight, and a scale for each block. A weight is its code times its scale.

The blocks at the last rows and columns may be partial. A scale for each output channel is a block of one whole row.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import product
from typing import ClassVar

import torch
from torch import nn

FP8 = torch.float8_e4m3fn
Block = tuple[int, int]
"""The numbers of rows and of columns that share a scale."""
_SCALE_BYTES = 4


def by_block(values: torch.Tensor, grid: torch.Tensor, block: Block) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
    """Pair the blocks of `values`, [..., rows, width], with their entries in `grid`, [..., block rows, block columns].

    Each pair is two views, [..., n, height, m, breadth] and [..., n, 1, m, 1]. The first pair has all the whole blocks,
    and at most three more have the partial ones.
    """
    for (rows, down), (columns, across) in product(*map(_runs, values.shape[-2:], block)):
        entries = grid[..., down, across]
        blocks = values[..., rows, columns].unflatten(-1, (entries.shape[-1], -1))
        yield blocks.unflatten(-3, (entries.shape[-2], -1)), entries[..., :, None, :, None]


def _runs(size: int, block: int) -> Iterator[tuple[slice, slice]]:
    """Along one axis, yield the elements and the grid entries of the whole blocks, and then of a partial one."""
    if whole := size // block:
        yield slice(whole * block), slice(whole)
    if size % block:
        yield slice(whole * block, size), slice(whole, whole + 1)


def scale_blocks(values: torch.Tensor, scales: torch.Tensor, block: Block) -> torch.Tensor:
    """Multiply each block of `values` by its fp32 scale, in place. The product is in fp32, and is rounded once."""
    for blocks, scale in by_block(values, scales, block):
        blocks.mul_(scale)
    return values


def decode(codes: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """Return the values of e4m3 codes that are given as bytes. Each of our dtypes holds them exactly."""
    if codes.is_cuda:
        # This is a conversion, which needs no FP8 arithmetic and so runs on any GPU.
        return codes.view(FP8).to(dtype, memory_format=torch.contiguous_format)
    # The CPU converts one code at a time, and MPS cannot. With its bits moved into an fp16, a code is 256 times less.
    bits = codes.view(torch.int8).to(torch.int16, memory_format=torch.contiguous_format)
    return bits.mul_(1 << 7).bitwise_and_(~(1 << 14)).view(torch.float16).to(dtype).mul_(256)


@dataclass(frozen=True)
class Fp8Layout:
    """How an FP8 matrix of [rows, width] lies in memory: its codes, any padding, and then its scales in fp32."""

    kind: ClassVar[str] = "FP8"
    rows: int
    width: int
    block: Block
    parts: int = 1
    """The number of equally tall matrices in it that each have their own blocks, as an expert's gate and up do."""

    @property
    def grid(self) -> tuple[int, int, int]:
        """The shape of the scales: [parts, block rows, block columns]."""
        return self.parts, -(-(self.rows // self.parts) // self.block[0]), -(-self.width // self.block[1])

    @property
    def code_bytes(self) -> int:
        """The size of the codes alone."""
        return self.rows * self.width

    @property
    def nbytes(self) -> int:
        """The size of the codes and the scales together."""
        return self.code_bytes + self._padding + math.prod(self.grid) * _SCALE_BYTES

    @property
    def _padding(self) -> int:
        return -self.code_bytes % _SCALE_BYTES

    def after_codes(self, scales: torch.Tensor) -> torch.Tensor:
        """Return the flat bytes that follow the codes, given the fp32 scales."""
        return nn.functional.pad(scales.flatten().view(torch.uint8), (self._padding, 0))

    def dequantize(self, packed: torch.Tensor) -> torch.Tensor:
        """Map a layer's flat parameter to its matrix, [rows, width], or several to [experts, rows, width].

        The result has the dtype of `packed`.
        """
        content = packed.detach().view(torch.uint8)
        scales = content[..., self.code_bytes + self._padding :]
        if scales.storage_offset() % _SCALE_BYTES:
            # A gathered weight may begin at any offset in the all-gather's buffer, but a view as fp32 must be aligned.
            scales = scales.clone(memory_format=torch.contiguous_format)
        values = decode(content[..., : self.code_bytes], packed.dtype)
        by_part = values.unflatten(-1, (self.parts, -1, self.width))
        scale_blocks(by_part, scales.view(torch.float32).unflatten(-1, self.grid), self.block)
        return values.unflatten(-1, (self.rows, self.width))

    def multiply(self, inputs: torch.Tensor, packed: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
        """Map [..., width] to [..., rows], without gradients."""
        return nn.functional.linear(inputs, self.dequantize(packed), bias)
