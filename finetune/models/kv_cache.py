"""The KV cache: what the decoder has seen of a sequence that it is continuing."""

from collections.abc import Hashable
from typing import Any

import torch

# Growing in steps saves copying all the keys for each new token.
_GROWTH = 256


class KVCache:
    """Each sequence has its own, so there is no padding, and none depends on its neighbours' lengths."""

    def __init__(self) -> None:
        self._layers: dict[Hashable, tuple[list[torch.Tensor], int]] = {}
        self.native: Any = None
        """transformers' cache, for a model whose attention is not ours."""

    def extend(self, layer: Hashable, *new: torch.Tensor) -> list[torch.Tensor]:
        """Takes a layer's new keys and values, [1, tokens, heads, width], and gives all that it has seen."""
        stored, seen = self._layers.get(layer) or ([each[:, :0] for each in new], 0)
        total = seen + new[0].shape[1]
        if total > stored[0].shape[1]:
            room = total + _GROWTH - seen
            stored = [torch.cat((old[:, :seen], old.new_empty(1, room, *old.shape[2:])), dim=1) for old in stored]
        for buffer, values in zip(stored, new, strict=True):
            buffer[:, seen:total] = values
        self._layers[layer] = stored, total
        return [buffer[:, :total] for buffer in stored]
