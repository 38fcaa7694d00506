"""Small inputs on which a fast kernel must agree with the plain operations, forward and backward.

A probe has the widths of the model that will run, so running it also compiles every kernel that training will call.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

import torch

from finetune.kernels import KernelName
from finetune.kernels.attention import attention_by_sequence, varlen_attention
from finetune.kernels.cross_entropy import LogitRule, cross_entropy
from finetune.kernels.rms_norm import add_rms_norm, rms_norm
from finetune.kernels.rotary import apply_rotary
from finetune.kernels.swiglu import swiglu, swiglu_backward

# The compiler lays a kernel out for the size that it first sees, so there are enough tokens to fill a GPU.
_LENGTHS = [7, 1, 200, 313]
_TOKENS = sum(_LENGTHS)
# By dtype, the error that a token's vector may have. Each is several times what the rounding of its type explains.
_TOLERANCES = {torch.bfloat16: 2e-2, torch.float16: 4e-3, torch.float32: 1e-4}
Random = Callable[..., torch.Tensor]
"""Takes a shape, and returns normal numbers. The fast run and the plain one get the same."""


@dataclass(frozen=True)
class Probe:
    """One kernel at one set of sizes, which are the further arguments of its function in this module."""

    kernel: KernelName
    sizes: tuple[Any, ...]

    def agrees(self, device: torch.device, dtype: torch.dtype) -> bool:
        """Compare the fast kernel in `dtype` with the plain operations in fp32."""
        fast, plain = (self._run(device, dtype, fast=fast) for fast in (True, False))
        return not any(_differs(*pair, _TOLERANCES[dtype]) for pair in zip(fast, plain, strict=True))

    def _run(self, device: torch.device, dtype: torch.dtype, *, fast: bool) -> Sequence[torch.Tensor]:
        generator = torch.Generator(device).manual_seed(0)

        def random(*shape: int) -> torch.Tensor:
            values = torch.randn(shape, generator=generator, device=device, dtype=dtype)
            return values if fast else values.float()

        return _RUNS[self.kernel](random, fast, *self.sizes)


def _differs(fast: torch.Tensor, plain: torch.Tensor, tolerance: float) -> bool:
    """Judge each token alone, so that one wrong row is not lost in the mean. NaN counts as different."""
    fast, plain = (
        each.detach().float().reshape(_TOKENS if _TOKENS in plain.shape else 1, -1) for each in (fast, plain)
    )
    error, size = (fast - plain).norm(dim=1), plain.norm(dim=1)
    return bool((error <= tolerance * size.clamp(min=size.mean())).logical_not().any())


def _with_gradients(
    random: Random, outputs: Sequence[torch.Tensor], inputs: Sequence[torch.Tensor]
) -> list[torch.Tensor]:
    grad_outputs = [random(*each.shape) for each in outputs]
    return [*outputs, *torch.autograd.grad(outputs, [each for each in inputs if each.requires_grad], grad_outputs)]


def _attention(random: Random, fast: bool, heads: int, kv_heads: int, head_dim: int) -> list[torch.Tensor]:
    packed = random(1, _TOKENS, heads + 2 * kv_heads, head_dim).requires_grad_()
    query, key, value = packed.split([heads, kv_heads, kv_heads], dim=2)
    if fast:
        cu_seqlens = torch.tensor([0, *accumulate(_LENGTHS)], dtype=torch.int32, device=packed.device)
        output = varlen_attention(query, key, value, cu_seqlens, max(_LENGTHS))
    else:
        output = attention_by_sequence(zip(*(each.split(_LENGTHS, dim=1) for each in (query, key, value)), strict=True))
    return _with_gradients(random, [output], [packed])


def _rms_norm(random: Random, fast: bool, width: int, eps: float, is_trained: bool) -> list[torch.Tensor]:
    hidden, residual = (random(1, _TOKENS, width).requires_grad_() for _ in range(2))
    weight = random(width).requires_grad_(is_trained)
    outputs = [rms_norm(hidden, weight, eps, fast=fast), *add_rms_norm(hidden, residual, weight, eps, fast=fast)]
    return _with_gradients(random, outputs, [hidden, residual, weight])


def _rotary(
    random: Random, fast: bool, heads: int, rotated_heads: int, head_dim: int, pairs: int, interleaved: bool
) -> list[torch.Tensor]:
    inputs, angles = random(1, _TOKENS, heads, head_dim).requires_grad_(), random(1, _TOKENS, pairs).float()
    output = apply_rotary(inputs, angles.cos(), angles.sin(), rotated_heads, interleaved=interleaved, fast=fast)
    return _with_gradients(random, [output], [inputs])


@torch.no_grad()
def _swiglu(random: Random, fast: bool, width: int) -> list[torch.Tensor]:
    gate_up = random(_TOKENS, 2 * width)
    return [swiglu(gate_up, fast=fast), *swiglu_backward(gate_up, random(_TOKENS, width), fast=fast)]


@torch.no_grad()
def _cross_entropy(random: Random, fast: bool, vocab_size: int, rule: LogitRule) -> list[torch.Tensor]:
    results: list[Any] = []
    for with_grad in (False, True):
        # Logits that are spread widely give the softmax a share in the gradient that is as large as the target's.
        product = random(_TOKENS, vocab_size).mul_(4)
        targets = torch.linspace(0, vocab_size - 1, _TOKENS, device=product.device).long()[:, None]
        targets[::2] = product[::2].argmax(1, keepdim=True)
        scores, grad = cross_entropy(product, targets, rule, with_grad=with_grad, fast=fast)
        results += [*scores, grad] if with_grad else scores
    return results


_RUNS: dict[KernelName, Callable[..., list[torch.Tensor]]] = {
    "attention": _attention,
    "rms_norm": _rms_norm,
    "rotary": _rotary,
    "swiglu": _swiglu,
    "cross_entropy": _cross_entropy,
}
