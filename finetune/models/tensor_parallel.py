"""Cutting a decoder's blocks for tensor parallelism: attention by its heads, and each MLP by its width.

A rank's layers become plain, smaller ones, so LoRA and quantization apply to them as to any. The first layer of each
pair is cut by rows and the last by columns, which leaves one sum over the ranks after attention, and one after the MLP.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

import numpy as np
import torch
from torch import nn
from transformers import PreTrainedModel

from finetune.errors import UserError
from finetune.models.family import Family, find_blocks
from finetune.models.weights import plain_name
from finetune.storage.tensors import TensorSource, TensorSpec

# What each layer's rows are made of, in order.
_ROWS = {
    "query_key_value": ("heads", "groups", "groups"),
    **dict.fromkeys(("q_proj", "q_b_proj", "kv_b_proj"), ("heads",)),
    **dict.fromkeys(("k_proj", "v_proj"), ("groups",)),
    **dict.fromkeys(("gate_up_proj", "dense_h_to_4h"), ("width", "width")),
    **dict.fromkeys(("gate_proj", "up_proj"), ("width",)),
}
_COLUMNS = {"o_proj": "heads", "dense": "heads", "down_proj": "width", "dense_4h_to_h": "width"}
_LLAMA = {"q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"}
_FEWEST_UNITS = 8


@dataclass(frozen=True)
class TensorSlice:
    """A rank's part of a tensor, seen as a matrix with all but its last axis for rows. A vector is one row."""

    shape: tuple[int, ...]
    rows: np.ndarray
    columns: np.ndarray
    is_zero: bool = False
    """Only the first rank adds a bias to what is then summed."""


