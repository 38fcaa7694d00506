"""The output head, in chunks: log-probabilities of the targets without ever holding all the logits."""

from collections.abc import Sequence
from typing import Any

import torch
from peft.tuners.lora import LoraLayer
from torch import nn

from finetune.distributed.zero.slices import full_shape
from finetune.kernels.cross_entropy import LogitRule, cross_entropy, grad_of_log_probs


def chunk_elements(words: int, width: int) -> int:
    """Each chunk reads the whole head, which takes a few hundred tokens to pay for. None is larger than the head."""
    return max(min(words * width, max(words * max(256, width // 8), 1 << 24)), 1 << 20)


class _TargetLogProbs(torch.autograd.Function):
    """Takes inputs [tokens, width] and as many weights [vocabulary, width]: the head, its bias, its adapter.

    A token's log-probability depends on that token's inputs alone. So the forward pass finds their gradient while
    it has the logits, and the backward pass only scales it. Logits are computed again only for a trained weight.
    """

    @staticmethod
    def forward(ctx: Any, targets: torch.Tensor, rule: LogitRule, chunk: int, fast: bool, *terms: torch.Tensor) -> Any:
        inputs, weights, targets = terms[: len(terms) // 2], terms[len(terms) // 2 :], targets[:, None]
        slopes = {index: torch.empty_like(values) for index, values in enumerate(inputs) if values.requires_grad}
        chunks = []
        # Without tokens there is one empty chunk.
        for rows in _pieces(max(len(targets), 1), chunk // len(weights[0])):
            product = _product([values[rows] for values in inputs], weights)
            scores, grad_product = cross_entropy(product, targets[rows], rule, with_grad=bool(slopes), fast=fast)
            chunks.append(scores)
            for index, slope in slopes.items():
                torch.mm(grad_product, weights[index], out=slope[rows])  # type: ignore[arg-type]
            del product, grad_product
        log_probs, peaks, totals, hits = map(torch.cat, zip(*chunks, strict=True))
        ctx.rule, ctx.chunk, ctx.slopes = rule, chunk, slopes
        ctx.save_for_backward(targets, peaks, totals, *terms)
        ctx.mark_non_differentiable(hits)
        return log_probs[:, 0], hits

    @staticmethod
    def backward(ctx: Any, grad_output: torch.Tensor, _hits: None) -> tuple[torch.Tensor | None, ...]:
        targets, peaks, totals, *terms = ctx.saved_tensors
        count, grad_output = len(terms) // 2, grad_output[:, None]
        inputs, weights = terms[:count], terms[count:]
        grads = {
            index: torch.mul(slope, grad_output, out=torch.empty_like(slope)) for index, slope in ctx.slopes.items()
        }
        trained = [index for index in range(count) if weights[index].requires_grad]
        grads.update({count + index: torch.empty_like(weights[index]) for index in trained})
        # Cut along the vocabulary, each piece of a weight's gradient is one product, and nothing is summed in 16 bits.
        for words in _pieces(len(weights[0]) if trained else 0, ctx.chunk // 4 // max(len(targets), 1)):
            logits, slope = ctx.rule.logits(_product(inputs, [weight[words] for weight in weights]))
            grad_product = grad_of_log_probs(logits.sub_(peaks).exp_().div_(totals), targets - words.start, slope)
            grad_product = grad_product.mul_(grad_output).to(weights[0].dtype)
            for index in trained:
                grads[count + index][words] = grad_product.T @ inputs[index]
        return None, None, None, None, *(grads.get(index) for index in range(len(terms)))


def _product(inputs: Sequence[torch.Tensor], weights: Sequence[torch.Tensor]) -> torch.Tensor:
    product = inputs[0] @ weights[0].T
    for values, weight in zip(inputs[1:], weights[1:], strict=True):
        product.addmm_(values, weight.T)
    return product


def _pieces(total: int, size: int) -> list[slice]:
    size = max(size, 1)
    return [slice(start, start + size) for start in range(0, total, size)]


class ChunkedHead(nn.Module):
    """Shares the head's parameters as its own, so that ZeRO-3 gathers them once, however many chunks a rank has."""

    def __init__(self, head: Any, rule: LogitRule, chunk: int | None = None, *, fast: bool = False) -> None:
        super().__init__()
        self.adapted, self.fast = isinstance(head, LoraLayer), fast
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
        log_probs, hits = _TargetLogProbs.apply(targets, self.rule, self.chunk, self.fast, *inputs, *weights)
        return torch.stack((log_probs, hits[:, 0].float())) if with_hits else log_probs
