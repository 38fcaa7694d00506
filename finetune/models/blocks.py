"""The repeated blocks of a decoder or a tower: the unit of gathering and of activation checkpointing."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import nn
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


def recompute_in_backward(block: nn.Module) -> None:
    """Keep only the block's input. Wrapping `forward` leaves ZeRO's hooks outside, so nothing is gathered twice."""
    block.forward = partial(_checkpointed, block.forward)


def _checkpointed(forward: Callable[..., Any], *inputs: Any, **options: Any) -> Any:
    if not torch.is_grad_enabled():
        return forward(*inputs, **options)
    return checkpoint(partial(forward, **options), *inputs, use_reentrant=False)


def activation_elements(block: nn.Module) -> int:
    """About how many numbers a block keeps for each token: two for each input and output of its matrices."""
    matrices = (parameter for parameter in block.parameters() if parameter.ndim == 2)
    return 2 * sum(sum(matrix.shape) for matrix in matrices)
