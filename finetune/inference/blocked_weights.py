"""Copies of a model's linear weights in oneDNN's blocked layout, for generating many replies in fp32 on the CPU.

A plain matrix product rearranges its whole weight in each call, which takes much of the time when it has only a few
dozen rows. These copies are rearranged once for a generation.
"""

import platform
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

import torch
from torch import nn

from finetune.distributed.hardware import host_memory

# With fewer replies, a step's time goes into reading the weights, in any layout.
_FEWEST_SLOTS = 12
_MOST_OF_MEMORY = 0.125


@contextmanager
def blocked_weights(model: nn.Module, slots: int) -> Iterator[bool]:
    """Run the frozen linear layers from blocked copies inside the block, if that pays. Yield whether it does."""
    head = model.get_output_embeddings()  # type: ignore[operator]
    plain = (each for each in model.modules() if type(each) is nn.Linear and "forward" not in vars(each))
    layers = [each for each in plain if each is not head and not each.weight.requires_grad]
    has_kernel = torch.backends.mkldnn.is_available() and platform.machine().lower() in ("x86_64", "amd64")
    has_room = sum(each.weight.nbytes for each in layers) <= _MOST_OF_MEMORY * host_memory()
    if not (slots >= _FEWEST_SLOTS and has_kernel and has_room):
        yield False
        return
    try:
        for layer in layers:
            # These are the operators that torch's compiler uses for frozen weights.
            blocked = torch.ops.mkldnn._reorder_linear_weight(layer.weight, slots)
            vars(layer)["forward"] = partial(_linear, layer, blocked, slots)
        yield True
    finally:
        for layer in layers:
            vars(layer).pop("forward", None)


def _linear(layer: nn.Linear, blocked: torch.Tensor, slots: int, inputs: torch.Tensor) -> torch.Tensor:
    # oneDNN builds a kernel for each number of rows, which a single prompt would not repay.
    if inputs.numel() > slots * layer.in_features:
        return nn.functional.linear(inputs, layer.weight, layer.bias)
    return torch.ops.mkldnn._linear_pointwise.default(inputs, blocked, layer.bias, "none", [], "")
