"""The base's tensors with a checkpoint's changes in them, one tensor at a time."""

import torch

from finetune.checkpoint.shards import Checkpoint
from finetune.models.weights import StoredWeights
from finetune.storage.tensors import read_whole, scratch

_PIECE_ELEMENTS = 1 << 22


class TunedWeights:
    """Tensors go by their names in the base's files."""

    def __init__(self, checkpoint: Checkpoint, base: StoredWeights) -> None:
        self._checkpoint, self._base = checkpoint, base
        identity = checkpoint.manifest.identity
        self._adapter = identity.adapter
        self._model_names = {stored: name for name, names in identity.base.stored_as.items() for stored in names}

    def model_name(self, stored_name: str) -> str:
        return self._model_names.get(stored_name, stored_name)

    def tensor(self, stored_name: str, dtype: torch.dtype) -> torch.Tensor:
        """Worked out in fp32 a few rows at a time, and rounded to `dtype` once."""
        name = self.model_name(stored_name)
        module = name.removesuffix(".weight")
        scale = self._adapter.scales.get(module) if self._adapter else None
        if scale is None and name not in self._checkpoint.specs:
            return read_whole(self._base, stored_name).to(dtype)
        source, key = (self._checkpoint, name) if name in self._checkpoint.specs else (self._base, stored_name)
        spec = self._base.specs[stored_name]
        result = scratch(spec.shape, dtype)
        rows = result.view(-1, spec.shape[-1] if spec.shape else 1)
        left, right = self._factors(module, scale) if scale is not None else (None, None)
        width = rows.shape[1]
        for start in range(0, len(rows), count := max(_PIECE_ELEMENTS // width, 1)):
            stop = min(start + count, len(rows))
            piece = scratch([stop - start, width], torch.float32)
            piece.view(-1).copy_(source.read(key, start * width, stop * width))
            rows[start:stop] = piece if left is None or right is None else piece.addmm_(left[start:stop], right)
        return result

    def _factors(self, module: str, scale: float) -> tuple[torch.Tensor, torch.Tensor]:
        """Two matrices whose product is what LoRA adds to the stored weight."""
        a, b = (read_whole(self._checkpoint, f"{module}.lora_{side}.weight") for side in "AB")
        transposed = self._adapter and module in self._adapter.transposed
        return (a.T * scale, b.T) if transposed else (b * scale, a)
