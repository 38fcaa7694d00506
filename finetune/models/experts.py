"""Experts, which files store one matrix at a time and transformers holds fused.

`gate_up_proj` is, flattened, each expert's gate and then its up matrix, and `down_proj` each expert's down matrix.
So a range of a fused tensor is a few ranges of stored ones.
"""

import re
from collections import defaultdict
from collections.abc import Container
from typing import NamedTuple

import torch
from torch import nn

from finetune.errors import UserError
from finetune.storage.tensors import TensorSource, TensorSpec, scratch_tensor

_STORED = re.compile(r"(?P<module>.+\.experts)\.(?P<expert>\d+)\.(?P<kind>gate|up|down)_proj\.weight")
_FUSED = {"gate_up_proj": ("gate", "up"), "down_proj": ("down",)}


class Piece(NamedTuple):
    fused: str
    expert: int
    block: int
    """Its place among the expert's matrices in the fused tensor."""
    blocks: int


def piece_of(stored_name: str) -> Piece | None:
    if not (found := _STORED.fullmatch(stored_name)):
        return None
    name, kinds = next((name, kinds) for name, kinds in _FUSED.items() if found["kind"] in kinds)
    return Piece(f"{found['module']}.{name}", int(found["expert"]), kinds.index(found["kind"]), len(kinds))


def expert_parameters(model: nn.Module) -> list[str]:
    return [name for name, parameter in model.named_parameters() if ".experts." in name and parameter.ndim == 3]


class FusedExperts:
    """A source's tensors, with the experts fused. Those that the model has under their stored names stay apart."""

    def __init__(self, stored: TensorSource, kept_apart: Container[str]) -> None:
        self._stored = stored
        self.specs: dict[str, TensorSpec] = {}
        self._pieces: dict[str, list[str]] = {}
        experts: dict[str, int] = defaultdict(int)
        for name, spec in stored.specs.items():
            if name not in kept_apart and (piece := piece_of(name)):
                experts[piece.fused] = max(experts[piece.fused], piece.expert + 1)
                # Set for now, to keep the files' order.
                self.specs.setdefault(piece.fused, spec)
            else:
                self.specs[name] = spec
        for fused, count in experts.items():
            module, _, name = fused.rpartition(".")
            self._pieces[fused] = [f"{module}.{e}.{kind}_proj.weight" for e in range(count) for kind in _FUSED[name]]
            first = self.specs[fused]
            if odd := next((piece for piece in self._pieces[fused] if stored.specs.get(piece) != first), None):
                fault = "has another shape or type than the other experts" if odd in stored.specs else "is missing"
                raise UserError(f"The model's weights are damaged: {odd} {fault}. Fetch or copy the model again.")
            self.specs[fused] = TensorSpec((count, len(_FUSED[name]) * first.shape[0], *first.shape[1:]), first.dtype)

    def stored_names(self, name: str) -> list[str]:
        """The stored tensors that, end to end, make up this one."""
        return self._pieces.get(name, [name])

    def read(self, name: str, start: int, stop: int) -> torch.Tensor:
        if name not in self._pieces:
            return self._stored.read(name, start, stop)
        spec, pieces = self.specs[name], self._pieces[name]
        size, values = spec.numel // len(pieces), scratch_tensor([stop - start], spec.dtype)
        for index in range(start // size, -(-stop // size)):
            first, last = max(start, index * size), min(stop, (index + 1) * size)
            values[first - start : last - start] = self._stored.read(
                pieces[index], first - index * size, last - index * size
            )
        return values
