"""Computes each target token's log-probability, and its gradient, for one chunk of tokens.

The input is `raw_logits`, [tokens, vocab_size]: the output of the LM head's matrix product, before any scaling or
soft-capping.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from finetune.kernels.compiler import compiled

FP32_PIECES = 8
"""The plain version upcasts a chunk to fp32 in this many pieces, so that the whole chunk is never held in fp32."""


@dataclass(frozen=True)
class LogitRule:
    """The way a model turns the LM head's output into logits: it multiplies by `scale`, then soft-caps at `cap`."""

    scale: float = 1.0
    cap: float | None = None

    @classmethod
    def of(cls, config: Any) -> "LogitRule":
        """Read the rule from a transformers config."""
        scale = (getattr(config, "logit_scale", None) or 1.0) / (getattr(config, "logits_scaling", None) or 1.0)
        return cls(scale, getattr(config, "final_logit_softcapping", None))

    def at(self, temperature: float | None) -> "LogitRule":
        """Return the rule that also divides the logits by a temperature."""
        return LogitRule(self.scale / temperature, self.cap and self.cap / temperature) if temperature else self

    def logits(self, raw_logits: torch.Tensor) -> tuple[torch.Tensor, Any]:
        """Return the fp32 logits, and their derivative with respect to `raw_logits`, which may be overwritten.

        The input and the logits are [tokens, vocab_size], or a slice of the vocabulary. The derivative has the same
        shape with soft-capping. Otherwise it is a number, or None when it is 1.
        """
        logits = raw_logits.float()
        if self.cap:
            tanh = logits.mul_(self.scale / self.cap).tanh_()
            return tanh * self.cap, self.scale * (1 - tanh.square())
        return (logits, None) if self.scale == 1 else (logits.mul_(self.scale), self.scale)


class TargetScores(NamedTuple):
    """The statistics of each token's softmax. Every field is [tokens, 1]."""

    log_probs: torch.Tensor
    max_logit: torch.Tensor
    sum_exp: torch.Tensor
    """This is the sum of exp(logit - max_logit). Folded into a logsumexp, it would lose digits to a large logit."""
    hits: torch.Tensor
    """This is true where the target has the largest logit."""


def cross_entropy(
    raw_logits: torch.Tensor, targets: torch.Tensor, rule: LogitRule, *, with_grad: bool, fast: bool = False
) -> tuple[TargetScores, torch.Tensor | None]:
    """Return the log-probabilities of `targets`, [tokens, 1], under `raw_logits`, [tokens, vocab_size].

    With `with_grad`, the second result is the gradient of each token's log-probability with respect to its row of
    `raw_logits`, [tokens, vocab_size]. Otherwise it is None. `raw_logits` may be overwritten, and autograd records
    nothing.
    """
    if fast:
        *scores, grad_logits = _fused(raw_logits, targets, rule.scale, rule.cap, with_grad)
        return TargetScores(*scores), grad_logits
    pieces = []
    for piece, target in zip(raw_logits.chunk(FP32_PIECES), targets.chunk(FP32_PIECES), strict=True):
        logits, derivative = rule.logits(piece)
        max_logit = logits.amax(dim=1, keepdim=True)
        shifted_target = logits.sub_(max_logit).gather(1, target)
        sum_exp = logits.exp_().sum(dim=1, keepdim=True)
        pieces.append((shifted_target - sum_exp.log(), max_logit, sum_exp, shifted_target == 0))
        if with_grad:
            piece.copy_(grad_of_log_probs(logits.div_(sum_exp), target, derivative))
    return TargetScores(*map(torch.cat, zip(*pieces, strict=True))), raw_logits if with_grad else None


def grad_of_log_probs(probs: torch.Tensor, targets: torch.Tensor, derivative: Any) -> torch.Tensor:
    """Overwrite `probs` with the gradient of the targets' log-probabilities, which is one-hot minus softmax.

    `probs` and the result are [tokens, columns], where the columns are the vocabulary or a slice of it. `targets`,
    [tokens, 1], counts from the first of these columns, and may lie outside them. `derivative` is the one that
    `LogitRule.logits` returns.
    """
    columns = targets.clamp(0, probs.shape[1] - 1)
    result = probs.neg_().scatter_add_(1, columns, (columns == targets).float())
    return result if derivative is None else result.mul_(derivative)


@compiled
def _fused(
    raw_logits: torch.Tensor, targets: torch.Tensor, scale: float, cap: float | None, with_grad: bool
) -> tuple[Any, ...]:
    """Do what `cross_entropy` does, in a form that the compiler fuses.

    `raw_logits` is [tokens, vocab_size] and `targets` is [tokens, 1]. The result is the four fields of `TargetScores`,
    and then the gradient, [tokens, vocab_size], or None.
    """
    logits, derivative = LogitRule(scale, cap).logits(raw_logits.to(torch.float32, copy=True))
    is_target = torch.arange(logits.shape[1], device=logits.device) == targets
    max_logit = logits.amax(dim=1, keepdim=True)
    shifted_target = torch.where(is_target, logits, 0).sum(dim=1, keepdim=True) - max_logit
    sum_exp = (logits - max_logit).exp().sum(dim=1, keepdim=True)
    log_sum_exp = sum_exp.log()
    grad_logits = None
    if with_grad:
        grad_logits = is_target.float() - (logits - max_logit - log_sum_exp).exp()
        grad_logits = (grad_logits if derivative is None else grad_logits * derivative).to(raw_logits.dtype)
    return shifted_target - log_sum_exp, max_logit, sum_exp, shifted_target == 0, grad_logits
