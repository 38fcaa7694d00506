"""Causal attention over sequences laid end to end. Run per sequence, it needs neither a mask nor flash-attn."""

from collections.abc import Sequence
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

# Not cuDNN's, which makes a plan for each length.
_KERNELS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


def attend_within(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    lengths: Sequence[int],
    scale: float | None = None,
    dropout: float = 0.0,
) -> torch.Tensor:
    """Takes and gives [batch, tokens, heads, width]. Keys and values may have fewer heads."""
    if not _has_grouped_kernel(query):
        repeats = query.shape[2] // key.shape[2]
        key, value = key.repeat_interleave(repeats, dim=2), value.repeat_interleave(repeats, dim=2)
    options: dict[str, Any] = {"is_causal": True, "dropout_p": dropout, "scale": scale}
    options["enable_gqa"] = query.shape[2] != key.shape[2]
    with sdpa_kernel(_KERNELS):
        outputs = [
            scaled_dot_product_attention(q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2), **options)
            for q, k, v in zip(*(each.split(list(lengths), dim=1) for each in (query, key, value)), strict=True)
        ]
    outputs = [output.transpose(1, 2) for output in outputs]
    return outputs[0] if len(outputs) == 1 else torch.cat(outputs, dim=1)


def _has_grouped_kernel(query: torch.Tensor) -> bool:
    """On CUDA only the flash kernel takes grouped heads. Without it torch would build the square matrix."""
    if not query.is_cuda:
        return True
    return query.dtype != torch.float32 and torch.cuda.get_device_capability(query.device) >= (8, 0)
