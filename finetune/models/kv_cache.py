"""The KV cache, which keeps the keys and values of all the sequences that are being generated.

A batch has a fixed number of places for sequences, called slots. Each layer has one buffer for all of them, which is
divided into pages of a fixed number of tokens. A slot holds only the pages that it has filled, so one long sequence
costs the others neither memory nor time.
"""

import copy
import math
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import chain
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from transformers import PreTrainedConfig

from finetune.data.batch import CacheUse
from finetune.distributed.transfers import to_device
from finetune.kernels.paged_attention import PageTable
from finetune.models.family import CacheShape, Family

if TYPE_CHECKING:
    from finetune.models.spec import ModelSpec

# On a GPU, a larger page leaves fewer results to merge. The CPU would spend too long on its empty part.
_GPU_PAGE_SIZE, _CPU_PAGE_SIZE = 256, 64
# The buffers are this much larger than is needed when they are made, so that they are seldom copied.
_HEADROOM = 1.25
# Attention spends time on the free pages, so the buffers shrink once this share of their size would do. On a GPU that
# time is little, and each change costs a new CUDA graph.
_GPU_SHRINKS_TO, _CPU_SHRINKS_TO = 0.6, 0.9
_NEW = -1
PREFILL_TOKENS = 2048
"""Prompts that are prefilled together have at most this many tokens, which is enough to keep a GPU busy."""


