"""Models an operator's time: that of its arithmetic or of its memory traffic, whichever takes the GPU longer."""

import ctypes
import itertools
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from benchmarks.nullgpu import cards
from benchmarks.nullgpu.cards import Card

_PRODUCTS = {"mm", "addmm", "_addmm_activation", "bmm", "baddbmm", "addbmm", "mv", "addmv", "dot", "_int_mm"}
_PRODUCTS |= {"_scaled_mm", "_scaled_mm_v2", "_grouped_mm", "_scaled_grouped_mm", "_scaled_grouped_mm_v2"}
# These write their first argument, or take its shape, without reading it.
_BLIND = {"copy_", "fill_", "zero_", "normal_", "uniform_", "bernoulli_", "_foreach_copy_", "_foreach_zero_"}
_BLIND |= {"zeros_like", "ones_like", "full_like", "rand_like", "randn_like", "new_zeros", "new_ones", "new_full"}
# These touch only the indexed part of their first argument.
_GATHERS = {"index", "index_select", "gather", "embedding", "take", "nll_loss_forward"}
_SCATTERS = {"index_add_", "index_copy_", "index_put_", "_index_put_impl_", "scatter_", "scatter_add_"}
# Per element of the queries: an fp32 sum of their gradient, and the keys' and values' gradients for every head.
_ATTENTION_SCRATCH_BYTES = 20


@dataclass(frozen=True)
class Cost:
    """The modelled cost of one operator, without the overhead of its launches."""

    kind: str
    bytes: int
    flops: int
    seconds: float
    note: str | None = None


def operator_cost(card: Card, operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any], result: Any) -> Cost:
    """Model one call of a torch operator, from its arguments and its result."""
    name, schema = operator.overloadpacket.__name__, operator._schema.arguments
    named = dict(zip((argument.name for argument in schema), args, strict=False)) | kwargs
    changed = [argument for argument in schema if argument.alias_info and argument.alias_info.is_write]
    written = on_card([result, *(named.get(argument.name) for argument in changed)])
    unread = {argument.name for argument in changed if argument.kwarg_only}
    if name in _BLIND | _GATHERS | _SCATTERS:
        unread.add(schema[0].name)
    read = on_card([value for key, value in named.items() if key not in unread])
    moved = _bytes(read) + _bytes(written)
    if name in _GATHERS:
        moved += _bytes(written)
    elif name in _SCATTERS:
        moved = 3 * _bytes(read)

    if name.rstrip("_") in _PRODUCTS:
        return _product(card, name, args, moved)
    if "attention" in name and "query" in named:
        return _attention(card, name, named, moved)
    if name in ("convolution", "convolution_backward"):
        return _convolution(card, named, result, moved)
    share = 1 if name == "cat" or all(each.is_contiguous() for each in read + written) else cards.STRIDED_SHARE
    return Cost("elementwise", moved, 0, moved / (card.memory_gb_s * 1e9 * share))


def triton_cost(card: Card, args: tuple[Any, ...]) -> Cost:
    """Model one Triton kernel, assuming that it reads or writes each tensor once."""
    moved = _bytes(on_card([getattr(each, "base", each) for each in args]))
    return Cost("triton", moved, 0, moved / (card.memory_gb_s * 1e9))


def on_card(values: Any) -> list[torch.Tensor]:
    """Return the distinct CUDA tensors among nested values."""
    return list({id(each): each for each in tree_leaves(values) if torch.is_tensor(each) and each.is_cuda}.values())


def _bytes(tensors: list[torch.Tensor]) -> int:
    """Count the bytes in the tensors. An expanded dimension is read only once."""
    return sum(
        tensor.itemsize * math.prod(size for size, stride in zip(tensor.shape, tensor.stride(), strict=True) if stride)
        for tensor in tensors
    )


def _product(card: Card, name: str, args: tuple[Any, ...], moved: int) -> Cost:
    left, right = args[1:3] if "add" in name else args[:2]
    # Groups that share a 2-D operand split it between them, so their sizes do not matter.
    batch = left.shape[0] if left.ndim == right.ndim == 3 else 1
    flops = 2 * batch * math.prod(left.shape[-2:]) * (right.shape[-1] if right.ndim > 1 else 1)
    return _gemm(card, flops, moved, left.dtype)


