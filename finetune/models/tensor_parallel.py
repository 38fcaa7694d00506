"""Splitting a decoder's blocks for tensor parallelism: attention by its heads, and each MLP by its intermediate size.

A rank's layers become plain, smaller ones, so LoRA and quantization apply to them as to any other. As in Megatron-LM,
the first layers of attention and of an MLP are column-parallel (their output features are split) and the last is
row-parallel (its input features are). That leaves one all-reduce after attention, and one after the MLP. The family's
`BlockRules` say which layer is which.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate

import numpy as np
import torch
from torch import nn
from transformers import PreTrainedModel

from finetune.errors import UserError
from finetune.models.family import Family, Segment, find_blocks
from finetune.models.fp8.files import Fp8Source
from finetune.models.fp8.layout import Fp8Layout
from finetune.models.weights import plain_name
from finetune.storage.tensors import TensorSource, TensorSpec

# With fewer units than this for each rank, whole units would give the ranks shares that are too uneven.
_MIN_UNITS_PER_RANK = 8


@dataclass(frozen=True)
class TensorSlice:
    """A rank's part of a tensor. The tensor is seen as a matrix whose columns are its last dimension."""

    shape: tuple[int, ...]
    rows: np.ndarray
    columns: np.ndarray
    is_zero: bool = False
    """The bias of a row-parallel layer is zero on all ranks but the first, because their outputs are summed."""