@dataclass(frozen=True)
class Splitter:
    family: Family
    rank: int
    ranks: int
    unit: int = 1
    """A wide MLP is cut at multiples of this, which keeps blocks of quantized weights whole."""

    def check(self, meta_model: PreTrainedModel) -> None:
        if self.family.remote_logits or not (
            self.family.verified or all(map(_is_like_llama, self._blocks(meta_model).values()))
        ):
            raise UserError(
                "--tensor-parallel: we do not know how to split this model's blocks. Remove the flag, and use "
                "--quantize if the model does not fit one device."
            )
        heads, groups, width = _sizes(meta_model)
        counts = [n for n in range(1, heads + 1) if heads % n == width % n == 0 and 0 in (groups % n, n % groups)]
        if self.ranks not in counts:
            raise UserError(
                f"--tensor-parallel is {self.ranks}, which cannot split {heads} query heads, {groups} KV groups and an "
                f"FFN width of {width}. The counts that work are {', '.join(map(str, counts))}."
            )

    def split(self, model: PreTrainedModel) -> dict[str, TensorSlice]:
        """Shrink the layers, whose weights are not yet loaded. Returns the cuts by the tensors' plain names."""
        heads, groups, _ = _sizes(model)
        cuts = {}
        for block_name, block in self._blocks(model).items():
            for name, parameter in list(block.named_parameters()):
                # An adapter on experts is named after their module, and says itself which of its tensors it is on.
                target = getattr(block.get_submodule(name.rpartition(".lora_")[0]), "parameter_name", "")
                if cut := self._cut(f"{name}.{target}", tuple(parameter.shape), heads, groups):
                    cuts[plain_name(f"{block_name}.{name}")] = cut
                    parameter.data = parameter.new_empty(cut.shape)
            for module in block.modules():
                _resize(module, heads // self.ranks, max(groups // self.ranks, 1))
        # transformers' grouped product needs rows of a multiple of 16 bytes.
        if any(cut.shape[-1] % 8 for cut in cuts.values() if len(cut.shape) == 3):
            model.config.get_text_config()._experts_implementation = "eager"
        return cuts

    def summed(self, model: PreTrainedModel) -> list[str]:
        """The modules of which each rank has a term."""
        return [
            f"{block_name}.{name}"
            for block_name, block in self._blocks(model).items()
            for name, _ in block.named_modules()
            if name == "mlp" or _COLUMNS.get(name.rpartition(".")[2]) == "heads"
        ]

    def _blocks(self, model: PreTrainedModel) -> dict[str, nn.Module]:
        return {name: block for name, block in find_blocks(model).items() if self.family.part_of(name) == "language"}

    def _cut(self, name: str, shape: tuple[int, ...], heads: int, groups: int) -> TensorSlice | None:
        words = name.split(".")
        layer = next((word for word in words if word in _ROWS or word in _COLUMNS), None)
        if layer is None or ("lora_A" if layer in _ROWS else "lora_B") in words:
            return None
        matrix = (math.prod(shape[:-1]), shape[-1])
        rows, columns = np.arange(matrix[0]), np.arange(matrix[1])
        if layer in _COLUMNS and len(shape) == 1:
            return TensorSlice(shape, rows, columns, is_zero=self.rank > 0)
        if layer in _COLUMNS or len(shape) == 1:
            own = self._own(_ROWS.get(layer) or (_COLUMNS[layer],), shape[-1], heads, groups)
            return TensorSlice((*shape[:-1], len(own)), rows, own)
        own = self._own(_ROWS[layer], shape[-2], heads, groups)
        return TensorSlice((*shape[:-2], len(own), shape[-1]), rows.reshape(-1, shape[-2])[:, own].ravel(), columns)

    def _own(self, kinds: tuple[str, ...], size: int, heads: int, groups: int) -> np.ndarray:
        """This rank's indices along an axis that holds these kinds one after another."""
        weights = [{"heads": heads, "groups": groups, "width": 1}[kind] for kind in kinds]
        sizes, own = [size * weight // sum(weights) for weight in weights], []
        for kind, part, end in zip(kinds, sizes, accumulate(sizes), strict=True):
            is_wide = part % self.unit == 0 and part >= _FEWEST_UNITS * self.unit * self.ranks
            units = {"heads": heads, "groups": groups, "width": part // self.unit if is_wide else part}[kind]
            first = units * self.rank // self.ranks
            # With more ranks than KV groups, several hold the same one.
            last = max(units * (self.rank + 1) // self.ranks, first + (kind == "groups"))
            own.append(end - part + np.arange(first * (part // units), last * (part // units)))
        return np.concatenate(own)


def _sizes(model: PreTrainedModel) -> tuple[int, int, int]:
    config = model.config.get_text_config()
    heads = config.num_attention_heads
    if hasattr(config, "ffn_hidden_size"):
        return heads, config.kv_groups, config.ffn_hidden_size
    return heads, getattr(config, "num_key_value_heads", None) or heads, config.intermediate_size


def _is_like_llama(block: Any) -> bool:
    """A norm over one head's channels does no harm. Any other weight might need all the heads."""
    attention, mlp = getattr(block, "self_attn", None), getattr(block, "mlp", None)
    if not (attention and mlp and hasattr(attention, "head_dim")):
        return False
    tensors = (*attention.named_parameters(), *mlp.named_parameters())
    return {
        name.partition(".")[0] for name, p in tensors if "norm" not in name or len(p) != attention.head_dim
    } == _LLAMA


def _resize(module: Any, heads: int, groups: int) -> None:
    if type(module) is nn.Linear:
        module.out_features, module.in_features = module.weight.shape
    if hasattr(module, "head_counts"):
        module.head_counts = (heads, groups, groups)
    if hasattr(module, "num_key_value_groups"):
        module.num_key_value_groups = heads // groups


class SplitWeights:
    """A source's tensors as one rank holds them. Only the rows that it holds are read."""

    def __init__(self, source: TensorSource, cuts: Mapping[str, TensorSlice]) -> None:
        self._source, self._cuts = source, cuts
        self.specs = {
            name: TensorSpec(cuts[name].shape, spec.dtype) if name in cuts else spec
            for name, spec in source.specs.items()
        }

    def read(self, name: str, start: int, stop: int) -> torch.Tensor:
        if not (cut := self._cuts.get(name)):
            return self._source.read(name, start, stop)
        whole, width = self._source.specs[name].shape[-1], len(cut.columns)
        rows, pieces = cut.rows[start // width : -(-stop // width)], []
        for run in np.split(rows, np.flatnonzero(np.diff(rows) != 1) + 1):
            piece = self._source.read(name, int(run[0]) * whole, (int(run[-1]) + 1) * whole).view(-1, whole)
            pieces.append(piece if width == whole else piece[:, torch.from_numpy(cut.columns)])
        values = (torch.cat(pieces) if len(pieces) > 1 else pieces[0]).view(-1)[start % width :][: stop - start]
        return torch.zeros_like(values) if cut.is_zero else values
