"""The base's tensors with a checkpoint's changes in them, one tensor at a time."""

from collections.abc import Iterator
from functools import lru_cache

import torch

from finetune.checkpoint.shards import Checkpoint
from finetune.models.experts import FusedExperts, Piece, piece_of
from finetune.models.weights import StoredWeights
from finetune.storage.tensors import TensorSource, TensorSpec, read_whole, scratch_tensor

_PIECE_ELEMENTS = 1 << 22


class TunedWeights:
    """Unless a method says otherwise, tensors go by their names in the base's files."""

    def __init__(self, checkpoint: Checkpoint, base: StoredWeights) -> None:
        self._checkpoint, self._base = checkpoint, base
        identity = checkpoint.manifest.identity
        self._adapter = identity.adapter
        self._model_names = {stored: name for name, names in identity.base.stored_as.items() for stored in names}
        self._fused = FusedExperts(base, kept_apart=checkpoint.specs)
        adapter = self._adapter
        self._adapted = {adapter.weight_of(module): module for module in adapter.scales} if adapter else {}

    def model_name(self, stored_name: str) -> str:
        return self._model_names.get(stored_name, stored_name)

    def spec_in_model(self, name: str, dtype: torch.dtype) -> TensorSpec:
        """What was not trained keeps its own type: a router's bias must not be rounded."""
        spec = self._fused.specs[self._fused_name(name)]
        return TensorSpec(spec.shape, dtype) if name in self._checkpoint.specs or name in self._adapted else spec

    def in_model(self, name: str, spec: TensorSpec) -> torch.Tensor:
        """A tensor by the model's name for it, so with experts fused."""
        pieces = [self.tensor(stored, spec.dtype) for stored in self._fused.stored_names(self._fused_name(name))]
        return torch.cat(pieces).view(spec.shape) if len(pieces) > 1 else pieces[0]

    def _fused_name(self, name: str) -> str:
        return self._checkpoint.manifest.identity.base.stored_as.get(name, [name])[0]

    def tensor(self, stored_name: str, dtype: torch.dtype) -> torch.Tensor:
        """Worked out in fp32 a few rows at a time, and rounded to `dtype` once."""
        for name, piece in self._places(stored_name):
            if name in self._checkpoint.specs or name in self._adapted:
                return self._changed(stored_name, name, piece, dtype)
        return read_whole(self._base, stored_name).to(dtype)

    def _places(self, stored_name: str) -> Iterator[tuple[str, Piece | None]]:
        """Where the model may hold a stored tensor: as it is, or inside a fused one."""
        yield self.model_name(stored_name), None
        if piece := piece_of(stored_name):
            yield self.model_name(piece.fused), piece

    def _changed(self, stored_name: str, name: str, piece: Piece | None, dtype: torch.dtype) -> torch.Tensor:
        spec = self._base.specs[stored_name]
        source: TensorSource = self._base
        key, offset = stored_name, 0
        if name in self._checkpoint.specs:
            source, key = self._checkpoint, name
            offset = (piece.expert * piece.blocks + piece.block) * spec.numel if piece else 0
        result = scratch_tensor(spec.shape, dtype)
        width = spec.shape[-1] if spec.shape else 1
        # A file that stores the experts fused has one matrix for each of them.
        matrices = result.view(spec.shape[0] if len(spec.shape) == 3 and name in self._adapted else 1, -1, width)
        for index, rows in enumerate(matrices):
            left, right = (
                self._factors(name, piece.expert if piece else index) if name in self._adapted else (None, None)
            )
            if piece and left is not None:
                left = left.chunk(piece.blocks)[piece.block]
            for start in range(0, len(rows), count := max(_PIECE_ELEMENTS // width, 1)):
                stop, first = min(start + count, len(rows)), offset + index * rows.numel()
                part = scratch_tensor([stop - start, width], torch.float32)
                part.view(-1).copy_(source.read(key, first + start * width, first + stop * width))
                rows[start:stop] = part if left is None or right is None else part.addmm_(left[start:stop], right)
        return result

    def _factors(self, name: str, expert: int) -> tuple[torch.Tensor, torch.Tensor]:
        """Two matrices whose product is what LoRA adds to the stored weight, or to one expert's."""
        assert self._adapter
        module = self._adapted[name]
        (a, b), scale = self._pair(module), self._adapter.scales[module]
        if adapted := self._adapter.parameters.get(module):
            # peft lays A out by expert, and B by rank.
            a, b = a.chunk(adapted.experts)[expert], b[:, expert :: adapted.experts]
        return (a.T * scale, b.T) if module in self._adapter.transposed else (b * scale, a)

    # Every expert of a layer takes its factors from the same two tensors.
    @lru_cache(maxsize=2)  # noqa: B019
    def _pair(self, module: str) -> list[torch.Tensor]:
        return [read_whole(self._checkpoint, f"{module}.lora_{side}.weight") for side in "AB"]