@dataclass(frozen=True)
class Splitter:
    """Cuts the part that one of `ranks` tensor-parallel ranks holds out of each decoder block."""

    family: Family
    rank: int
    ranks: int
    unit: int = 1
    """A wide MLP is cut at multiples of this, which keeps blocks of quantized weights whole."""
    keeps_experts_whole: bool = False
    """Whether routed experts are cut at such multiples however narrow they are."""

    def check(self, meta_model: PreTrainedModel) -> None:
        """Raise a `UserError` if the model cannot be split, or not over this number of ranks."""
        family, blocks = self.family, self._blocks(meta_model).values()
        if family.remote_logits or not (family.verified or all(map(family.blocks.can_split, blocks))):
            raise UserError(
                "--tensor-parallel: we do not know how to split this model's blocks. Remove the flag, and use "
                "--quantize if the model does not fit on one GPU."
            )
        heads, kv_heads = _head_counts(meta_model)
        width = meta_model.config.get_text_config().intermediate_size
        counts = [n for n in range(1, heads + 1) if heads % n == width % n == 0 and 0 in (kv_heads % n, n % kv_heads)]
        if self.ranks not in counts:
            raise UserError(
                f"--tensor-parallel is {self.ranks}, which cannot evenly split {heads} query heads, {kv_heads} KV "
                f"heads and an MLP width of {width}. The counts that work are {', '.join(map(str, counts))}."
            )

    def split(self, model: PreTrainedModel) -> dict[str, TensorSlice]:
        """Shrink the layers, whose weights are not yet loaded, and return this rank's slices by plain tensor name."""
        heads, kv_heads = _head_counts(model)
        slices = {}
        for block_name, block in self._blocks(model).items():
            for name, parameter in (*block.named_parameters(), *block.named_buffers()):
                # An adapter on experts is named after their module. Its `parameter_name` says which tensor it adapts.
                target = getattr(block.get_submodule(name.rpartition(".lora_")[0]), "parameter_name", "")
                if own := self._slice(f"{name}.{target}", tuple(parameter.shape), heads, kv_heads):
                    slices[plain_name(f"{block_name}.{name}")] = own
                    parameter.data = parameter.new_empty(own.shape)
            for module in block.modules():
                if type(module) is nn.Linear:
                    module.out_features, module.in_features = module.weight.shape
                if hasattr(module, "num_key_value_groups"):
                    vars(module)["num_key_value_groups"] = heads // max(kv_heads, self.ranks)
                self.family.blocks.after_split(module)
        return slices

    def summed(self, model: PreTrainedModel) -> list[str]:
        """Return the names of the modules whose outputs must be all-reduced: each MLP, and attention's last layer."""
        return [
            f"{block_name}.{name}"
            for block_name, block in self._blocks(model).items()
            for name, _ in block.named_modules()
            if name == "mlp" or self.family.blocks.row_parallel.get(name.rpartition(".")[2]) == "heads"
        ]

    def _blocks(self, model: PreTrainedModel) -> dict[str, nn.Module]:
        return {name: block for name, block in find_blocks(model).items() if self.family.part_of(name) == "language"}

    def _slice(self, name: str, shape: tuple[int, ...], heads: int, kv_heads: int) -> TensorSlice | None:
        """Return this rank's part of a tensor, or None if every rank holds it whole."""
        path, by_output, by_input = name.split("."), self.family.blocks.column_parallel, self.family.blocks.row_parallel
        layer = next((each for each in path if each in by_output or each in by_input), None)
        # Of a layer's two LoRA matrices, only one has the dimension that is split.
        if layer is None or ("lora_A" if layer in by_output else "lora_B") in path:
            return None
        # Experts are too narrow to be even as well as whole, and being quantized matters more.
        fewest = 1 if self.keeps_experts_whole and "experts" in path else _MIN_UNITS_PER_RANK
        rows, columns = np.arange(math.prod(shape[:-1])), np.arange(shape[-1])
        if layer in by_input and len(shape) == 1:
            return TensorSlice(shape, rows, columns, is_zero=self.rank > 0)
        if layer in by_input or len(shape) == 1:
            own = self._own_indices(by_output.get(layer) or [by_input[layer]], shape[-1], heads, kv_heads, fewest)
            return TensorSlice((*shape[:-1], len(own)), rows, own)
        if len(shape) == 3 and shape[1] == 1:
            # A depthwise convolution is [channels, 1, kernel_size].
            own = self._own_indices(by_output[layer], shape[0], heads, kv_heads, fewest)
            return TensorSlice((len(own), *shape[1:]), own, columns)
        own = self._own_indices(by_output[layer], shape[-2], heads, kv_heads, fewest)
        return TensorSlice((*shape[:-2], len(own), shape[-1]), rows.reshape(-1, shape[-2])[:, own].ravel(), columns)

    def _own_indices(
        self, segments: Sequence[Segment], size: int, heads: int, kv_heads: int, fewest: int
    ) -> np.ndarray:
        """Return this rank's indices along a dimension that holds these segments one after another.

        An MLP is cut at multiples of `unit` if that leaves each rank at least `fewest` units.
        """
        shares = [{"heads": heads, "kv_heads": kv_heads, "intermediate": 1}[segment] for segment in segments]
        sizes, own = [size * share // sum(shares) for share in shares], []
        for segment, share, length, end in zip(segments, shares, sizes, accumulate(sizes), strict=True):
            is_wide = length % self.unit == 0 and length >= fewest * self.unit * self.ranks
            units = share if segment != "intermediate" else length // self.unit if is_wide else length
            first = units * self.rank // self.ranks
            # With more ranks than KV heads, several ranks hold the same one.
            last = max(units * (self.rank + 1) // self.ranks, first + (segment == "kv_heads"))
            own.append(end - length + np.arange(first * (length // units), last * (length // units)))
        return np.concatenate(own)


def _head_counts(model: PreTrainedModel) -> tuple[int, int]:
    config = model.config.get_text_config()
    return config.num_attention_heads, getattr(config, "num_key_value_heads", None) or config.num_attention_heads


class SplitWeights:
    """A `TensorSource` with another source's tensors as one rank holds them. Only that rank's rows are read."""

    def __init__(self, source: TensorSource, slices: Mapping[str, TensorSlice]) -> None:
        self._source, self._slices = source, slices
        self.specs = {
            name: TensorSpec(slices[name].shape, spec.dtype) if name in slices else spec
            for name, spec in source.specs.items()
        }

    def read(self, name: str, start: int, stop: int) -> torch.Tensor:
        """Return the elements from `start` to `stop` of this rank's flattened part of a tensor."""
        if not (own := self._slices.get(name)):
            return self._source.read(name, start, stop)
        full_width, width = self._source.specs[name].shape[-1], len(own.columns)
        rows, pieces = own.rows[start // width : -(-stop // width)], []
        # Each run of consecutive rows takes one read.
        for run in np.split(rows, np.flatnonzero(np.diff(rows) != 1) + 1):
            piece = self._source.read(name, int(run[0]) * full_width, (int(run[-1]) + 1) * full_width)
            pieces.append(
                piece if width == full_width else piece.view(-1, full_width)[:, torch.from_numpy(own.columns)]
            )
        values = (torch.cat(pieces) if len(pieces) > 1 else pieces[0]).view(-1)[start % width :][: stop - start]
        return torch.zeros_like(values) if own.is_zero else values


class SplitFp8(SplitWeights):
    """The `Fp8Source` of one rank's parts. Where a cut goes through blocks, smaller blocks repeat their scales."""

    def __init__(self, source: Fp8Source, slices: Mapping[str, TensorSlice]) -> None:
        super().__init__(source, slices)
        self._whole, self.layouts = source, dict(source.layouts)
        self._origins: dict[str, tuple[torch.Tensor, torch.Tensor]] = {}
        for name in self.layouts.keys() & slices.keys():
            layout, own = self.layouts[name], slices[name]
            rows, width = own.shape[-2:]
            # Every expert is cut in the same way, and so are its gate and up matrices.
            height, down = _finer_blocks(own.rows[: rows // layout.parts] // layout.block[0])
            breadth, across = _finer_blocks(own.columns // layout.block[1])
            self.layouts[name] = Fp8Layout(rows, width, (height, breadth), layout.parts)
            self._origins[name] = down, across

    def scales(self, name: str, index: int) -> torch.Tensor:
        """Return the scales of this rank's part of the tensor's matrix at `index`."""
        scales = self._whole.scales(name, index)
        if name not in self._origins:
            return scales
        down, across = self._origins[name]
        return scales.index_select(1, down).index_select(2, across)


def _finer_blocks(origins: np.ndarray) -> tuple[int, torch.Tensor]:
    """Take the stored block that each of a rank's rows, or columns, lies in.

    Return the largest size of block that spans no two stored ones, and the stored block of each block of that size.
    """
    size = math.gcd(*(np.flatnonzero(np.diff(origins)) + 1).tolist()) or len(origins)
    return size, torch.from_numpy(origins[::size].copy())
