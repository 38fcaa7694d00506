"""The repeated blocks of a decoder or a tower: the unit of gathering and of activation checkpointing."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint
from transformers.modeling_layers import GradientCheckpointingLayer


def find_blocks(model: nn.Module) -> dict[str, nn.Module]:
    """The outermost modules that transformers marks as blocks. They take their hidden states first, by position."""
    blocks: dict[str, nn.Module] = {}
    for name, module in model.named_modules():
        if isinstance(module, GradientCheckpointingLayer) and not name.startswith(tuple(f"{b}." for b in blocks)):
            blocks[name] = module
    return blocks


def recompute_in_backward(block: nn.Module) -> None:
    """Keep only the block's input. Wrapping `forward` leaves ZeRO's hooks outside, so nothing is gathered twice."""
    block.forward = partial(_checkpointed, block.forward)


def _checkpointed(forward: Callable[..., Any], hidden: torch.Tensor, *inputs: Any, **options: Any) -> Any:
    if not torch.is_grad_enabled():
        return forward(hidden, *inputs, **options)
    return checkpoint(partial(forward, **options), hidden, *inputs, use_reentrant=False)


def activation_elements(block: nn.Module) -> int:
    """About how many numbers a block keeps for each token: two for each input and output of its matrices."""
    matrices = (parameter for parameter in block.parameters() if parameter.ndim == 2)
    return 2 * sum(sum(matrix.shape) for matrix in matrices)
