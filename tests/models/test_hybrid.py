"""What only GLM-5.3-Flash has. The tests that every family shares compare its curves and replies with transformers."""

import json
import re
import shutil
from functools import partial

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from safetensors.torch import save_file
from torch.nn.functional import normalize
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import AutoConfig
from transformers.models.glm5_next import modeling_glm5_next as stock

from benchmarks.watch import our_arguments, our_plan
from finetune import api
from finetune.chat.messages import Tokens
from finetune.config.sampling import Sampling
from finetune.data.batch import PackedSequences, collate
from finetune.errors import UserError
from finetune.kernels.delta_rule import CHUNK, chunked_delta_rule
from finetune.models.hf import linear_attention, sparse_attention
from finetune.models.hf.linear_attention import SEGMENT, attend_linearly
from tests.chat.test_published_templates import TAGS
from tests.support.data import prepared, write
from tests.support.families import IMAGE_TAGS, VISION_TYPES, model_class, plain_loss, write_family
from tests.support.family_case import RATE, Case
from tests.support.fp8 import fp8_config
from tests.support.inference import evaluate, finetune, plain_greedy
from tests.support.native import write_tokenizer
from tests.support.oracle import experts_rounded, open_model, plain_curve, rounded_to
from tests.support.results import assert_curve, tensors_in
from tests.support.runs import train

LINEAR = "model.language_model.layers.0."


@pytest.fixture(scope="module")
def case(tmp_path_factory):
    return Case(tmp_path_factory.mktemp("flash"), "glm5_next")


def attention_module():
    torch.manual_seed(0)
    config = AutoConfig.for_model(
        "glm5_next",
        text_config=VISION_TYPES["glm5_next"] | {"num_hidden_layers": 2, "hidden_size": 16, "num_attention_heads": 2},
    )
    module = stock.Glm5NextTextLinearAttention(config.text_config, 0)
    for parameter in module.parameters():
        torch.nn.init.normal_(parameter, std=0.4)
    # Most channels forget slowly, so that a state which is lost or leaks shows many chunks later.
    module.forget_gate.dt_bias.data -= 6
    return module


def with_gradients(output, inputs):
    weights = torch.randn(output.shape, generator=torch.Generator().manual_seed(1))
    return [output, *torch.autograd.grad((output * weights).sum(), inputs)]


def assert_same(found, wanted):
    for ours, theirs in zip(found, wanted, strict=True):
        assert (ours - theirs).norm() <= 1e-4 * theirs.norm()


@pytest.mark.parametrize("strongest", [0.0, 0.05, 5.0, 30.0])
def test_the_chunked_delta_rule_equals_the_recurrence(strongest):
    """The stronger decays would overflow fp32 if a chunk were taken as one product of exponentials."""
    torch.manual_seed(0)
    shape = (1, 3 * CHUNK, 2, 4)
    query, key, value = normalize(torch.randn(3, *shape), dim=-1)
    decay, beta, state = -strongest * torch.rand(shape) ** 4, torch.rand(shape[:3]), torch.randn(1, 2, 4, 4)
    inputs = [each.clone().requires_grad_() for each in (query, key, value, decay, beta, state)]
    wanted, last = stock.recurrent_kimi_delta_attention(*inputs, output_final_state=True)
    scaled = inputs[0] / 2, *inputs[1:4], inputs[4][..., None]
    found, final = chunked_delta_rule(
        *(each[0].unflatten(0, (3, CHUNK)).transpose(1, 2) for each in scaled), inputs[5][0]
    )
    found = found.transpose(1, 2).flatten(0, 1)[None]
    assert_same([final, *with_gradients(found, inputs)], [last[0], *with_gradients(wanted, inputs)])


