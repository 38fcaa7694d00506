"""Runs a function on a tile of tokens at a time, so that its intermediate tensors do not grow with the length.

Only the inputs are saved. The backward pass computes each tile again, writes its inputs' gradients into their places,
and sums those of the weights in fp32.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils.checkpoint import get_device_states, set_device_states

TileFunction = Callable[..., Sequence[torch.Tensor]]
"""Takes the place of a tile as a `slice`, that tile of each input, and then the shared tensors. It returns tiles."""


def in_tiles(
    function: TileFunction,
    inputs: Sequence[torch.Tensor],
    size: int,
    *,
    shared: Sequence[torch.Tensor] = (),
    weights: Sequence[torch.Tensor] = (),
) -> Sequence[torch.Tensor]:
    """Return the results of `function` for all tokens. Inputs and results are [batch, tokens, ...].

    Every tile gets the whole of each `shared` tensor. `weights` must list every other tensor that `function` reads and
    that needs a gradient.
    """
    # With trained weights even a single tile gets the node, so that their gradients arrive in one order on all ranks.
    if (tokens := inputs[0].shape[1]) <= size and not (weights and torch.is_grad_enabled()):
        return function(slice(0, tokens), *inputs, *shared)
    # The inputs are saved before any tile runs. Activation checkpointing stops recomputing a block once the last tensor
    # has been saved, so it skips the tiles at the end of a block, which their own backward pass computes anyway.
    saver = _Save.apply(len(inputs) + len(shared), *inputs, *shared, *weights)
    return _Tiles.apply(_Job(function, size, len(inputs), len(shared), weights, saver), *inputs, *shared, *weights)


class _Save(torch.autograd.Function):
    """Holds the first `count` tensors for another node. It is no part of the graph itself."""

    @staticmethod
    def forward(ctx: Any, count: int, *tensors: torch.Tensor) -> torch.Tensor:
        """Save the tensors, and return an empty one whose `grad_fn` has them."""
        ctx.save_for_backward(*tensors[:count])
        return torch.empty(0)


@dataclass(frozen=True)
class _Job:
    function: TileFunction
    size: int
    inputs: int
    shared: int
    weights: Sequence[torch.Tensor]
    saver: Any
    """The result of `_Save`. In torch 2.11, only this tensor keeps that node alive."""

    def tiles(self, tensors: Sequence[torch.Tensor]) -> Iterator[tuple[slice, list[torch.Tensor]]]:
        """Yield the place of each tile, with the tensors that `function` takes for it."""
        tokens, shared = tensors[0].shape[1], tensors[self.inputs : self.inputs + self.shared]
        for start in range(0, tokens, self.size):
            place = slice(start, min(start + self.size, tokens))
            yield place, [*(each[:, place] for each in tensors[: self.inputs]), *shared]


class _Tiles(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, job: _Job, *tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
        """Fill each result tile by tile."""
        ctx.job, ctx.random = job, (torch.get_rng_state(), *get_device_states(tensors[0]))
        ctx.set_materialize_grads(False)
        results: list[torch.Tensor] = []
        for place, arguments in job.tiles(tensors):
            parts = job.function(place, *arguments)
            results = results or [part.new_empty(*tensors[0].shape[:2], *part.shape[2:]) for part in parts]
            for result, part in zip(results, parts, strict=True):
                result[:, place] = part
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *grad_results: Any) -> tuple[torch.Tensor | None, ...]:
        """Return the gradients of the inputs, the shared tensors and the weights. Dropout draws the same masks."""
        job, (on_host, devices, on_devices) = vars(ctx).pop("job"), ctx.random
        saved, wanted = job.saver.grad_fn.saved_tensors, ctx.needs_input_grad[1:]
        sums: dict[int, torch.Tensor] = {}

        def add_gradients(place: slice, arguments: list[torch.Tensor]) -> None:
            leaves = [each.detach().requires_grad_(wanted[index]) for index, each in enumerate(arguments)]
            with torch.enable_grad():
                parts = job.function(place, *leaves)
            used = [index for index, part in enumerate(parts) if part.requires_grad and grad_results[index] is not None]
            if not used:
                return
            outputs, grads = [parts[index] for index in used], [grad_results[index][:, place] for index in used]
            sources = {index: each for index, each in enumerate([*leaves, *job.weights]) if wanted[index]}
            found = torch.autograd.grad(outputs, list(sources.values()), grads, allow_unused=True)
            for index, grad in zip(sources, found, strict=True):
                if grad is not None and index < job.inputs:
                    if index not in sums:
                        sums[index] = torch.empty_like(saved[index], memory_format=torch.contiguous_format)
                    sums[index][:, place] = grad
                elif grad is not None:
                    sums[index] = sums[index].add_(grad) if index in sums else grad.to(torch.float32, copy=True)

        with torch.random.fork_rng(devices):
            torch.set_rng_state(on_host)
            set_device_states(devices, on_devices)
            for tile in job.tiles(saved):
                add_gradients(*tile)
        tensors = [*saved, *job.weights]
        return None, *(sums.pop(index).to(each.dtype) if index in sums else None for index, each in enumerate(tensors))