def _convolution(card: Card, named: Mapping[str, Any], result: Any, moved: int) -> Cost:
    output, weight = named.get("grad_output", result), named["weight"]
    products = sum(named["output_mask"][:2]) if "output_mask" in named else 1
    positions = (named["input"] if named["transposed"] else output).numel()
    return _gemm(card, 2 * products * positions * math.prod(weight.shape[1:]), moved, weight.dtype)


def _gemm(card: Card, flops: int, moved: int, dtype: torch.dtype) -> Cost:
    tflops = card.gemm_tflops * 2 / dtype.itemsize
    has_tf32 = card.capability >= 80 and torch.backends.cuda.matmul.fp32_precision == "tf32"
    if (dtype.itemsize >= 4 and not has_tf32) or (dtype == torch.bfloat16 and card.capability < 80):
        tflops = card.fp32_tflops
    computing, moving = flops / (tflops * 1e12), moved / (card.memory_gb_s * 1e9)
    return Cost("gemm" if computing >= moving else "gemm_memory_bound", moved, flops, max(computing, moving))


def _attention(card: Card, name: str, named: Mapping[str, Any], moved: int) -> Cost:
    query, key, value = named["query"], named["key"], named["value"]
    # [batch, heads, tokens, width] for the former, and [(batch,) tokens, heads, width] for the others.
    token_axis, head_axis = (-2, -3) if name.startswith("_scaled_dot_product") else (-3, -2)
    queries, queries_known = _lengths(named, "q", query, token_axis)
    keys, keys_known = _lengths(named, "k", key, token_axis)
    is_causal = named.get("is_causal") or named.get("custom_mask_type") or named.get("window_size_right") == 0
    pairs = sum(q * k - (math.comb(min(q, k), 2) if is_causal else 0) for q, k in zip(queries, keys, strict=False))

    direction = "backward" if "backward" in name else "forward"
    tflops = card.attention_tflops if query.itemsize == 2 else min(card.attention_tflops, card.fp32_tflops)
    widths, scratch = query.shape[-1] + value.shape[-1], 0
    if direction == "backward":
        tflops *= cards.ATTENTION_BACKWARD_SHARE
        widths, scratch = 3 * query.shape[-1] + 2 * value.shape[-1], _ATTENTION_SCRATCH_BYTES * query.numel()
    flops, rate = 2 * pairs * query.shape[head_axis] * widths, card.memory_gb_s * 1e9
    seconds = max(flops / (tflops * 1e12), moved / rate, cards.ATTENTION_LEAST_SECONDS[direction]) + scratch / rate
    note = "Some attention lengths were computed on the GPU, and so are unknown: equal lengths were assumed."
    return Cost("attention", moved + scratch, flops, seconds, None if queries_known and keys_known else note)


def _lengths(named: Mapping[str, Any], side: str, tensor: torch.Tensor, token_axis: int) -> tuple[list[int], bool]:
    """Return each sequence's length, and whether that is known. It is known if the offsets came from the host."""
    offsets, tokens = named.get(f"cum_seq_{side}", named.get(f"cu_seqlens_{side}")), tensor.shape[token_axis]
    if offsets is None or offsets.numel() < 2:
        return [tokens] * (tensor.shape[0] if tensor.ndim == 4 else 1), True
    if side == "k" and (used := named.get("seqused_k")) is not None:
        lengths = _values(used)
    else:
        lengths = [stop - start for start, stop in itertools.pairwise(_values(offsets))]
    if min(lengths) >= 0 and sum(lengths) > 0:
        return lengths, True
    return [tokens // len(lengths)] * len(lengths), False


def _values(tensor: torch.Tensor) -> list[int]:
    """Read an int32 vector on the null GPU. Its memory is this process's own, and this read counts as no copy."""
    return list((ctypes.c_int32 * tensor.numel()).from_address(tensor.data_ptr()))