@pytest.mark.parametrize("fast", [False, True], ids=["ours", "through-transformers"])
@pytest.mark.parametrize("lengths", [[1], [61, 62, 1, 64, 65], [5, 2 * 256 + 2, 3, 254, 256, 7]], ids=str)
def test_packed_linear_attention_equals_transformers_on_each_sequence(monkeypatch, lengths, fast):
    monkeypatch.setattr(linear_attention, "SEGMENT", 256)
    monkeypatch.setattr(linear_attention, "has_fast_delta_rule", lambda _device: fast)
    module, hidden = attention_module(), torch.randn(1, sum(lengths), 16, requires_grad=True)
    inputs = [hidden, *module.parameters()]
    wanted = torch.cat([module(each) for each in hidden.split(lengths, dim=1)], dim=1)
    found = attend_linearly(module, module.forward, hidden, PackedSequences(lengths))
    assert_same(with_gradients(found, inputs), with_gradients(wanted, inputs))


@given(st.lists(st.integers(1, 70) | st.integers(SEGMENT - 5, SEGMENT + 5) | st.integers(1, 4 * SEGMENT), min_size=1))
def test_segments_are_bounded_and_keep_sequences_apart(lengths):
    joined, before = [], None
    for segment in linear_attention._segments(lengths, 3):
        assert sum(segment.padded) <= SEGMENT and not any(room % CHUNK for room in segment.padded)
        assert all(room >= length + 3 for length, room in zip(segment.lengths[:-1], segment.padded, strict=False))
        assert not segment.continues or before.lengths == [SEGMENT]
        joined += [segment.lengths[0] + (joined.pop() if segment.continues else 0), *segment.lengths[1:]]
        before = segment
    assert joined == lengths


