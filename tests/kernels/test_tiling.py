"""Running a function in tiles, and the sparse attention that is built on that."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.checkpoint import checkpoint

from finetune.chat.messages import Tokens
from finetune.data.batch import collate
from finetune.kernels.tiling import in_tiles
from finetune.models.hf import sparse_attention
from tests.support.families import model_class, write_family
from tests.support.oracle import open_model


@settings(max_examples=40)
@given(st.integers(1, 9), st.integers(1, 10), st.booleans(), st.booleans())
def test_results_and_gradients(tokens, size, needs_grad, is_checkpointed):
    torch.manual_seed(0)
    inputs, table = torch.randn(1, tokens, 3, requires_grad=needs_grad), torch.randn(1, tokens, 1)
    shared, weight, unused = (torch.randn(3, 3, requires_grad=True) for _ in range(3))

    def function(_place, inputs, table, shared):
        return [(inputs @ weight).tanh() * table, inputs @ shared, (inputs @ weight).detach()]

    def tiled(inputs):
        return in_tiles(function, [inputs, table], size, shared=[shared * 2], weights=[weight, unused])

    def with_gradients(results):
        leaves = [shared, weight, *[inputs] * needs_grad]
        return [*results, *torch.autograd.grad(results[0].square().sum() + results[1].sin().sum(), leaves)]

    ours = checkpoint(tiled, inputs, use_reentrant=False) if is_checkpointed else tiled(inputs)
    torch.testing.assert_close(with_gradients(ours), with_gradients(function(None, inputs, table, shared * 2)))


def test_dropout_is_the_same_in_both_passes_and_checkpointing_adds_no_third():
    inputs, calls = torch.ones(1, 12, 4, requires_grad=True), []

    def function(place, tile):
        calls.append(place.start)
        return [torch.nn.functional.dropout(tile, 0.5)]

    (result,) = checkpoint(lambda x: in_tiles(function, [x * 1], 5), inputs, use_reentrant=False)
    state = torch.get_rng_state()
    result.sum().backward()
    assert torch.equal(inputs.grad, result) and 0 < result.count_nonzero() < result.numel()
    assert calls == [0, 5, 10] * 2 and torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize(("heads", "top_k"), [(2, 6), (8, 40)])
def test_the_blocked_indexer_selects_what_transformers_own_does(tmp_path, monkeypatch, heads, top_k):
    """With 2 heads, a quarter of the scores are equal, because they are zero."""
    write_family(tmp_path, "glm_moe_dsa", {"index_n_heads": heads, "index_topk": top_k})
    plain, spec = model_class("glm_moe_dsa").from_pretrained(tmp_path), open_model(tmp_path)
    (ours := spec.construct(torch.float32)).load_state_dict(plain.state_dict())
    theirs, found, select = [], [], sparse_attention.select_tokens
    plain.model.layers[0].self_attn.indexer.register_forward_hook(lambda *call: theirs.extend(call[2][0].tolist()))
    monkeypatch.setattr(sparse_attention, "select_tokens", lambda *given: found.append(select(*given)) or found[0])
    rows = [torch.randint(250, [length], generator=torch.manual_seed(length)) for length in (150, 41, 333)]
    wanted = torch.cat([plain.model(ids[None], use_cache=False)[0][0] for ids in rows])
    hidden = spec.family.hidden_states(ours, collate([Tokens(ids.tolist(), ids.tolist()) for ids in rows], None))
    positions = [position for ids in rows for position in range(len(ids))]
    for position, one, other in zip(positions, found[0][0].tolist(), theirs, strict=True):
        assert set(one) - {-1} == {index for index in other if 0 <= index <= position}
    torch.testing.assert_close(hidden, wanted, rtol=1e-4, atol=1e-4)
