"""Small test inputs on which a fast kernel must agree with the plain operations, forward and backward.

A probe has the sizes of the model that will be trained, so running it also compiles every kernel that training calls.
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

# The compiler tunes a kernel for the first size that it sees, so these sequences have enough tokens to fill a GPU.
_LENGTHS = [7, 1, 200, 313]
_TOKENS = sum(_LENGTHS)
# This is the relative error that a token's vector may have: several times what the dtype's rounding explains.
_TOLERANCES = {torch.bfloat16: 2e-2, torch.float16: 4e-3, torch.float32: 1e-4}
Random = Callable[..., torch.Tensor]
"""It returns normally distributed values of a given shape. The fast run and the plain one get the same values."""


@dataclass(frozen=True)
class Probe:
    """A check of one kernel at one set of sizes. `sizes` are the last arguments of that kernel's function below."""

    kernel: KernelName
    sizes: tuple[Any, ...]

    def agrees(self, device: torch.device, dtype: torch.dtype) -> bool:
        """Tell whether the fast kernel in `dtype` gives the same results as the plain operations in fp32."""
        fast, plain = (self._run(device, dtype, fast=fast) for fast in (True, False))
        return not any(_differs(*pair, _TOLERANCES[dtype]) for pair in zip(fast, plain, strict=True))

    def _run(self, device: torch.device, dtype: torch.dtype, *, fast: bool) -> Sequence[torch.Tensor]:
        """Return the outputs and gradients of one version of the kernel, on seeded random inputs."""
        generator = torch.Generator(device).manual_seed(0)

        def random(*shape: int) -> torch.Tensor:
            values = torch.randn(shape, generator=generator, device=device, dtype=dtype)
            return values if fast else values.float()

        return _RUN_BY_KERNEL[self.kernel](random, fast, *self.sizes)


def _differs(fast: torch.Tensor, plain: torch.Tensor, tolerance: float) -> bool:
    """Tell whether two results of the same shape differ by more than a relative `tolerance`. NaN counts as different.

    They are compared as [tokens, -1], token by token, so that one wrong row is not lost in the mean. A result with no
    token axis, such as a weight's gradient, is compared as a whole.
    """
    rows = _TOKENS if _TOKENS in plain.shape else 1
    fast, plain = (each.detach().float().reshape(rows, -1) for each in (fast, plain))
    error, norm = (fast - plain).norm(dim=1), plain.norm(dim=1)
    return bool((error <= tolerance * norm.clamp(min=norm.mean())).logical_not().any())


def _with_gradients(
    random: Random, outputs: Sequence[torch.Tensor], inputs: Sequence[torch.Tensor]
) -> list[torch.Tensor]:
    """Return `outputs`, followed by the gradients that random `grad_outputs` give the inputs that require one."""
    grad_outputs = [random(*each.shape) for each in outputs]
    return [*outputs, *torch.autograd.grad(outputs, [each for each in inputs if each.requires_grad], grad_outputs)]


def _attention(random: Random, fast: bool, heads: int, kv_heads: int, head_dim: int) -> list[torch.Tensor]:
    """Run attention on packed queries, keys and values, [1, tokens, heads + 2 * kv_heads, head_dim]."""
    qkv = random(1, _TOKENS, heads + 2 * kv_heads, head_dim).requires_grad_()
    query, key, value = qkv.split([heads, kv_heads, kv_heads], dim=2)
    if fast:
        cu_seqlens = torch.tensor([0, *accumulate(_LENGTHS)], dtype=torch.int32, device=qkv.device)
        output = varlen_attention(query, key, value, cu_seqlens, max(_LENGTHS))
    else:
        output = attention_by_sequence(zip(*(each.split(_LENGTHS, dim=1) for each in (query, key, value)), strict=True))
    return _with_gradients(random, [output], [qkv])


def _rms_norm(random: Random, fast: bool, hidden_size: int, eps: float, is_trained: bool) -> list[torch.Tensor]:
    """Run RMSNorm on [1, tokens, hidden_size], with and without the residual add."""
    hidden, residual = (random(1, _TOKENS, hidden_size).requires_grad_() for _ in range(2))
    weight = random(hidden_size).requires_grad_(is_trained)
    outputs = [rms_norm(hidden, weight, eps, fast=fast), *add_rms_norm(hidden, residual, weight, eps, fast=fast)]
    return _with_gradients(random, outputs, [hidden, residual, weight])


def _rotary(
    random: Random, fast: bool, heads: int, rotated_heads: int, head_dim: int, pairs: int, interleaved: bool
) -> list[torch.Tensor]:
    """Rotate [1, tokens, heads, head_dim] by random angles, [1, tokens, pairs]."""
    inputs, angles = random(1, _TOKENS, heads, head_dim).requires_grad_(), random(1, _TOKENS, pairs).float()
    output = apply_rotary(inputs, angles.cos(), angles.sin(), rotated_heads, interleaved=interleaved, fast=fast)
    return _with_gradients(random, [output], [inputs])


@torch.no_grad()
def _swiglu(random: Random, fast: bool, intermediate_size: int) -> list[torch.Tensor]:
    """Run SwiGLU and its backward pass on [tokens, 2 * intermediate_size]."""
    gate_up = random(_TOKENS, 2 * intermediate_size)
    return [swiglu(gate_up, fast=fast), *swiglu_backward(gate_up, random(_TOKENS, intermediate_size), fast=fast)]


@torch.no_grad()
def _cross_entropy(random: Random, fast: bool, vocab_size: int, rule: LogitRule) -> list[torch.Tensor]:
    """Score targets under logits of [tokens, vocab_size], with and without the gradient."""
    results: list[Any] = []
    for with_grad in (False, True):
        # Logits that are spread widely give the softmax a share in the gradient that is as large as the target's.
        logits = random(_TOKENS, vocab_size).mul_(4)
        targets = torch.linspace(0, vocab_size - 1, _TOKENS, device=logits.device).long()[:, None]
        targets[::2] = logits[::2].argmax(1, keepdim=True)
        scores, grad = cross_entropy(logits, targets, rule, with_grad=with_grad, fast=fast)
        results += [*scores, grad] if with_grad else scores
    return results


_RUN_BY_KERNEL: dict[KernelName, Callable[..., list[torch.Tensor]]] = {
    "attention": _attention,
    "rms_norm": _rms_norm,
    "rotary": _rotary,
    "swiglu": _swiglu,
    "cross_entropy": _cross_entropy,
}
