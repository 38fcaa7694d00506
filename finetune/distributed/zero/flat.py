"""LoRA adapters as one flat ZeRO parameter, so that a step costs DeepSpeed one tensor in place of hundreds.

DeepSpeed partitions, clips and updates that parameter, and never sees the adapters. They are views of a whole copy
on each rank. Their gradients are summed here, in fp32, and are reduced over the ranks once in a step.
"""

import math
from collections.abc import Callable, Iterator, Mapping
from itertools import accumulate
from typing import Any

import torch
import torch.distributed as dist
from deepspeed.utils import safe_set_local_grad
from torch import nn

from finetune.distributed.zero.slices import TensorRange, fill, full_shape


class FlatAdapters(nn.Module):
    """The module that owns the flat parameter. It is never called, so no ZeRO hook ever gathers or releases it."""

    def __init__(
        self, model: nn.Module, adapters: Mapping[str, nn.Parameter], dtype: torch.dtype, device: torch.device
    ) -> None:
        """Replace `adapters`, parameters of `model` without values yet, by plain tensors that require gradients."""
        super().__init__()
        shapes = {name: full_shape(parameter) for name, parameter in adapters.items()}
        sizes = list(map(math.prod, shapes.values()))
        self._spans = {
            name: range(end - size, end) for name, size, end in zip(shapes, sizes, accumulate(sizes), strict=True)
        }
        # It has two axes because the adapters do, which is what decides on weight decay.
        self.flat: Any = nn.Parameter(torch.empty(1, sum(sizes), dtype=dtype))
        ranks = dist.get_world_size()
        self._whole = torch.zeros(-(-sum(sizes) // ranks) * ranks, dtype=dtype, device=device)
        self._grad_sum: torch.Tensor | None = None
        views = {
            id(adapters[name]): self._whole[span.start : span.stop].view(shapes[name]).detach().requires_grad_()
            for name, span in self._spans.items()
        }
        self._views = list(views.values())
        for module in model.modules():
            for attribute, parameter in list(module.named_parameters(recurse=False)):
                if id(parameter) in views:
                    delattr(module, attribute)
                    setattr(module, attribute, views[id(parameter)])

    def parts(self, start: int, stop: int) -> Iterator[tuple[TensorRange, int]]:
        """Yield the ranges of the adapters that make up a range of the flat parameter, each with its offset in that."""
        for name, span in self._spans.items():
            first, last = max(start, span.start), min(stop, span.stop)
            if first < last:
                yield TensorRange(name, first - span.start, last - span.start), first - start

    def load(self, read: Callable[[TensorRange], torch.Tensor]) -> None:
        """Fill this rank's slice of the flat parameter, which must be partitioned by now."""

        def read_flat(start: int, stop: int) -> torch.Tensor:
            return torch.cat([read(part).to(self._whole.dtype) for part, _ in self.parts(start, stop)])

        fill(self.flat, read_flat, self._whole.dtype, self._whole.device)

    def gather(self) -> None:
        """Give every rank's adapters the values of the flat parameter, after it was loaded or updated."""
        own = self.flat.ds_tensor.detach().to(self._whole.device)
        dist.all_gather_into_tensor(self._whole.detach(), own)

    def accumulate(self) -> None:
        """Move the gradients of the last backward pass into the step's sum."""
        grads = [torch.zeros_like(view) if view.grad is None else view.grad for view in self._views]
        joined = torch.cat([grad.reshape(-1) for grad in grads])
        for view in self._views:
            view.grad = None
        if self._grad_sum is None:
            self._grad_sum = torch.zeros_like(self._whole, dtype=torch.float32)
        self._grad_sum[: len(joined)] += joined

    def reduce(self) -> None:
        """Average the step's gradients over the ranks, and hand this rank's share to the optimizer."""
        assert self._grad_sum is not None
        own, self._grad_sum = self._grad_sum, None
        if (ranks := dist.get_world_size()) > 1:
            whole, own = own, own.new_empty(len(own) // ranks)
            dist.reduce_scatter_tensor(own, whole)
            own /= ranks
        safe_set_local_grad(self.flat, own)
