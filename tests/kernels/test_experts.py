"""The routed experts' kernel, against autograd on a plain loop."""

from itertools import pairwise
from unittest.mock import patch

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn.functional import silu
from torch.utils.checkpoint import checkpoint

from finetune.distributed.expert_parallel import Counts, count_choices
from finetune.distributed.subgroups import Subgroup
from finetune.kernels import experts as kernel
from finetune.kernels import grouped
from finetune.kernels.experts import ExpertLayer, routed_experts
from finetune.kernels.grouped import StackedLora, cut_into_pieces
from finetune.models.owned_experts import on_device

HIDDEN, WIDTH, RANK, SCALE = 16, 8, 3, 0.7


class Layer:
    def __init__(self, experts=6, tokens=9, top_k=2, adapted=(True, True), seed=0, bias=0.0):
        torch.manual_seed(seed)
        self.count = experts
        self.weights = [torch.randn(experts, 2 * WIDTH, HIDDEN) / 3, torch.randn(experts, HIDDEN, WIDTH) / 3]
        self.lora = [
            StackedLora(*((torch.randn(s) / 3).requires_grad_() for s in self.shapes(w)), RANK, SCALE) if on else None
            for w, on in zip(self.weights, adapted, strict=True)
        ]
        self.hidden = torch.randn(tokens, HIDDEN, requires_grad=True)
        self.choices = (torch.rand(tokens, experts) + bias * torch.rand(experts)).topk(top_k)[1]
        self.routing = torch.rand(tokens, top_k, requires_grad=True)
        self.leaves = [self.hidden, self.routing, *(m for each in self.lora if each for m in (each.a, each.b))]

    def shapes(self, weight):
        return (self.count * RANK, weight.shape[2]), (weight.shape[1], RANK * self.count)

    def ours(self, at_once=2, copies=True, limit=None, dropout=0.0, hidden=None):
        matrices = tuple(map(on_device, self.weights))
        layer = ExpertLayer(self.count, matrices, tuple(self.lora), at_once, copies, Subgroup(), limit)
        return routed_experts(self.hidden if hidden is None else hidden, self.choices, self.routing, layer, dropout)

    def plain(self, limit=None):
        """The adapters are merged as peft does it."""
        merged = []
        for weight, lora in zip(self.weights, self.lora, strict=True):
            if lora:
                a, b = lora.a.view(self.count, RANK, -1), lora.b.view(-1, RANK, self.count)
                weight = weight + SCALE * torch.einsum("ore,eri->eoi", b, a)
            merged.append(weight[self.choices])
        gate, up = torch.einsum("tkoi,ti->tko", merged[0], self.hidden).chunk(2, dim=2)
        if limit:
            gate, up = gate.clamp(max=limit), up.clamp(-limit, limit)
        return torch.einsum("tkoi,tki,tk->to", merged[1], silu(gate) * up, self.routing)

    def results(self, output):
        grad = torch.randn(output.shape, generator=torch.Generator().manual_seed(1))
        return [output, *torch.autograd.grad(output, self.leaves, grad)]


@settings(max_examples=60)
@given(
    st.integers(2, 9),
    st.integers(1, 12),
    st.tuples(st.booleans(), st.booleans()),
    st.sampled_from([0.0, 5.0]),
    st.integers(1, 4),
    st.integers(1, 30),
    st.booleans(),
    st.sampled_from([None, 0.8]),
)
def test_outputs_and_gradients_in_any_pieces(experts, tokens, adapted, bias, at_once, rows, copies, limit):
    layer = Layer(experts, tokens, 2, adapted, seed=tokens, bias=bias)
    with patch.object(kernel, "PIECE_ROWS", rows):
        found = layer.results(layer.ours(at_once, copies, limit))
    torch.testing.assert_close(found, layer.results(layer.plain(limit)), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("copies", [False, True])
def test_torchs_grouped_product_gives_the_same(copies):
    layer = Layer(experts=12, tokens=4)
    with patch.object(grouped, "has_grouped_kernel", return_value=True):
        found = layer.results(layer.ours(5, copies))
    torch.testing.assert_close(found, layer.results(layer.plain()), rtol=1e-4, atol=1e-4)


def test_both_passes_drop_the_same_inputs():
    """With the seed fixed, a small step along a direction must change the loss as the gradients say."""
    layer = Layer()

    def loss():
        torch.manual_seed(7)
        return layer.ours(dropout=0.4).double().square().sum()

    assert loss() != layer.ours(dropout=0.4).double().square().sum()
    for leaf, grad in zip(layer.leaves, torch.autograd.grad(loss(), layer.leaves), strict=True):
        step, ends = 1e-2 * grad / grad.norm(), []
        with torch.no_grad():
            for move in (step, -2 * step):
                leaf += move
                ends.append(loss().item())
            leaf += step
        assert (ends[0] - ends[1]) / 2e-2 == pytest.approx(grad.norm().item(), rel=2e-3)


def test_dropout_keeps_the_adapters_mean():
    layer = Layer(tokens=2, adapted=(False, True))
    with torch.no_grad():
        mean = torch.stack([layer.ours(dropout=0.3) for _ in range(400)]).mean(0)
        wanted, layer.lora = layer.plain(), [None, None]
        assert (mean - wanted).norm() < 0.1 * (layer.plain() - wanted).norm()


def test_activation_checkpointing_does_not_run_the_experts_again():
    layer = Layer()
    with patch.object(Counts, "exchange", wraps=Counts.exchange) as exchange:
        output = checkpoint(lambda x: x + layer.ours(hidden=x * 1), layer.hidden, use_reentrant=False)
        found = layer.results(output)
    assert exchange.call_count == 1
    torch.testing.assert_close(found, layer.results(layer.hidden + layer.plain()), rtol=1e-4, atol=1e-4)


@given(st.lists(st.integers(0, 20), min_size=1, max_size=12), st.integers(1, 5), st.integers(1, 25), st.booleans())
def test_pieces_cover_every_row_once_and_stay_bounded(counts, max_experts, max_rows, skips):
    pieces = cut_into_pieces(dict(enumerate(counts, 3)), max_experts, max_rows, None, skips_unused=skips)
    rows = [expert for each in pieces for expert, n in zip(each.experts, each.sizes, strict=True) for _ in range(n)]
    assert rows == [expert for expert, count in enumerate(counts, 3) for _ in range(count)]
    assert all(one.rows.stop == following.start for one, following in pairwise(pieces))
    for piece in pieces:
        assert len(piece.experts) <= max_experts and 0 < sum(piece.sizes) <= max_rows
        assert all(piece.sizes) if skips else piece.experts == list(range(piece.experts[0], piece.experts[-1] + 1))


@given(st.integers(2, 40), st.integers(2, 40))
def test_each_expert_has_one_owner_to_which_its_tokens_go(experts, ranks):
    ranks = min(ranks, experts)
    owned = [Subgroup(ranks, rank).share(experts) for rank in range(ranks)]
    assert [expert for each in owned for expert in each] == list(range(experts))
    assert len(owned[0]) == max(map(len, owned)) <= min(map(len, owned)) + 1
    counts = count_choices(torch.arange(experts)[:, None], experts, ranks).tolist()
    assert counts == [1] * experts + list(map(len, owned))
