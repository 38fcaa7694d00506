"""The KV cache, which keeps the keys and values of a sequence while it is being generated."""

from collections.abc import Hashable
from typing import Any

import torch

# A full cache grows by this many spare tokens, so that it is copied once in so many steps and not in each.
_GROWTH = 256


class KVCache:
    """The keys and values of one sequence, by layer.

    Each sequence has its own cache, so there is no padding, and no reply depends on the others in its batch. A batch
    has a fixed number of places, called slots, and `CausalLM.kv_caches` has the cache of the sequence in each slot.
    `attend_within`, in `models/attention.py`, calls `extend` once in each layer of a forward pass.
    """

    def __init__(self) -> None:
        self._layers: dict[Hashable, tuple[list[torch.Tensor], int]] = {}
        """Each layer's key and value buffers, [1, capacity, kv_heads, head_dim], and how many tokens they hold."""
        self.past_key_values: Any = None
        """A model that runs transformers' own attention keeps its cache object here instead."""

    def extend(self, layer: Hashable, key: torch.Tensor, value: torch.Tensor) -> list[torch.Tensor]:
        """Append a layer's new keys and values, each [1, tokens, kv_heads, head_dim], and return all that it has.

        The first call brings the whole prompt, and each later one a single token. The results are views of the cache.
        """
        buffers, cached = self._layers.get(layer) or ([key[:, :0], value[:, :0]], 0)
        total = cached + key.shape[1]
        if total > buffers[0].shape[1]:
            added = total + _GROWTH - cached
            buffers = [torch.cat((old[:, :cached], old.new_empty(1, added, *old.shape[2:])), dim=1) for old in buffers]
        buffers[0][:, cached:total], buffers[1][:, cached:total] = key, value
        self._layers[layer] = buffers, total
        return [buffer[:, :total] for buffer in buffers]
