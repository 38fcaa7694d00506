"""The repeated blocks of a decoder or a tower: the unit of gathering and of activation checkpointing."""

from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.autograd.graph import save_on_cpu
from torch.utils.checkpoint import checkpoint
from transformers.modeling_layers import GradientCheckpointingLayer


def find_blocks(model: nn.Module) -> dict[str, nn.Module]:
    """The outermost modules that transformers marks as blocks. They take their hidden states first."""
    modules = dict(model.named_modules())
    marked = [name for name, module in modules.items() if isinstance(module, GradientCheckpointingLayer)]
    # In code from before that mark, they are the members of a list.
    listed = [name for name in modules if isinstance(modules[name.rpartition(".")[0]], nn.ModuleList)]
    blocks: dict[str, nn.Module] = {}
    for name in marked or listed:
        if not name.startswith(tuple(f"{block}." for block in blocks)):
            blocks[name] = modules[name]
    return blocks


def recompute_in_backward(block: nn.Module, *, offload: bool) -> None:
    """Keep only the block's input, with `offload` on the host.

    Wrapping `forward` leaves ZeRO's hooks outside, so nothing is gathered twice.
    """
    block.forward = partial(_checkpointed, block.forward, offload)


def _checkpointed(forward: Callable[..., Any], offload: bool, /, *inputs: Any, **options: Any) -> Any:
    if not torch.is_grad_enabled():
        return forward(*inputs, **options)
    with save_on_cpu(pin_memory=any(map(_is_on_gpu, inputs))) if offload else nullcontext():
        return checkpoint(partial(forward, **options), *inputs, use_reentrant=False)


def _is_on_gpu(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.is_cuda
