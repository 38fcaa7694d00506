"""The output head, in chunks: log-probabilities of the targets without ever holding all the logits."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from peft.tuners.lora import LoraLayer
from torch import nn

from finetune.runtime.zero.slices import full_shape

WIDE_PIECES = 8
"""A chunk of logits is widened to fp32 in this many pieces."""


def chunk_elements(words: int, width: int) -> int:
    """Each chunk reads the whole head, which takes a few hundred tokens to pay for. None is larger than the head."""
    return max(min(words * width, max(words * max(256, width // 8), 1 << 24)), 1 << 20)


@dataclass(frozen=True)
class LogitRule:
    """What some models do to their logits after the head: multiply them, then cap them softly."""

    scale: float = 1.0
    cap: float | None = None

    @classmethod
    def of(cls, config: Any) -> "LogitRule":
        scale = (getattr(config, "logit_scale", None) or 1.0) / (getattr(config, "logits_scaling", None) or 1.0)
        return cls(scale, getattr(config, "final_logit_softcapping", None))

    def logits(self, product: torch.Tensor) -> tuple[torch.Tensor, Any]:
        """The fp32 logits, perhaps written over the head's output, and their derivative by it (None for 1)."""
        logits = product.float()
        if self.cap:
            squashed = logits.mul_(self.scale / self.cap).tanh_()
            return squashed * self.cap, self.scale * (1 - squashed.square())
        return (logits, None) if self.scale == 1 else (logits.mul_(self.scale), self.scale)


class _TargetLogProbs(torch.autograd.Function):
    """Takes inputs [tokens, width] and as many weights [vocabulary, width]: the head, its bias, its adapter.

    A token's log-probability depends on that token's inputs alone. So the forward pass finds their gradient while
    it has the logits, and the backward pass only scales it. Logits are computed again only for a trained weight.
    """

    @staticmethod
    def forward(ctx: Any, targets: torch.Tensor, rule: LogitRule, chunk: int, *terms: torch.Tensor) -> Any:
        inputs, weights = terms[: len(terms) // 2], terms[len(terms) // 2 :]
        slopes = {index: torch.empty_like(values) for index, values in enumerate(inputs) if values.requires_grad}
        log_probs, peaks, totals = (targets.new_empty(len(targets), 1, dtype=torch.float32) for _ in range(3))
        hits = targets.new_empty(len(targets), 1, dtype=torch.bool)
        size = max(chunk // len(weights[0]), 1)
        for rows in _pieces(len(targets), size):
            product = _product([values[rows] for values in inputs], weights)
            by_token = (product, targets[rows], log_probs[rows], peaks[rows], totals[rows], hits[rows])
            pieces = (each.split(-(-size // WIDE_PIECES)) for each in by_token)
            for piece, target, log_prob, peak, total, hit in zip(*pieces, strict=True):
                logits, slope = rule.logits(piece)
                chosen = logits.sub_(peak.copy_(logits.amax(dim=1, keepdim=True))).gather(1, target[:, None])
                hit.copy_(chosen == 0)
                log_prob.copy_(chosen - total.copy_(logits.exp_().sum(dim=1, keepdim=True)).log())
                if slopes:
                    piece.copy_(_by_logit(logits, total, target, slope))
            for index, by_input in slopes.items():
                by_input[rows] = product @ weights[index]
            del product, by_token, piece, logits
        ctx.rule, ctx.chunk, ctx.slopes = rule, chunk, slopes
        ctx.save_for_backward(targets, peaks, totals, *terms)
        ctx.mark_non_differentiable(hits)
        return log_probs[:, 0], hits

    @staticmethod
    def backward(ctx: Any, upstream: torch.Tensor, _hits: None) -> tuple[torch.Tensor | None, ...]:
        targets, peaks, totals, *terms = ctx.saved_tensors
        count = len(terms) // 2
        inputs, weights = terms[:count], terms[count:]
        gradients = {index: (slope * upstream[:, None]).to(slope.dtype) for index, slope in ctx.slopes.items()}
        trained = [index for index in range(count) if weights[index].requires_grad]
        gradients.update({count + index: torch.empty_like(weights[index]) for index in trained})
        # Cut along the vocabulary, each piece of a weight's gradient is one product, and nothing is summed in 16 bits.
        for words in _pieces(len(weights[0]) if trained else 0, ctx.chunk // 4 // max(len(targets), 1)):
            logits, slope = ctx.rule.logits(_product(inputs, [weight[words] for weight in weights]))
            by_logit = _by_logit(logits.sub_(peaks).exp_(), totals, targets - words.start, slope).mul_(
                upstream[:, None]
            )
            for index in trained:
                gradients[count + index][words] = by_logit.T.to(weights[index].dtype) @ inputs[index]
        return None, None, None, *(gradients.get(index) for index in range(len(terms)))


def _product(inputs: Sequence[torch.Tensor], weights: Sequence[torch.Tensor]) -> torch.Tensor:
    product = inputs[0] @ weights[0].T
    for values, weight in zip(inputs[1:], weights[1:], strict=True):
        product.addmm_(values, weight.T)
    return product


def _pieces(total: int, size: int) -> list[slice]:
    size = max(size, 1)
    return [slice(start, start + size) for start in range(0, total, size)]


def _by_logit(exponentials: torch.Tensor, totals: torch.Tensor, targets: torch.Tensor, slope: Any) -> torch.Tensor:
    """One-hot minus softmax, written over `exponentials`. A target may lie outside these columns."""
    columns = targets.clamp(0, exponentials.shape[1] - 1)
    result = exponentials.div_(-totals)
    result.scatter_add_(1, columns[:, None], (columns == targets).float()[:, None])
    return result if slope is None else result.mul_(slope)


class ChunkedHead(nn.Module):
    """Shares the head's parameters as its own, so that ZeRO-3 gathers them once, however many chunks a rank has."""

    def __init__(self, head: Any, rule: LogitRule, chunk: int | None = None) -> None:
        super().__init__()
        self.adapted = isinstance(head, LoraLayer)
        base = head.get_base_layer() if self.adapted else head
        self.weight, self.bias = base.weight, base.bias
        self.rule, self.chunk = rule, chunk or chunk_elements(*full_shape(self.weight))
        if self.adapted:
            self.lora_a, self.lora_b = head.lora_A["default"].weight, head.lora_B["default"].weight
            self.lora_scale = head.scaling["default"]
            self.lora_dropout = getattr(head.lora_dropout["default"], "p", 0.0)

    def forward(self, hidden: torch.Tensor, targets: torch.Tensor | None, *, with_hits: bool = False) -> torch.Tensor:
        """Without targets, the logits. `with_hits` adds a row that is 1 where the target is the likeliest token."""
        inputs, weights = [hidden], [self.weight]
        if self.bias is not None:
            inputs.append(hidden.new_ones(len(hidden), 1))
            weights.append(self.bias[:, None])
        if self.adapted:
            dropped = nn.functional.dropout(hidden, self.lora_dropout, self.training)
            inputs.append(nn.functional.linear(dropped, self.lora_a) * self.lora_scale)
            weights.append(self.lora_b)
        if targets is None:
            return self.rule.logits(_product(inputs, weights))[0]
        log_probs, hits = _TargetLogProbs.apply(targets, self.rule, self.chunk, *inputs, *weights)
        return torch.stack((log_probs, hits[:, 0].float())) if with_hits else log_probs
