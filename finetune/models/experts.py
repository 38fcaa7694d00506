"""The routed experts of a mixture-of-experts layer, which files store one matrix at a time and transformers fuses.

`gate_up_proj` is [experts, 2 * intermediate_size, hidden_size], with each expert's gate matrix before its up matrix.
`down_proj` is [experts, hidden_size, intermediate_size]. So a flattened fused tensor is the stored ones end to end.
The same holds for linear attention's `conv1d`, which files store as one convolution each for queries, keys and values.
"""

import re
from collections import defaultdict
from collections.abc import Container
from statistics import mode
from typing import NamedTuple

import torch
from torch import nn

from finetune.errors import UserError
from finetune.storage.tensors import TensorSource, TensorSpec, scratch_tensor

_STORED = re.compile(r"(?P<module>.+\.experts)\.(?P<expert>\d+)\.(?P<kind>gate|up|down)_proj\.weight")
_FUSED = {"gate_up_proj": ("gate", "up"), "down_proj": ("down",)}
_CONVOLUTION = re.compile(r"(?P<module>.+\.self_attn)\.(?P<kind>[qkv])_conv1d\.weight")


class Piece(NamedTuple):
    """The place of one stored expert matrix in a fused tensor."""

    fused: str
    """The name of the fused tensor."""
    expert: int
    block: int
    """Its index among the `blocks` matrices that each expert has in that tensor: 1 for up, and otherwise 0."""
    blocks: int


def piece_of(stored_name: str) -> Piece | None:
    """Return where a stored tensor belongs in a fused one, or None if it is not an expert's matrix."""
    if not (found := _STORED.fullmatch(stored_name)):
        return None
    name, kinds = next((name, kinds) for name, kinds in _FUSED.items() if found["kind"] in kinds)
    return Piece(f"{found['module']}.{name}", int(found["expert"]), kinds.index(found["kind"]), len(kinds))


def convolution_piece_of(stored_name: str) -> Piece | None:
    """Return where a stored tensor belongs in a joined `conv1d`, which is laid out like a single expert."""
    found = _CONVOLUTION.fullmatch(stored_name)
    return Piece(f"{found['module']}.conv1d.weight", 0, "qkv".index(found["kind"]), 3) if found else None


def expert_parameters(model: nn.Module) -> list[str]:
    """Return the names of a model's fused expert tensors."""
    return [name for name, parameter in model.named_parameters() if ".experts." in name and parameter.ndim == 3]


class FusedExperts:
    """A `TensorSource` with another source's tensors, in which the experts are fused.

    Those in `kept_apart` are not fused, because the model has them under their stored names.
    """

    def __init__(self, stored: TensorSource, kept_apart: Container[str]) -> None:
        self._stored = stored
        self.specs: dict[str, TensorSpec] = {}
        self._pieces: dict[str, list[str]] = {}
        experts: dict[str, int] = defaultdict(int)
        for name, spec in stored.specs.items():
            if name not in kept_apart and (piece := piece_of(name)):
                experts[piece.fused] = max(experts[piece.fused], piece.expert + 1)
                # This placeholder keeps the tensors in the files' order. The real spec is set below.
                self.specs.setdefault(piece.fused, spec)
            elif name not in kept_apart and (piece := convolution_piece_of(name)):
                self._join_convolutions(piece.fused)
            else:
                self.specs[name] = spec
        for fused, count in experts.items():
            module, _, name = fused.rpartition(".")
            self._pieces[fused] = [f"{module}.{e}.{kind}_proj.weight" for e in range(count) for kind in _FUSED[name]]
            first = self.specs[fused]
            if odd := next((piece for piece in self._pieces[fused] if stored.specs.get(piece) != first), None):
                fault = "has another shape or dtype than the other experts" if odd in stored.specs else "is missing"
                raise UserError(f"The model's weights are damaged: {odd} {fault}. Download or copy the model again.")
            self.specs[fused] = TensorSpec((count, len(_FUSED[name]) * first.shape[0], *first.shape[1:]), first.dtype)

    def _join_convolutions(self, joined: str) -> None:
        self._pieces[joined] = [f"{joined.removesuffix('conv1d.weight')}{kind}_conv1d.weight" for kind in "qkv"]
        each = mode(self._stored.specs[piece] for piece in self._pieces[joined] if piece in self._stored.specs)
        if odd := next((piece for piece in self._pieces[joined] if self._stored.specs.get(piece) != each), None):
            fault = "has another shape or dtype than the two beside it" if odd in self._stored.specs else "is missing"
            raise UserError(f"The model's weights are damaged: {odd} {fault}. Download or copy the model again.")
        self.specs[joined] = TensorSpec((3 * each.shape[0], *each.shape[1:]), each.dtype)

    def stored_names(self, name: str) -> list[str]:
        """Return the names of the stored tensors that, end to end, make up this one."""
        return self._pieces.get(name, [name])

    def read(self, name: str, start: int, stop: int) -> torch.Tensor:
        """Return the elements from `start` to `stop` of a flattened tensor, which may span several stored ones."""
        if name not in self._pieces:
            return self._stored.read(name, start, stop)
        spec, pieces = self.specs[name], self._pieces[name]
        size, values = spec.numel // len(pieces), scratch_tensor([stop - start], spec.dtype)
        for offset in range(start - start % size, stop, size):
            piece, first, last = pieces[offset // size], max(start, offset), min(stop, offset + size)
            values[first - start : last - start] = self._stored.read(piece, first - offset, last - offset)
        return values
