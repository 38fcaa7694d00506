"""int8 and nf4, and devices that have no bf16."""

from types import SimpleNamespace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from transformers import AutoModelForCausalLM

from finetune.api import Sampling, UserError, load
from finetune.data.batch import collate
from finetune.inference import placement
from finetune.models.quantization import QuantizedWeights, QuantLayout, bitsandbytes
from tests.support.families import write_data, write_family
from tests.support.inference import generate, ids_of, plain_greedy, reference_rows
from tests.support.native import write_native
from tests.support.oracle import load_legacy, rounded_to
from tests.support.runs import REFERENCE


@given(st.sampled_from(["int8", "nf4"]), st.integers(1, 5), st.integers(1, 3), st.data())
def test_any_range_of_the_bytes_is_what_bitsandbytes_makes_of_the_whole(kind, rows, blocks, data):
    weight, functional = torch.randn(rows, 64 * blocks, generator=torch.manual_seed(0)), bitsandbytes().functional
    if kind == "nf4":
        codes, state = functional.quantize_4bit(weight, quant_type="nf4")
        scales = state.absmax
    else:
        codes, scales, _ = functional.int8_vectorwise_quant(weight)
    whole, packing = (
        torch.cat([each.view(-1).view(torch.uint8) for each in (codes, scales)]),
        QuantLayout(kind, *weight.shape),
    )
    reads = torch.zeros(weight.numel())

    def read(_name, first, last):
        reads[first:last] += 1
        return weight.view(-1)[first:last]

    source = SimpleNamespace(specs={"layer.weight": weight}, read=read)
    quantized = QuantizedWeights([source], {"layer.weight": packing}, torch.uint8, torch.device("cpu"))
    start, stop = sorted(data.draw(st.integers(0, packing.nbytes)) for _ in range(2))
    # A load cuts its range into pieces, here at the end of the codes.
    middle = min(max(packing.code_bytes, start), stop)
    ranges = [(start, middle), (middle, stop)] if start < middle < stop else [(start, stop)]
    pieces = [quantized.read("layer.weight", *ends) for ends in ranges]
    assert torch.equal(torch.cat(pieces), whole[start:stop])
    assert reads.max() <= 1


def test_int8_keeps_a_row_of_zeros_and_weights_beyond_fp16():
    packing, weight = QuantLayout("int8", 2, 4), torch.tensor([[0.0, 0, 0, 0], [1e6, -1e6, 0, 0]])
    assert packing.quantize(weight).view(torch.int8).tolist() == [0, 0, 0, 0, 127, -127, 0, 0]


@pytest.mark.parametrize(("case", "kind"), [("chatglm2", "int8"), ("glm-4", "nf4")])
def test_a_quantized_model_replies_as_a_plain_one_with_the_rounded_weights(tmp_path, capsys, case, kind):
    folder = REFERENCE / case
    lines = generate(tmp_path / "out.jsonl", folder / "model", folder / "data.jsonl", "--quantize", kind)
    assert ("divide by 64: 2 linear layers" in capsys.readouterr().err) == (kind == "nf4")
    plain = rounded_to(kind, load_legacy(folder / "model"))
    with load(folder / "model") as model:
        plain.generation_config.eos_token_id = list(model.processor.stop_ids)
        prompts = [model._request(0, row).prompt.input_ids for row in reference_rows(case)]
    assert ids_of(lines) == [plain_greedy(plain, {"input_ids": torch.tensor([ids])}) for ids in prompts]


def test_the_weights_take_their_bits_and_nf4_is_the_same_on_two_ranks(tmp_path):
    sizes = {"hidden_size": 128, "intermediate_size": 64 * 17, "num_attention_heads": 4, "num_key_value_heads": 2}
    tokenizer = write_native(tmp_path, "glm", head_dim=32, **sizes)
    plain = rounded_to("nf4", AutoModelForCausalLM.from_pretrained(tmp_path))
    prompt = tokenizer.apply_chat_template([{"role": "user", "content": "Hi"}], add_generation_prompt=True)["input_ids"]
    with load(tmp_path, quantize="nf4", tensor_parallel=2) as model:
        assert model.notes == []
        assert model.generate(["Hi"], Sampling(8))[0].token_ids == plain_greedy(
            plain, {"input_ids": torch.tensor([prompt])}
        )
    elements = sum(parameter.numel() for parameter in plain.model.layers.parameters())
    for kind, bits in (("int8", 8.2), ("nf4", 4.5)):
        with load(tmp_path, quantize=kind, dtype="bf16") as model:
            assert 8 * model.decoder_bytes[0] / elements == pytest.approx(bits, rel=0.01)


class RejectingBf16(TorchDispatchMode):
    """Makes the meta device one on which no operation takes or gives bf16, as on an older Mac."""

    operations = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        tensors = [each for each in tree_leaves((args, kwargs, result)) if isinstance(each, torch.Tensor)]
        if any(tensor.is_meta for tensor in tensors):
            self.operations += 1
            if any(tensor.dtype == torch.bfloat16 for tensor in tensors):
                raise TypeError(f"BFloat16 is not supported on this device ({func})")
        return result


@pytest.mark.parametrize("kind", [None, "int8", "nf4"])
@pytest.mark.parametrize("case", ["glm-4v", "chatglm2", "glm4"])
def test_no_bf16_reaches_a_device_that_has_none(tmp_path, monkeypatch, case, kind):
    if case == "glm4":
        write_family(folder := tmp_path / "model", case)
        AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16).save_pretrained(folder)
        adapter, row = None, write_data(tmp_path, False)[1][0]
    else:
        folder, adapter, rows = REFERENCE / case / "model", REFERENCE / case / "adapter", reference_rows(case)
        row = next((row for row in rows if "image" in str(row)), rows[0])
    monkeypatch.setattr(placement, "_device", lambda *_: torch.device("meta"))
    with RejectingBf16() as device:
        with pytest.raises(TypeError, match="not supported"):
            torch.zeros(1, dtype=torch.bfloat16).to("meta", torch.float16)
        with pytest.raises(UserError, match="this device has none"):
            load(folder, dtype="bf16")
        with load(folder, adapter, quantize=kind, overrides=["data.feature_cache_gib=0"]) as model:
            tensors = [*model._shard.causal_lm.model.parameters(), *model._shard.causal_lm.model.buffers()]
            assert all(tensor.is_meta for tensor in tensors)
            # The meta device has no values to bring back.
            monkeypatch.setattr(torch.Tensor, "cpu", lambda tensor: tensor)
            batch = collate([model._request(0, row).prompt], model.processor.images)
            assert (batch.pixel_values is not None) == (case == "glm-4v")
            assert model.forward(batch).log_probs.is_meta
    assert device.operations > 100
