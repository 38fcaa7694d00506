"""The chunked output head, which computes the log-probabilities of the targets without holding all the logits."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from peft.tuners.lora import LoraLayer
from torch import nn

from finetune.distributed.zero.slices import full_shape
from finetune.kernels.cross_entropy import LogitRule, cross_entropy, grad_of_log_probs


class TokenOutputs(NamedTuple):
    """What the model computes for each supervised token of a micro-batch. Both tensors are [targets]."""

    log_probs: torch.Tensor
    """The log-probability of the target, in fp32. Gradients flow through it."""
    is_top1: torch.Tensor
    """Whether the target is the likeliest token."""

    def cpu(self) -> "TokenOutputs":
        """Return a copy on the host."""
        return TokenOutputs(*(values.cpu() for values in self))


def chunk_elements(vocab_size: int, hidden_size: int) -> int:
    """Return the number of logits in a chunk.

    Each chunk reads the whole weight, which takes a few hundred tokens to pay for. It is no larger than that weight.
    """
    return max(min(vocab_size * hidden_size, max(vocab_size * max(256, hidden_size // 8), 1 << 24)), 1 << 20)


class _TargetLogProbs(torch.autograd.Function):
    """A fused linear layer and cross-entropy. The logits are the sum of `input @ weight.T` over several terms.

    `terms` are the inputs, [tokens, width], and then as many weights, [vocab_size, width]: the head's own, and
    perhaps its bias and its LoRA matrix B.

    A token's log-probability depends on that token's inputs alone. So the forward pass finds their gradient while
    it has the logits, and the backward pass only scales it. Logits are computed again only for a trained weight.
    """

    @staticmethod
    def forward(ctx: Any, targets: torch.Tensor, rule: LogitRule, chunk: int, fast: bool, *terms: torch.Tensor) -> Any:
        inputs, weights, targets = terms[: len(terms) // 2], terms[len(terms) // 2 :], targets[:, None]
        input_grads = {index: torch.empty_like(each) for index, each in enumerate(inputs) if each.requires_grad}
        chunks, needs_grad = [], bool(input_grads)
        # Without tokens there is one empty chunk.
        for rows in _slices(max(len(targets), 1), chunk // len(weights[0])):
            product = _product([values[rows] for values in inputs], weights)
            scores, grad_product = cross_entropy(product, targets[rows], rule, with_grad=needs_grad, fast=fast)
            chunks.append(scores)
            for index, grad in input_grads.items():
                torch.mm(grad_product, weights[index], out=grad[rows])  # type: ignore[arg-type]
            del product, grad_product
        log_probs, max_logits, sum_exp, is_top1 = map(torch.cat, zip(*chunks, strict=True))
        ctx.rule, ctx.chunk, ctx.input_grads = rule, chunk, input_grads
        ctx.save_for_backward(targets, max_logits, sum_exp, *terms)
        ctx.mark_non_differentiable(is_top1 := is_top1[:, 0])
        return log_probs[:, 0], is_top1

    @staticmethod
    def backward(ctx: Any, grad_output: torch.Tensor, _grad_is_top1: None) -> tuple[torch.Tensor | None, ...]:
        targets, max_logits, sum_exp, *terms = ctx.saved_tensors
        count, grad_output = len(terms) // 2, grad_output[:, None]
        inputs, weights = terms[:count], terms[count:]
        # The node lives until the whole backward pass is over, and must not keep these that long.
        grads = {index: grad.mul_(grad_output) for index, grad in vars(ctx).pop("input_grads").items()}
        trained = [index for index in range(count) if weights[index].requires_grad]
        grads.update({count + index: torch.empty_like(weights[index]) for index in trained})
        # Cut along the vocabulary, each piece of a weight's gradient is one product, and nothing is summed in 16 bits.
        for vocab in _slices(len(weights[0]) if trained else 0, ctx.chunk // 4 // max(len(targets), 1)):
            logits, slope = ctx.rule.logits(_product(inputs, [weight[vocab] for weight in weights]))
            grad_product = grad_of_log_probs(logits.sub_(max_logits).exp_().div_(sum_exp), targets - vocab.start, slope)
            grad_product = grad_product.mul_(grad_output).to(weights[0].dtype)
            for index in trained:
                grads[count + index][vocab] = grad_product.T @ inputs[index]
        return None, None, None, None, *(grads.get(index) for index in range(len(terms)))


def _product(inputs: Sequence[torch.Tensor], weights: Sequence[torch.Tensor]) -> torch.Tensor:
    product = inputs[0] @ weights[0].T
    for values, weight in zip(inputs[1:], weights[1:], strict=True):
        product.addmm_(values, weight.T)
    return product


def _slices(total: int, size: int) -> list[slice]:
    size = max(size, 1)
    return [slice(start, start + size) for start in range(0, total, size)]


class ChunkedHead(nn.Module):
    """The model's output head, computed a chunk of tokens at a time.

    It registers the head's parameters as its own, so that ZeRO-3 gathers them once, however many chunks a rank has.
    """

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

    def forward(self, hidden: torch.Tensor, targets: torch.Tensor | None) -> TokenOutputs | torch.Tensor:
        """Score `targets`, [tokens], after `hidden`, [tokens, hidden_size]. Without targets, return all the logits."""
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
        return TokenOutputs(*_TargetLogProbs.apply(targets, self.rule, self.chunk, self.fast, *inputs, *weights))
