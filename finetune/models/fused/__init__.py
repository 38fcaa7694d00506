"""Leaner forward methods for the modules of a block. A module of a class that is not named here keeps its own."""

import re
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from finetune.models.attention import attend_within
from finetune.models.fused.elementwise import rms_norm, rotate
from finetune.models.fused.linear import is_fusable, linear

_NATIVE = r"transformers\.models\.[\w.]+\."
_NORM = re.compile(rf"{_NATIVE}Glm\w*RMSNorm")
_GATED_MLP = re.compile(rf"{_NATIVE}(Glm|Glm4|Glm4vText|GlmOcrText)MLP|finetune\.models\.legacy\.decoder\.MLP")
_ATTENTION = re.compile(rf"{_NATIVE}(Glm|Glm4|(?P<interleaved>Glm4vText))Attention")


def _class_of(module: nn.Module) -> str:
    return f"{type(module).__module__}.{type(module).__name__}"


def is_lean_norm(module: nn.Module) -> bool:
    """Whether, once fused, it keeps only its input for the backward pass."""
    name = _class_of(module)
    return bool(_NORM.fullmatch(name)) or name.startswith(("torch.", "finetune."))


def is_gated_mlp(module: nn.Module) -> bool:
    activation = getattr(getattr(module, "config", None), "hidden_act", "silu")
    return bool(_GATED_MLP.fullmatch(_class_of(module))) and activation == "silu"


def fuse(block: nn.Module, *, tiled: bool = False) -> None:
    """The block must be gathered as a whole, because these read their children's weights without calling them.

    With `tiled`, its MLP takes a long input in pieces, and computes each again in the backward pass.
    """
    for module in block.modules():
        if is_fusable(module):
            module.forward = partial(linear, module)
        elif _NORM.fullmatch(_class_of(module)):
            module.forward = partial(_norm, module)
        elif is_gated_mlp(module):
            widen, narrow, *_ = module.children()
            forward = partial(_mlp, widen, narrow)
            module.forward = partial(_in_tiles, forward) if tiled else forward
        elif found := _ATTENTION.fullmatch(_class_of(module)):
            module.forward = partial(_attention, module, module.forward, bool(found["interleaved"]))


class OnlyWhereRead:
    """Stands in for the last block's MLP. Nothing attends to its output, so only tokens with a target need it."""

    def __init__(self, forward: Callable[[torch.Tensor], torch.Tensor]) -> None:
        self._forward = forward
        self.places: torch.Tensor | None = None
        """Set before each pass."""

    def __call__(self, hidden: torch.Tensor) -> torch.Tensor:
        if self.places is None:
            return self._forward(hidden)
        return torch.zeros_like(hidden).index_copy_(1, self.places, self._forward(hidden.index_select(1, self.places)))


def shorten(last_block: nn.Module) -> OnlyWhereRead | None:
    for module in filter(is_gated_mlp, last_block.children()):
        module.forward = shortened = OnlyWhereRead(module.forward)
        return shortened
    return None


def _norm(module: Any, hidden_states: torch.Tensor) -> torch.Tensor:
    return rms_norm(hidden_states, module.weight, module.variance_epsilon)


def _mlp(widen: nn.Module, narrow: nn.Module, hidden: torch.Tensor) -> torch.Tensor:
    return linear(narrow, widen(hidden), gated=True)


def _in_tiles(forward: Callable[[torch.Tensor], torch.Tensor], hidden: torch.Tensor) -> torch.Tensor:
    """With as many tokens as the model is wide, a tile's activations are about as large as the weights."""
    if len(tiles := hidden.split(hidden.shape[-1], dim=-2)) == 1:
        return forward(hidden)
    return torch.cat([checkpoint(forward, tile, use_reentrant=False) for tile in tiles], dim=-2)


def _attention(
    module: Any, own_forward: Callable[..., Any], interleaved: bool, hidden_states: torch.Tensor, **inputs: Any
) -> tuple[torch.Tensor, None]:
    """transformers gives each angle twice: side by side if `interleaved`, and otherwise in two halves."""
    if "sequence_lengths" not in inputs:
        return own_forward(hidden_states, **inputs)
    cos, sin = (each[..., ::2] if interleaved else each.chunk(2, -1)[0] for each in inputs["position_embeddings"])
    turns = torch.complex(cos.float(), sin.float())[:, :, None]
    query, key, value = (
        layer(hidden_states).unflatten(-1, (-1, module.head_dim))
        for layer in (module.q_proj, module.k_proj, module.v_proj)
    )
    query, key, dropout = rotate(query, turns), rotate(key, turns), module.attention_dropout * module.training
    lengths, pasts = inputs["sequence_lengths"], inputs["sequence_pasts"]
    mixed = attend_within(query, key, value, lengths, module.scaling, dropout, pasts, module)
    return module.o_proj(mixed.flatten(2)), None
