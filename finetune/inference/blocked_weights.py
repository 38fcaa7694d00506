"""Copies of a model's linear weights in oneDNN's blocked layout, for generating many replies in fp32 on the CPU.

A plain matrix product rearranges its whole weight in each call, which takes much of the time when it has only a few
dozen rows. These copies are rearranged once for a generation.
"""

import platform
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import nn

from finetune.distributed.hardware import host_memory
from finetune.models.causal_lm import CausalLM

# With fewer replies, a step's time goes into reading the weights, in any layout.
_FEWEST_SLOTS = 12
_MOST_OF_MEMORY = 0.125


@contextmanager
def blocked_weights(causal_lm: CausalLM, slots: int) -> Iterator[bool]:
    """Run the frozen linear layers from blocked copies inside the block, if that pays. Yield whether it does."""
    has_kernel = torch.backends.mkldnn.is_available() and platform.machine().lower() in ("x86_64", "amd64")
    layers = _frozen_layers(causal_lm) if has_kernel and slots >= _FEWEST_SLOTS else []
    if not 0 < sum(each.weight.nbytes for each in layers) <= _MOST_OF_MEMORY * host_memory():
        yield False
        return
    try:
        for layer in layers:
            # These are the operators that torch's compiler uses for frozen weights.
            blocked = torch.ops.mkldnn._reorder_linear_weight(layer.weight, slots)
            forward = _linear if type(layer) is nn.Linear else _head
            vars(layer)["forward"] = partial(forward, layer, blocked, slots)
        yield True
    finally:
        for layer in layers:
            vars(layer).pop("forward", None)


def _frozen_layers(causal_lm: CausalLM) -> list[Any]:
    """The chunked head uses the weight of the model's own head, which is never called."""
    unused = causal_lm.model.get_output_embeddings()
    layers: list[Any] = [each for each in causal_lm.modules() if type(each) is nn.Linear and each is not unused]
    if not causal_lm.head.adapted:
        layers.append(causal_lm.head)
    return [each for each in layers if not each.weight.requires_grad and "forward" not in vars(each)]


def _linear(layer: Any, blocked: torch.Tensor, slots: int, inputs: torch.Tensor) -> torch.Tensor:
    # oneDNN builds a kernel for each number of rows, which a single prompt would not repay.
    if inputs.shape[:-1].numel() > slots:
        return nn.functional.linear(inputs, layer.weight, layer.bias)
    return torch.ops.mkldnn._linear_pointwise.default(inputs, blocked, layer.bias, "none", [], "")


def _head(
    head: Any, blocked: torch.Tensor, slots: int, hidden: torch.Tensor, targets: Any, *others: Any, **options: Any
) -> Any:
    if targets is not None:
        return type(head).forward(head, hidden, targets, *others, **options)
    return head.rule.logits(_linear(head, blocked, slots, hidden))[0]
