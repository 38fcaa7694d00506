"""Causal attention over packed sequences, with no mask and no flash-attn package.

Tensors are [batch, tokens, heads, head_dim]. Keys and values may have fewer heads than the queries.
"""

from collections.abc import Iterable
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

# cuDNN's kernel is left out, because it makes a plan for each length.
_BACKENDS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
_LARGEST_HEAD_DIM = 256


def has_flash_attention(dtype: torch.dtype, capability: tuple[int, int]) -> bool:
    """Tell whether torch's flash kernels run on a GPU: they need 16 bits, and Ampere or a later architecture."""
    return dtype.itemsize == 2 and capability >= (8, 0)


def suits_varlen_attention(key_dim: int, value_dim: int) -> bool:
    """Tell whether `varlen_attention` takes heads of these sizes."""
    return key_dim == value_dim <= _LARGEST_HEAD_DIM and key_dim % 8 == 0


def varlen_attention(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    cu_seqlens: torch.Tensor,
    max_seqlen: int,
    scale: float | None = None,
    dropout: float = 0.0,
) -> torch.Tensor:
    """Attend within all the sequences of a batch of one row, in one call of torch's flash kernel.

    `cu_seqlens` is int32, [sequences + 1]: the offset at which each sequence begins, and then the total.
    """
    # This is the operator below `varlen_attn`, which takes no grouped heads in torch 2.11 and may choose cuDNN.
    rows = query.squeeze(0), key.squeeze(0), value.squeeze(0)
    output, *_ = torch.ops.aten._flash_attention_forward.default(
        *rows, cu_seqlens, cu_seqlens, max_seqlen, max_seqlen, dropout, True, False, scale=scale
    )
    return output[None]


def attention_by_sequence(
    sequences: Iterable[tuple[torch.Tensor, ...]], scale: float | None = None, dropout: float = 0.0
) -> torch.Tensor:
    """Attend within each (query, key, value) in turn, and join the outputs. This runs on any device.

    A sequence with more keys than queries continues from a KV cache, and must have a single query.
    """
    with sdpa_kernel(_BACKENDS):
        outputs = [_attend(query, key, value, scale=scale, dropout_p=dropout) for query, key, value in sequences]
    return outputs[0] if len(outputs) == 1 else torch.cat(outputs, dim=1)


def _attend(query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, **options: Any) -> torch.Tensor:
    heads, groups = query.shape[2], key.shape[2]
    if query.shape[1] < key.shape[1]:
        # One new token sees all the others, so a group's heads can pass for as many queries of one head.
        grouped = query[:, 0].unflatten(1, (groups, -1))
        mixed = scaled_dot_product_attention(grouped, key.transpose(1, 2), value.transpose(1, 2), **options)
        return mixed.flatten(1, 2)[:, None]
    # On CUDA only the flash kernel takes grouped heads. Without it torch would build the square matrix.
    if query.is_cuda and not has_flash_attention(query.dtype, torch.cuda.get_device_capability(query.device)):
        key, value = (each.repeat_interleave(heads // groups, dim=2) for each in (key, value))
    options |= {"is_causal": True, "enable_gqa": heads != key.shape[2]}
    query, key, value = (each.transpose(1, 2) for each in (query, key, value))
    return scaled_dot_product_attention(query, key, value, **options).transpose(1, 2)