def kv_cache_bytes(spec: "ModelSpec", slots: int, tokens: int, itemsize: int) -> int:
    """Return the most memory that the KV cache takes for `slots` sequences of up to `tokens`, prompts included.

    That counts the spare pages, the copy of one layer while the cache grows, and the temporaries of its attention.
    """
    if not spec.family.supports_kv_cache(spec.base):
        return 0
    config = spec.config.get_text_config()
    shape = _cache_shape(spec.family, config)
    widest = max(shape.widths, default=0)
    if not spec.has_paged_cache:
        # transformers copies a layer to append to it, and the samples of a prompt each start from a copy of its cache.
        return (2 * sum(shape.widths) + widest + shape.expanded) * tokens * itemsize + 2 * shape.state_bytes
    pages = math.ceil(_HEADROOM * spec.generation_slots(slots) * math.ceil(tokens / _GPU_PAGE_SIZE))
    # Each page has a copy of its query and an output, which is then weighted in fp32. The CPU has more pages.
    merging = config.num_attention_heads * shape.head_dim * (2 * itemsize + 4) * (_GPU_PAGE_SIZE // _CPU_PAGE_SIZE)
    return pages * ((sum(shape.widths) + widest) * _GPU_PAGE_SIZE * itemsize + merging)


def _cache_shape(family: Family, config: PreTrainedConfig) -> CacheShape:
    if family.cache_shape:
        return family.cache_shape(config)
    # A recurrent model has no heads, and its state is small.
    if not (hasattr(config, "num_attention_heads") and (shape := family.attention_shape(config))):
        return CacheShape([], 0)
    _, kv_heads, key_dim, value_dim = shape
    return CacheShape([kv_heads * (key_dim + value_dim)] * config.num_hidden_layers, key_dim)


class KVCache:
    """The cached tokens of every slot. `CausalLM` has one, and calls `begin` before each forward pass that uses it."""

    def __init__(self) -> None:
        self.clear()

    def clear(self) -> None:
        """Forget all sequences, and free the memory."""
        self.buffers: dict[Hashable, torch.Tensor] = {}
        """What the layers have stored, each [capacity, page_size, ...]."""
        self.capacity = 0
        self.graph: Any = None
        """The `DecodeGraph` that has the addresses of these buffers, if there is one."""
        self.past_key_values: Any = None
        """A model that runs transformers' own attention has one slot, and keeps its cache object here instead."""
        self._prompt_key_values: Any = None
        self._pages: dict[int, list[int]] = {}
        self._lengths: dict[int, int] = {}

    def begin(self, use: CacheUse, lengths: Sequence[int], device: torch.device, *, fixed_shapes: bool) -> "CacheView":
        """Make room for a micro-batch whose sequences have these lengths, and return what its layers work with.

        A CUDA graph needs `fixed_shapes`, with which a decoding step covers the free pages at the buffers' end too.
        """
        page_size = _GPU_PAGE_SIZE if device.type == "cuda" else _CPU_PAGE_SIZE
        self._assign(use, page_size)
        for slot, added in zip(use.slots, lengths, strict=True):
            self._lengths[slot] += added
            self._pages[slot] += [_NEW] * (math.ceil(self._lengths[slot] / page_size) - len(self._pages[slot]))
        self._allocate(device)
        pages, totals = [self._pages[slot] for slot in use.slots], [self._lengths[slot] for slot in use.slots]
        if use.decodes:
            span = self.capacity if fixed_shapes else max(chain(*pages)) + 1
            parts = _decoding_indices(pages, totals, page_size, span)
        else:
            parts = [
                np.concatenate([_places(own, page_size)[:total] for own, total in zip(pages, totals, strict=True)])
            ]
        indices = to_device(torch.from_numpy(np.concatenate(parts)), device)
        return CacheView(self, use.decodes, page_size, indices, tuple(map(len, parts)), pages, totals)

    def _assign(self, use: CacheUse, page_size: int) -> None:
        """Copy, empty and release slots. A copy lists the pages of its source, until `_allocate` gives it its own."""
        self._pages |= {
            slot: self._pages[source][: math.ceil(tokens / page_size)] for slot, (source, tokens) in use.copies.items()
        }
        self._lengths |= {slot: tokens for slot, (_, tokens) in use.copies.items()}
        for slot in use.new_slots:
            self._pages[slot], self._lengths[slot] = [], 0
        if use.decodes:
            self._pages = {slot: self._pages[slot] for slot in use.slots}
        if use.new_slots:
            self.past_key_values = self._prompt_key_values = None
        elif use.copies and self.past_key_values is not None:
            # transformers' cache cannot always be cut back to the prompt, so each sample continues a copy of it.
            if self._prompt_key_values is None:
                self._prompt_key_values = self.past_key_values
            self.past_key_values = copy.deepcopy(self._prompt_key_values)

    def _allocate(self, device: torch.device) -> None:
        """Give each slot a page of its own for every entry that is new, or that another slot has too."""
        needed = sum(map(len, self._pages.values()))
        fitting, share = math.ceil(_HEADROOM * needed), _GPU_SHRINKS_TO if device.type == "cuda" else _CPU_SHRINKS_TO
        if needed > self.capacity or fitting < share * self.capacity:
            self._resize(fitting, device)
            return
        used = frozenset(chain(*self._pages.values())) - {_NEW}
        unclaimed, copies, free = set(used), {}, (page for page in range(self.capacity) if page not in used)
        for pages in self._pages.values():
            for index, page in enumerate(pages):
                if page in unclaimed:
                    unclaimed.remove(page)
                    continue
                pages[index] = next(free)
                if page != _NEW:
                    copies[pages[index]] = page
        if copies:
            targets, sources = to_device(torch.tensor([list(copies), list(copies.values())]), device)
            for buffer in self.buffers.values():
                buffer.index_copy_(0, targets, buffer.index_select(0, sources))

    def _resize(self, capacity: int, device: torch.device) -> None:
        """Move the pages to the front of new buffers, one buffer at a time. Any page serves to fill the new ones."""
        sources: list[int] = []
        for slot, pages in self._pages.items():
            self._pages[slot] = list(range(len(sources), len(sources) + len(pages)))
            sources += pages
        index = to_device(torch.tensor(sources + [0] * (capacity - len(sources))).clamp_(min=0), device)
        self.capacity, self.graph = capacity, None
        for name in self.buffers:
            self.buffers[name] = self.buffers[name].index_select(0, index)


@dataclass(frozen=True)
class CacheView:
    """The KV cache as the layers of one forward pass see it."""

    cache: KVCache
    decodes: bool
    """Whether each sequence is one token that attends to the cache. Otherwise each is a whole prompt."""
    page_size: int
    indices: torch.Tensor
    """The places of the new tokens and, in a decoding step, the page table. They reach the device in one copy."""
    sizes: tuple[int, ...]
    """The lengths of those parts."""
    pages: Sequence[Sequence[int]]
    """The pages of each sequence."""
    lengths: Sequence[int]
    """The length of each sequence, with its new tokens."""

    def store(self, name: Hashable, new: torch.Tensor) -> torch.Tensor:
        """Add a layer's values for the new tokens, [1, tokens, ...], and return its pages, [pages, page_size, ...]."""
        buffers = self.cache.buffers
        if name not in buffers:
            # Attention multiplies the empty places by zero, so they must not hold a NaN.
            buffers[name] = new.new_zeros(self.cache.capacity, self.page_size, *new.shape[2:])
        buffers[name].flatten(0, 1).index_copy_(0, self._parts[0], new[0])
        return buffers[name][: self.sizes[1]] if self.decodes else buffers[name]

    @cached_property
    def table(self) -> PageTable:
        """The page table of a decoding step. A layer must have stored something, which tells the dtype."""
        _, owners, order, starts, filled = self._parts
        bias = next(iter(self.cache.buffers.values())).new_zeros(len(filled), self.page_size)
        is_empty = torch.arange(self.page_size, device=filled.device) >= filled[:, None]
        return PageTable(owners, order, starts, bias.masked_fill_(is_empty, -torch.inf))

    @cached_property
    def places(self) -> torch.Tensor:
        """Where each sequence's tokens are in the flattened pages, [sequences, longest], followed by -1."""
        most, device = max(map(len, self.pages)), self.indices.device
        rows = [[length, *own, *[0] * (most - len(own))] for length, own in zip(self.lengths, self.pages, strict=True)]
        lengths, pages = to_device(torch.tensor(rows), device).tensor_split([1], dim=1)
        tokens = torch.arange(max(self.lengths), device=device)
        places = pages[:, tokens // self.page_size] * self.page_size + tokens % self.page_size
        return places.masked_fill_(tokens >= lengths, -1)

    @cached_property
    def _parts(self) -> Sequence[torch.Tensor]:
        return self.indices.split_with_sizes(self.sizes)


def _places(pages: Sequence[int], page_size: int) -> np.ndarray:
    return (np.array(pages)[:, None] * page_size + np.arange(page_size)).ravel()


def _decoding_indices(pages: list[list[int]], lengths: list[int], page_size: int, span: int) -> list[np.ndarray]:
    """Return the new tokens' places, the indices of a `PageTable` of `span` pages, and the tokens in each page."""
    used, counts = np.array(list(chain(*pages))), np.array(list(map(len, pages)))
    ends, in_last_page = counts.cumsum(), (np.array(lengths) - 1) % page_size + 1
    owners, filled = np.zeros(span, dtype=np.int64), np.full(span, page_size)
    owners[used], filled[used[ends - 1]] = np.arange(len(pages)).repeat(counts), in_last_page
    order = np.concatenate([used, np.delete(np.arange(span), used)])
    # A GPU reduces each group of pages in sequence, so the free ones are spread over several.
    starts = np.concatenate([ends - counts, np.linspace(len(used), span, len(pages), endpoint=False, dtype=np.int64)])
    return [used[ends - 1] * page_size + in_last_page - 1, owners, order, starts, filled]
