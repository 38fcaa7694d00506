"""Causal attention over sequences laid end to end. Run per sequence, it needs neither a mask nor flash-attn."""

from collections.abc import Sequence

import torch
from torch.nn.functional import scaled_dot_product_attention


def attend_within(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    lengths: Sequence[int],
    scale: float | None = None,
    dropout: float = 0.0,
) -> torch.Tensor:
    """Takes [batch, heads, tokens, width], where keys and values may have fewer heads; gives tokens before heads."""
    if not _has_grouped_kernel(query):
        repeats = query.shape[1] // key.shape[1]
        key, value = key.repeat_interleave(repeats, dim=1), value.repeat_interleave(repeats, dim=1)
    grouped = query.shape[1] != key.shape[1]
    pieces = zip(*(tensor.split(list(lengths), dim=2) for tensor in (query, key, value)), strict=True)
    outputs = [
        scaled_dot_product_attention(q, k, v, dropout_p=dropout, is_causal=True, scale=scale, enable_gqa=grouped)
        for q, k, v in pieces
    ]
    if len(outputs) == 1:
        return outputs[0].transpose(1, 2)
    return torch.cat([output.transpose(1, 2) for output in outputs], dim=1)


def _has_grouped_kernel(query: torch.Tensor) -> bool:
    """On CUDA only the flash kernel takes grouped heads. Without it torch would build the square matrix."""
    if not query.is_cuda:
        return True
    return query.dtype != torch.float32 and torch.cuda.get_device_capability(query.device) >= (8, 0)