class Largest(TorchDispatchMode):
    elements = 0

    def __torch_dispatch__(self, function, _types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        self.elements = max(self.elements, result.numel() if isinstance(result, torch.Tensor) else 0)
        return result


def test_no_tensor_of_linear_attention_outgrows_its_queries_keys_and_values():
    module, hidden = attention_module(), torch.randn(1, 6 * SEGMENT, 16, requires_grad=True)
    with Largest() as largest:
        attend_linearly(module, module.forward, hidden).sum().backward()
    assert largest.elements == 6 * SEGMENT * 3 * module.qkv_dim


def theirs_and_ours(folder, sizes):
    """Return transformers' decoder, ours, and a function that runs ours on packed rows."""
    write_family(folder, "glm5_next", sizes)
    plain, spec = model_class("glm5_next").from_pretrained(folder), open_model(folder)
    (ours := spec.construct(torch.float32)).load_state_dict(plain.state_dict())

    def run(rows):
        batch = collate([Tokens(ids.tolist(), ids.tolist()) for ids in rows], None)
        return spec.family.hidden_states(ours, batch)

    return plain.model.language_model, ours.model.language_model, run


def rows_of(*lengths):
    return [torch.randint(250, [length], generator=torch.manual_seed(length)) for length in lengths]


@pytest.mark.parametrize("tail", [True, False], ids=["tail", "no-tail"])
@pytest.mark.parametrize(("pool", "top_k"), [(1, 6), (3, 6), (4, 24)])
def test_the_blocked_indexer_selects_what_transformers_own_does(tmp_path, monkeypatch, pool, top_k, tail):
    """The second layer shares the first one's selection. Without the tail, even the shortest rows need one."""
    sizes = {"index_kpool": pool, "index_topk": top_k, "index_kpool_always_select_tail": tail, "index_n_heads": 32}
    sizes |= {"layer_types": ["full_attention"] * 2, "indexer_types": ["full", "shared"]}
    plain, ours, run = theirs_and_ours(tmp_path, sizes)
    theirs, found, select = [], [], sparse_attention.select_tokens
    plain.layers[0].self_attn.indexer.register_forward_hook(lambda *call: theirs.extend(call[2][0].tolist()))
    monkeypatch.setattr(sparse_attention, "select_tokens", lambda *given: found.append(select(*given)) or found[0])
    rows = rows_of(97, 2, 48, top_k, top_k + 1, 5, 71)
    wanted, hidden = torch.cat([plain(ids[None], use_cache=False)[0][0] for ids in rows]), run(rows)
    places = [(position, len(ids)) for ids in rows for position in range(len(ids))]
    for (position, length), one, other in zip(places, found[0][0].tolist(), theirs, strict=True):
        is_dense = length <= top_k and (tail or pool == 1)
        assert set(range(position + 1) if is_dense else one) - {-1} == set(other) - {-1}
    names = [name for name, _ in plain.named_parameters() if "indexer" not in name]
    assert_same(
        with_gradients(hidden, [ours.get_parameter(name) for name in names]),
        with_gradients(wanted, [plain.get_parameter(name) for name in names]),
    )


def test_no_tensor_of_the_decoder_grows_faster_than_the_length(tmp_path):
    (*_, run), elements = theirs_and_ours(tmp_path, {}), []
    for length in (256, 1024):
        with Largest() as largest:
            run(rows_of(length)).sum().backward()
        elements.append(largest.elements)
    assert elements[1] <= 4 * elements[0]


def test_a_long_prompt_goes_into_the_cache_in_parts(case, monkeypatch):
    monkeypatch.setattr(linear_attention, "_PROMPT_TOKENS_AT_ONCE", 10)
    with api.load(case.base) as model:
        for text in ("A question of 31 tokens in", "A question of thirty-seven tokens"):
            ids = torch.tensor([model._request(0, text).prompt.input_ids])
            assert model.generate([text], Sampling(8))[0].token_ids == plain_greedy(case.load(), {"input_ids": ids})


@pytest.mark.parametrize("flags", [(), ("data.packing=false",)])
def test_the_evaluators_loss_is_transformers(case, capsys, flags):
    found = evaluate(capsys, case.base, case.settings["data.train"], *flags)
    assert found["loss"] == pytest.approx(plain_loss(case.load(), case.rows).item(), rel=2e-5)


def test_the_files_have_the_published_names_and_a_missing_convolution_is_named(case, tmp_path):
    tensors = tensors_in(shutil.copytree(case.base, tmp_path / "base"))
    names = ["hc_attn_fn", "hc_ffn_scale", "self_attn.A_log", "self_attn.f_a_proj.weight", "self_attn.k_conv1d.weight"]
    assert {LINEAR + name for name in names} <= tensors.keys()
    short = {LINEAR + names[-1]: tensors.pop(LINEAR + names[-1])[1:].clone()}
    for change, fault in (({}, "is missing"), (short, "has another shape")):
        save_file(tensors | change, tmp_path / "base/model.safetensors")
        with pytest.raises(UserError, match=rf"k_conv1d\.weight {fault}"):
            _ = open_model(tmp_path / "base").weights


@pytest.mark.slow
def test_qlora_follows_a_plain_loop_on_the_rounded_weights(tmp_path):
    case = Case(tmp_path, "glm5_next", sizes={"hidden_size": 64, "moe_intermediate_size": 64})
    model = case.with_adapter(experts_rounded(rounded_to("nf4", case.load())), lambda name: "visual" not in name)
    said = train(case.run, case.settings | {"model.quantize": "nf4", "parallel.experts": 2}, by_block=True)
    assert "and the routed experts in nf4" in said
    assert_curve(case.run, plain_curve(model, lambda each: plain_loss(each, case.rows), 4, RATE))


def _watch_the_buffers(wanted):
    from finetune.training.trainer import Trainer

    train_on = Trainer.train

    def check_and_train(self, *arguments):
        found = self.engine.model.model.get_buffer
        assert all(torch.equal(found(name), torch.tensor(values)) for name, values in wanted.items())
        train_on(self, *arguments)

    Trainer.train = check_and_train


@pytest.mark.slow
def test_what_transformers_keeps_in_fp32_is_not_rounded_in_bf16(case, tmp_path):
    pattern = r"conv1d|dt_bias|A_log|_hc\.(base|scale)|mlp\.gate\."
    wanted = {name: each.tolist() for name, each in case.load().state_dict().items() if re.search(pattern, name)}
    assert len(wanted) == 3 + 2 * 4 + 2
    settings = case.settings | {"model.dtype": "bf16", "train.steps": 1}
    train(tmp_path / "run", settings, by_block=True, prepare=partial(_watch_the_buffers, wanted))
    assert all(tensor.isfinite().all() and tensor.any() for tensor in tensors_in(tmp_path / "run/adapter").values())


@pytest.mark.parametrize(("max_pixels", "most"), [(1, 1), (16, 1), (170, 10), (10**6, 37)])
def test_max_pixels_bounds_an_image_whose_processor_counts_tokens(case, tmp_path, max_pixels, most):
    images, counts = open_model(case.base, max_pixels=max_pixels).processor.images, []
    for size in ((80, 20), (3, 3), (900, 4), (200, 200)):
        Image.new("RGB", size).save(path := tmp_path / "a.png")
        counts.append(images.num_tokens(path))
        assert len(images.pixels(path).values) == 4 * counts[-1]
    assert 0.8 * most <= max(counts) <= most


# Each has the config that stands for the model's own, the family, and the GPUs that it fits in 16 bits.
PUBLISHED = {
    "GLM-5.3": ("GLM-5.2-FP8/config.json", "glm_moe_dsa", 32),
    "GLM-5.3-Flash": ("GLM-5.3-Flash/config.transcribed.json", "glm5_next", 16),
}
# Each is the `quantization_config` to give the model, or None for its 16-bit copy.
QUANTIZATIONS = {"bf16": None, "fp8": fp8_config((128, 128))}


@pytest.mark.parametrize("stored", QUANTIZATIONS)
@pytest.mark.parametrize("name", PUBLISHED)
def test_data_and_plan_take_the_published_config_and_template(published, tmp_path, capsys, name, stored):
    (file, family, ranks), folder = PUBLISHED[name], tmp_path / name
    tokenizer = write_tokenizer(
        folder, (published / "added" / name / "chat_template.jinja").read_text(), TAGS + IMAGE_TAGS
    )
    config = json.loads((published / "added" / file).read_text())
    own = config.pop("quantization_config", None)
    if QUANTIZATIONS[stored]:
        config["quantization_config"] = own or QUANTIZATIONS[stored]
    row, has_images = {"prompt": "a" * 2300, "reasoning": "R", "response": "b"}, "vision_config" in config
    if has_images:
        config["image_token_id"] = tokenizer.convert_tokens_to_ids("<|image|>")
        Image.new("RGB", (2000, 2000)).save(tmp_path / "a.png")
        row["image"] = "a.png"
    write(folder / "config.json", [config])
    stops = tokenizer.convert_tokens_to_ids(["<|endoftext|>", "<|user|>", "<|observation|>"])
    write(folder / "generation_config.json", [{"eos_token_id": stops}])
    settings = {"model.path": folder, "data.train": write(tmp_path / "a.jsonl", [row]), "model.reasoning_effort": "low"}
    assert open_model(folder).family.name == family

    finetune("data", "--show", 1, *our_arguments(settings, "glm5_lora.yaml"))
    assert "Reasoning Effort: Low" in capsys.readouterr().out
    tokens = prepared(settings["data.train"], folder, "data.max_length=4096").train.tokens(0)
    assert [image.num_tokens for image in tokens.images] == [1600] * has_images
    assert tokenizer.decode([label for label in tokens.labels if label != -100]) == "R</think>b<|user|>"
    in_fp8 = stored == "fp8"
    plan = our_plan(settings, "--ranks", ranks // 2 if in_fp8 else ranks, "--gpu-memory", 80, recipe="glm5_lora.yaml")
    assert plan["fits"] and plan["quantized_experts"] == in_fp8
