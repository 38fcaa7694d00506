"""The chunked head against plain logits and autograd."""

import pytest
import torch
from peft import LoraConfig, inject_adapter_in_model
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from finetune.kernels.cross_entropy import LogitRule
from finetune.models.lm_head import ChunkedHead


@pytest.mark.parametrize("tokens", [0, 1, 11])
@pytest.mark.parametrize("chunk", [1, 100, 10**6])
@pytest.mark.parametrize(
    ("bias", "lora", "rule"),
    [(False, False, LogitRule()), (True, False, LogitRule(0.5, 2.0)), (True, True, LogitRule(3.0))],
)
def test_values_and_gradients(tokens, chunk, bias, lora, rule):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(8, 37, bias=bias))
    if lora:
        inject_adapter_in_model(LoraConfig(r=2, target_modules=["0"], init_lora_weights=False), model)
    hidden, targets = torch.randn(tokens, 8, requires_grad=True), torch.randint(37, (tokens,))
    # In sixteenths every product is exact, so the logits do not depend on the processor's kernel for a shape.
    for tensor in (hidden, *model.parameters()):
        tensor.data.mul_(16).round_().div_(16)
    logits = model(hidden) * rule.scale
    logits = rule.cap * torch.tanh(logits / rule.cap) if rule.cap else logits
    plain = -nn.functional.cross_entropy(logits, targets, reduction="none")
    chunked = ChunkedHead(model[0], rule, chunk)(hidden, targets).log_probs
    inputs, grad_output = [hidden, *(p for p in model.parameters() if p.requires_grad)], torch.randn(tokens)
    torch.testing.assert_close(chunked, plain)
    torch.testing.assert_close(
        torch.autograd.grad(chunked, inputs, grad_output), torch.autograd.grad(plain, inputs, grad_output)
    )


@pytest.mark.parametrize("has_teacher", [False, True])
def test_the_full_logits_never_exist(has_teacher):
    sizes = []

    class Record(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            result = function(*args, **(kwargs or {}))
            sizes.append(result.numel() if isinstance(result, torch.Tensor) else 0)
            return result

    head = ChunkedHead(nn.Linear(4, 500, bias=False), LogitRule(), chunk=5000)
    with Record():
        taught = ChunkedHead(nn.Linear(6, 500), LogitRule())(torch.randn(200, 6), None, as_teacher=True)
        inputs = torch.randn(200, 4, requires_grad=True), torch.randint(500, (200,))
        (
            head(*inputs, 1.0, (taught[0].detach(), taught[1])).teacher_kl if has_teacher else head(*inputs).log_probs
        ).sum().backward()
    assert max(sizes) == 5000


def _head(width, bias, lora):
    model = nn.Sequential(nn.Linear(width, 37, bias=bias))
    if lora:
        inject_adapter_in_model(LoraConfig(r=2, target_modules=["0"], init_lora_weights=False), model)
    return model


def _distribution(model, hidden, rule, temperature):
    logits = model(hidden) * rule.scale
    return (rule.cap * torch.tanh(logits / rule.cap) if rule.cap else logits).div(temperature).log_softmax(1)


@pytest.mark.parametrize("tokens", [0, 11])
@pytest.mark.parametrize("chunk", [1, 10**6])
@pytest.mark.parametrize(("bias", "lora", "rule"), [(False, True, LogitRule()), (True, False, LogitRule(0.5, 2.0))])
def test_the_divergence_from_a_wider_teacher(tokens, chunk, bias, lora, rule):
    torch.manual_seed(0)
    student, teacher, their_rule = _head(8, bias, lora), _head(12, not bias, not lora), LogitRule(2.0, 3.0)
    hidden, theirs = torch.randn(tokens, 8, requires_grad=True), torch.randn(tokens, 12)
    targets, grad_output = torch.randint(37, (tokens,)), torch.randn(tokens)
    log_probs = _distribution(student, hidden, rule, 0.7)
    with torch.no_grad():
        their_log_probs = _distribution(teacher, theirs, their_rule, 0.7)
        taught = ChunkedHead(teacher[0], their_rule)(theirs, None, 0.7, as_teacher=True)
    kl = nn.functional.kl_div(their_log_probs, log_probs, reduction="none", log_target=True).sum(1)
    found = ChunkedHead(student[0], rule, chunk)(hidden, targets, 0.7, taught)
    torch.testing.assert_close(found.teacher_kl, kl)
    torch.testing.assert_close(found.log_probs, log_probs.gather(1, targets[:, None])[:, 0])
    inputs = [hidden, *(p for p in student.parameters() if p.requires_grad)]
    torch.testing.assert_close(
        torch.autograd.grad(found.teacher_kl, inputs, grad_output), torch.autograd.grad(kl, inputs, grad_output)
    )
