"""Computes the KL divergence of each token's distribution from a teacher's, for one chunk of tokens.

As in `cross_entropy.py`, the inputs are the outputs of the LM heads' matrix products, [tokens, vocab_size], and only a
piece of a chunk is ever held in fp32. Autograd records nothing.
"""

from typing import Any, NamedTuple

import torch

from finetune.kernels.cross_entropy import FP32_PIECES, LogitRule


class Divergence(NamedTuple):
    """The statistics of each token's two distributions. Every field is [tokens, 1]."""

    kl: torch.Tensor
    """The reverse KL divergence, which is that of the student from the teacher."""
    log_sum_exp: torch.Tensor
    teacher_log_sum_exp: torch.Tensor


def reverse_kl(
    raw_logits: torch.Tensor, teacher_raw_logits: torch.Tensor, rules: tuple[LogitRule, LogitRule], *, with_grad: bool
) -> Divergence:
    """Return the divergences. With `with_grad`, `raw_logits` is overwritten by the gradient of each token's."""
    pieces = []
    for own, theirs in zip(raw_logits.chunk(FP32_PIECES), teacher_raw_logits.chunk(FP32_PIECES), strict=True):
        (logits, derivative), (teacher_logits, _) = rules[0].logits(own), rules[1].logits(theirs)
        sums = logits.logsumexp(1, keepdim=True), teacher_logits.logsumexp(1, keepdim=True)
        probs, log_ratios = _probs_and_log_ratios(logits, teacher_logits, *sums)
        pieces.append((kl := (probs * log_ratios).sum(1, keepdim=True), *sums))
        if with_grad:
            own.copy_(_grad(probs, log_ratios, kl, derivative))
    return Divergence(*map(torch.cat, zip(*pieces, strict=True)))


def grad_of_reverse_kl(
    raw_logits: torch.Tensor, teacher_raw_logits: torch.Tensor, rules: tuple[LogitRule, LogitRule], known: Divergence
) -> torch.Tensor:
    """Return the gradient of the `known` divergences for a slice of the vocabulary, [tokens, columns], in fp32."""
    (logits, derivative), (teacher_logits, _) = rules[0].logits(raw_logits), rules[1].logits(teacher_raw_logits)
    probs, log_ratios = _probs_and_log_ratios(logits, teacher_logits, known.log_sum_exp, known.teacher_log_sum_exp)
    return _grad(probs, log_ratios, known.kl, derivative)


def _probs_and_log_ratios(
    logits: torch.Tensor, teacher_logits: torch.Tensor, log_sum_exp: torch.Tensor, teacher_log_sum_exp: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor]:
    """Overwrite the two with the student's probabilities, and the log of their ratios to the teacher's."""
    log_probs = logits.sub_(log_sum_exp)
    log_ratios = teacher_logits.sub_(teacher_log_sum_exp).neg_().add_(log_probs)
    return log_probs.exp_(), log_ratios


def _grad(probs: torch.Tensor, log_ratios: torch.Tensor, kl: torch.Tensor, derivative: Any) -> torch.Tensor:
    grad = log_ratios.sub_(kl).mul_(probs)
    return grad if derivative is None else grad.mul_(derivative)
