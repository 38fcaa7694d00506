"""Causal attention over sequences laid end to end. Run per sequence, it needs neither a mask nor flash-attn."""

from collections.abc import Hashable, Sequence
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

from finetune.data.past import Past

# Not cuDNN's, which makes a plan for each length.
_KERNELS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


def attend_within(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    lengths: Sequence[int],
    scale: float | None = None,
    dropout: float = 0.0,
    pasts: Sequence[Past] = (),
    layer: Hashable = None,
) -> torch.Tensor:
    """Takes and gives [batch, tokens, heads, width]. Keys and values may have fewer heads."""
    outputs, pieces = [], (each.split(list(lengths), dim=1) for each in (query, key, value))
    with sdpa_kernel(_KERNELS):
        for index, (q, k, v) in enumerate(zip(*pieces, strict=True)):
            if pasts:
                k, v = pasts[index].extend(layer, k, v)
            outputs.append(_attend(q, k, v, scale=scale, dropout_p=dropout))
    return outputs[0] if len(outputs) == 1 else torch.cat(outputs, dim=1)


def _attend(query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, **options: Any) -> torch.Tensor:
    heads, groups = query.shape[2], key.shape[2]
    if query.shape[1] < key.shape[1]:
        # One new token sees all the others, so a group's heads can pass for as many queries of one head.
        grouped = query[:, 0].unflatten(1, (groups, -1))
        mixed = scaled_dot_product_attention(grouped, key.transpose(1, 2), value.transpose(1, 2), **options)
        return mixed.flatten(1, 2)[:, None]
    if not _has_grouped_kernel(query):
        key, value = (each.repeat_interleave(heads // groups, dim=2) for each in (key, value))
    options |= {"is_causal": True, "enable_gqa": heads != key.shape[2]}
    query, key, value = (each.transpose(1, 2) for each in (query, key, value))
    return scaled_dot_product_attention(query, key, value, **options).transpose(1, 2)


def _has_grouped_kernel(query: torch.Tensor) -> bool:
    """On CUDA only the flash kernel takes grouped heads. Without it torch would build the square matrix."""
    if not query.is_cuda:
        return True
    return query.dtype != torch.float32 and torch.cuda.get_device_capability(query.device) >= (8, 0)
