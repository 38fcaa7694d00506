"""The log-probability of each target and its gradient, from one chunk of the output head's product."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from finetune.kernels.compiler import compiled

FP32_PIECES = 8
"""The plain version widens a chunk to fp32 in this many pieces."""


@dataclass(frozen=True)
class LogitRule:
    """What some models do to the head's product to get their logits: multiply it, then cap it softly."""

    scale: float = 1.0
    cap: float | None = None

    @classmethod
    def of(cls, config: Any) -> "LogitRule":
        """Read the rule from a transformers config."""
        scale = (getattr(config, "logit_scale", None) or 1.0) / (getattr(config, "logits_scaling", None) or 1.0)
        return cls(scale, getattr(config, "final_logit_softcapping", None))

    def logits(self, product: torch.Tensor) -> tuple[torch.Tensor, Any]:
        """Return the fp32 logits, perhaps written over `product`, and their derivative by it (None for 1)."""
        logits = product.float()
        if self.cap:
            squashed = logits.mul_(self.scale / self.cap).tanh_()
            return squashed * self.cap, self.scale * (1 - squashed.square())
        return (logits, None) if self.scale == 1 else (logits.mul_(self.scale), self.scale)


class TargetScores(NamedTuple):
    """What a chunk's logits say of its targets. Each is [tokens, 1]."""

    log_probs: torch.Tensor
    peaks: torch.Tensor
    totals: torch.Tensor
    """The sum of exp(logit - peak). Folded into a logsumexp, it would lose digits to a large peak."""
    hits: torch.Tensor
    """True where the target is the likeliest token."""


def cross_entropy(
    product: torch.Tensor, targets: torch.Tensor, rule: LogitRule, *, with_grad: bool, fast: bool = False
) -> tuple[TargetScores, torch.Tensor | None]:
    """Score `targets`, [tokens, 1], under `product`, [tokens, vocab_size], which may be overwritten.

    `with_grad` asks for the gradient of each token's log-probability by its row of `product`. No autograd is recorded.
    """
    if fast:
        *scores, grad = _fused(product, targets, rule.scale, rule.cap, with_grad)
        return TargetScores(*scores), grad
    pieces = []
    for piece, target in zip(product.chunk(FP32_PIECES), targets.chunk(FP32_PIECES), strict=True):
        logits, slope = rule.logits(piece)
        peak = logits.amax(dim=1, keepdim=True)
        chosen = logits.sub_(peak).gather(1, target)
        total = logits.exp_().sum(dim=1, keepdim=True)
        pieces.append((chosen - total.log(), peak, total, chosen == 0))
        if with_grad:
            piece.copy_(grad_of_log_probs(logits.div_(total), target, slope))
    return TargetScores(*map(torch.cat, zip(*pieces, strict=True))), product if with_grad else None


def grad_of_log_probs(probs: torch.Tensor, targets: torch.Tensor, slope: Any) -> torch.Tensor:
    """Write one-hot minus softmax over `probs`, [tokens, columns]. A target may lie outside these columns."""
    columns = targets.clamp(0, probs.shape[1] - 1)
    result = probs.neg_().scatter_add_(1, columns, (columns == targets).float())
    return result if slope is None else result.mul_(slope)


@compiled
def _fused(
    product: torch.Tensor, targets: torch.Tensor, scale: float, cap: float | None, with_grad: bool
) -> tuple[Any, ...]:
    logits, slope = LogitRule(scale, cap).logits(product.to(torch.float32, copy=True))
    is_target = torch.arange(logits.shape[1], device=logits.device) == targets
    peak = logits.amax(dim=1, keepdim=True)
    chosen = torch.where(is_target, logits, 0).sum(dim=1, keepdim=True) - peak
    total = (logits - peak).exp().sum(dim=1, keepdim=True)
    log_total = total.log()
    grad = None
    if with_grad:
        grad = is_target.float() - (logits - peak - log_total).exp()
        grad = (grad if slope is None else grad * slope).to(product.dtype)
    return chosen - log_total, peak, total, chosen == 0, grad
