"""Activation checkpointing, which recomputes a block in the backward pass, and offloading of its saved input."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.autograd.graph import saved_tensors_hooks
from torch.utils.checkpoint import checkpoint

from finetune.distributed.transfers import CopyStream, Transfer, pinned_empty
from finetune.models.family import Forward

PREFETCHED_BYTES = 1 << 28
"""A larger offloaded input is not fetched ahead. Its copy is brief beside its block's work, and its memory is dear."""


class Recomputation(NamedTuple):
    """How the blocks of a micro-batch trade time for memory."""

    blocks: frozenset[str] = frozenset()
    """The names of the blocks that save only their input."""
    tiles: bool = False
    """Whether those that can do so run in tiles."""
    offloads: bool = False
    """Whether the saved inputs wait in pinned host memory, if they are on a GPU."""


class BlockRunner:
    """Runs a model's blocks in one of several ways, of which each micro-batch chooses one by setting `tier`.

    Only `forward` is wrapped, so ZeRO's hooks do not run again in the recomputation, and nothing is gathered twice.
    """

    def __init__(self, blocks: Mapping[str, nn.Module], tiers: Sequence[Recomputation], device: torch.device) -> None:
        self.tier, self._tiers = 0, tiers
        offloads = device.type == "cuda" and any(each.offloads for each in tiers)
        self._offloader = _Offloader(device) if offloads else None
        for name, block in blocks.items():
            if any(name in each.blocks or each.tiles for each in tiers):
                block.forward = partial(
                    self._run, name, block.forward, vars(block).get("forward_in_tiles", block.forward)
                )

    def _run(self, name: str, whole: Forward, in_tiles: Forward, /, *inputs: Any, **options: Any) -> Any:
        way = self._tiers[self.tier]
        forward = in_tiles if way.tiles else whole
        if name not in way.blocks or not torch.is_grad_enabled():
            return forward(*inputs, **options)
        return _checkpointed(forward, self._offloader if way.offloads else None, *inputs, **options)


def _checkpointed(forward: Forward, offloader: "_Offloader | None", /, *inputs: Any, **options: Any) -> Any:
    if not inputs and "hidden_states" in options:
        inputs = (options.pop("hidden_states"),)
    with offloader.offloading(inputs[0]) if offloader and inputs else nullcontext():
        return checkpoint(partial(forward, **options), *inputs, use_reentrant=False)


@dataclass
class _Slot:
    """One block's input in the current micro-batch."""

    on_host: torch.Tensor
    fetching: Transfer | None = None


class _Offloader:
    """A stack of block inputs, each in a pinned buffer that the next micro-batch uses again.

    An input is copied out while its block runs, and copied back while the next block runs its backward pass. So
    the GPU holds one input more than it would without the copy stream, however far the host is ahead.
    """

    def __init__(self, device: torch.device) -> None:
        self._stream = CopyStream(device)
        self._buffers: dict[int, torch.Tensor] = defaultdict(partial(torch.empty, 0))
        self._stack: list[_Slot] = []
        self._leaving: Transfer | None = None
        """The latest copy to the host, which may still be running."""

    def offloading(self, hidden: torch.Tensor) -> saved_tensors_hooks:
        """Return a context in which saving `hidden` offloads it. Other tensors are saved as they are."""
        # The hooks live until the backward pass, so they must not refer to the tensor.
        address = hidden.data_ptr()

        def pack(tensor: torch.Tensor) -> torch.Tensor | _Slot:
            return self._push(tensor) if tensor.is_cuda and tensor.data_ptr() == address else tensor

        return saved_tensors_hooks(pack, lambda saved: self._pop(saved) if isinstance(saved, _Slot) else saved)

    def _push(self, tensor: torch.Tensor) -> _Slot:
        self._finish_leaving()
        slot = _Slot(self._buffer(len(self._stack), tensor.nbytes).view(tensor.dtype).view(tensor.shape))
        self._stack.append(slot)
        self._leaving = self._stream.copy(tensor.detach(), slot.on_host)
        return slot

    def _pop(self, slot: _Slot) -> torch.Tensor:
        self._finish_leaving()
        # A block that no gradient reached is never asked for its input.
        while (top := self._stack.pop()) is not slot:
            self._take(top)
        tensor = self._take(slot)
        if self._stack and tensor.nbytes <= PREFETCHED_BYTES:
            self._stack[-1].fetching = self._stream.fetch(self._stack[-1].on_host)
        return tensor

    def _take(self, slot: _Slot) -> torch.Tensor:
        transfer, slot.fetching = slot.fetching or self._stream.fetch(slot.on_host), None
        return transfer.wait()

    def _finish_leaving(self) -> None:
        if self._leaving:
            self._leaving.wait()
        self._leaving = None

    def _buffer(self, depth: int, nbytes: int) -> torch.Tensor:
        """Return the pinned bytes for one depth of the stack. A buffer grows to the largest input that it has held."""
        if self._buffers[depth].nbytes < nbytes:
            # The old buffer is freed before the new one is pinned.
            del self._buffers[depth]
            self._buffers[depth] = pinned_empty(nbytes, torch.uint8)
        return self._buffers[depth][:nbytes]
