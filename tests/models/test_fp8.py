"""FP8 checkpoints, against a plain dequantization and against transformers on the dequantized weights."""

import json
import re
import shutil
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import save_file
from transformers import AutoTokenizer

from benchmarks.watch import GIB, our_plan
from finetune import api
from finetune.config.sampling import Sampling
from finetune.errors import UserError
from finetune.models.build import Placement, build_model
from finetune.models.experts import FusedExperts
from finetune.models.fp8.files import Dequantized, Fp8Weights, dequantized_on
from finetune.models.fp8.layout import decode
from finetune.models.fp8.scheme import UnknownScheme, read_scheme
from finetune.models.quantization import QuantizedWeights
from finetune.models.tensor_parallel import SplitFp8, TensorSlice
from finetune.storage.tensors import TensorSpec
from tests.support.families import plain_loss, write_data
from tests.support.family_case import RATE
from tests.support.fp8 import BLOCK, FP8, PER_CHANNEL, Fp8Case, dequantized, fp8_config, quantized, write_fp8
from tests.support.inference import before_last_reply, evaluate, finetune, ids_of, plain_greedy
from tests.support.native import write_native, write_tokenizer
from tests.support.oracle import experts_rounded, open_model, plain_curve, rounded_to
from tests.support.results import assert_curve, metrics, tensors_in
from tests.support.runs import REFERENCE, reference_settings, train

CPU = torch.device("cpu")
DTYPES = [torch.float32, torch.bfloat16, torch.float16]
EXPERTS = ["experts.down_proj", "experts.gate_up_proj"]
FUSED = "mlp.experts.gate_up_proj"
OFFLOAD = {"deepspeed": "zero3_offload_all.json"}
slow = pytest.mark.slow


@pytest.mark.parametrize("dtype", DTYPES)
def test_every_code_has_torchs_value(dtype):
    codes = torch.arange(256, dtype=torch.uint8)
    codes = codes[codes % 128 != 127]
    assert torch.equal(decode(codes, dtype).view(torch.uint8), codes.view(FP8).to(dtype).view(torch.uint8))


@st.composite
def stored_experts(draw):
    """The gate and up matrices of a few experts, as we read them and as one plain tensor."""
    block = draw(st.none() | st.tuples(st.integers(1, 7), st.integers(1, 7)))
    count, rows, width = draw(st.integers(1, 3)), draw(st.integers(1, 11)), draw(st.integers(1, 11))
    scheme, tensors = read_scheme({"quantization_config": fp8_config(block)}), {}
    random, scale_dtype = torch.manual_seed(0), draw(st.sampled_from(DTYPES))
    for name in (f"mlp.experts.{expert}.{kind}_proj.weight" for expert in range(count) for kind in ("gate", "up")):
        weight = torch.randn(rows, width, generator=random)
        tensors[name], tensors[name + scheme.scale_suffix] = quantized(weight, block, scale_dtype)
    specs = {name: TensorSpec(tuple(tensor.shape), tensor.dtype) for name, tensor in tensors.items()}
    stored = SimpleNamespace(specs=specs, read=lambda name, start, stop: tensors[name].view(-1)[start:stop])
    files = Dequantized(stored, scheme, Path())
    fused = FusedExperts(files, ())
    fp8 = Fp8Weights(files, fused.specs, {FUSED: fused.stored_names(FUSED)}, stored.read)
    return fused, fp8, torch.cat(list(dequantized(tensors, block).values())).view(count, 2 * rows, width)


def packed_from(fp8, dtype):
    return QuantizedWeights([fp8], fp8.layouts, dtype, CPU, fp8)


@given(stored_experts(), st.sampled_from(DTYPES), st.data())
def test_any_range_is_that_of_a_plain_dequantization(experts, dtype, data):
    fused, fp8, plain = experts
    start, stop = sorted(data.draw(st.integers(0, plain.numel())) for _ in range(2))
    assert torch.equal(fused.read(FUSED, start, stop), plain.view(-1)[start:stop])
    packed = packed_from(fp8, dtype)
    size = packed.specs[FUSED].numel
    cuts = [0, *sorted(data.draw(st.integers(0, size)) for _ in range(2)), size]
    # As in an all-gather's buffer, the parameter begins at an odd element.
    pieces = [torch.zeros(1, dtype=dtype), *(packed.read(FUSED, *cuts[index : index + 2]) for index in range(3))]
    parameter, layout = torch.cat(pieces)[1:].view(len(plain), -1), fp8.layouts[FUSED]
    assert torch.equal(layout.dequantize(parameter), plain.to(dtype))
    last = len(plain) - 1
    start, stop = sorted(data.draw(st.integers(0, plain[last].numel())) for _ in range(2))
    assert torch.equal(dequantized_on(CPU, fp8, FUSED, last, start, stop), plain[last].view(-1)[start:stop])
    for row in (parameter[last], packed.matrix(FUSED, last), torch.cat(fp8.segments(FUSED, last)).view(dtype)):
        assert torch.equal(layout.dequantize(row), plain[last].to(dtype))


@given(stored_experts(), st.data())
def test_any_cut_keeps_each_weight_with_its_scale(experts, data):
    _, fp8, plain = experts
    count, rows, width = plain.shape
    own, columns = (np.array(sorted(data.draw(st.sets(st.integers(0, n - 1), min_size=1)))) for n in (rows // 2, width))
    own = np.concatenate([own, own + rows // 2])
    cut = TensorSlice(
        (count, len(own), len(columns)), np.arange(count * rows).reshape(count, -1)[:, own].ravel(), columns
    )
    split = SplitFp8(fp8, {FUSED: cut})
    packed = packed_from(split, torch.float32)
    parameter = packed.read(FUSED, 0, packed.specs[FUSED].numel).view(count, -1)
    assert torch.equal(split.layouts[FUSED].dequantize(parameter), plain[:, own][:, :, columns])


def curve_of(case, model, steps=4):
    return plain_curve(model, lambda each: plain_loss(each, case.rows), steps, RATE)


def adapted(case, model, experts):
    return case.with_adapter(model, lambda name: "visual" not in name, target_parameters=EXPERTS if experts else None)


@pytest.mark.parametrize(
    ("model_type", "block", "experts"),
    [
        ("glm_moe_dsa", BLOCK, True),
        pytest.param("glm4v_moe", PER_CHANNEL, False, marks=slow),
        pytest.param("glm4_moe", PER_CHANNEL, True, marks=slow),
        pytest.param("glm4_moe_lite", BLOCK, False, marks=slow),
        pytest.param("glm5_next", BLOCK, True, marks=slow),
    ],
)
def test_lora_follows_the_dequantized_twin_wherever_the_weights_are(tmp_path, model_type, block, experts):
    case = Fp8Case(tmp_path, model_type, block, nested=model_type == "glm4v_moe")
    model = adapted(case, case.load(), experts)
    launches = [
        (2, {"parallel.experts": 1}, "2 on cpu"),
        (2, {"parallel.experts": 2, "train.activation_checkpointing": True}, "experts spread over 2 ranks"),
        (1, OFFLOAD, "experts streamed from their files"),
    ]
    for steps, (ranks, changes, fact) in enumerate(launches, 2):
        said = train(case.run, case.settings | changes | {"train.steps": steps}, ranks, by_block=True)
        assert fact in said and "linear layers and the routed experts in FP8" in said
    assert_curve(case.run, curve_of(case, model))


@pytest.mark.parametrize("block", [PER_CHANNEL, pytest.param(BLOCK, marks=slow)])
def test_full_tuning_starts_from_the_dequantized_weights(tmp_path, capsys, block):
    case = Fp8Case(tmp_path, "glm_moe_dsa", block)
    model = case.load()
    for name, parameter in model.named_parameters():
        parameter.requires_grad_(not re.search(r"\.gate\.|indexer", name))
    said = train(case.run, case.settings | {"tune.language": "full"}, by_block=True)
    # These are the indexer's, which is never trained.
    assert "2 linear layers in FP8" in said and "start from the dequantized FP8 values" in said
    assert_curve(case.run, curve_of(case, model))
    # The run folder stands for the weights as they were trained, and only its `model/` for their rounding to FP8.
    saved, trained, rounded = (
        evaluate(capsys, folder, case.settings["data.train"], "--loss-only")["loss"]
        for folder in (case.run / "checkpoints/step-4", case.run, case.run / "model")
    )
    assert saved == trained == pytest.approx(plain_loss(model, case.rows).item(), rel=2e-5) != rounded


@pytest.mark.parametrize(
    ("block", "experts", "text"),
    [
        ((48, 40), True, "11 linear layers and the routed experts in nf4, 3 linear layers in FP8"),
        pytest.param(PER_CHANNEL, False, "in nf4, 3 linear layers and the routed experts in FP8", marks=slow),
    ],
)
def test_nf4_is_made_from_the_dequantized_weights_and_the_rest_stays_in_fp8(tmp_path, block, experts, text):
    case = Fp8Case(tmp_path, "glm4_moe", block, sizes={"hidden_size": 64, "moe_intermediate_size": 64})
    model = rounded_to("nf4", case.load())
    model = adapted(case, experts_rounded(model) if experts else model, True)
    settings = case.settings | {"model.quantize": "nf4", "model.quantize_experts": experts}
    assert text in train(case.run, settings | {"parallel.experts": 2 if experts else 1})
    assert_curve(case.run, curve_of(case, model))


def test_a_tuned_weight_is_quantized_from_the_checkpoint_and_not_from_the_fp8_base(tmp_path, capsys):
    case = Fp8Case(tmp_path, "glm4", sizes={"hidden_size": 64})
    train(case.run, case.settings | {"tune.language": "full", "train.steps": 1, "train.learning_rate": 0.02}, 1)
    finetune("export", case.run, "--out", tmp_path / "plain", "--dtype", "fp32")
    flags = ["--loss-only", "--quantize", "int8"]
    found = evaluate(capsys, case.run / "checkpoints/step-1", case.settings["data.train"], *flags)
    wanted = plain_loss(rounded_to("int8", case.load(tmp_path / "plain")), case.rows)
    assert found["loss"] == pytest.approx(wanted.item(), rel=2e-5)


@slow
def test_a_family_with_our_own_modules_takes_fp8_too(tmp_path):
    twin = shutil.copytree(REFERENCE / "glm-4v/model", tmp_path / "twin", ignore=shutil.ignore_patterns("model*.safe*"))
    save_file(tensors_in(REFERENCE / "glm-4v/model"), twin / "model.safetensors")
    settings = reference_settings("glm-4v", "lora") | {"train.steps": 3}
    said = train(tmp_path / "run", settings | {"model.path": write_fp8(twin, tmp_path / "fp8", BLOCK)}, by_block=True)
    train(tmp_path / "plain", settings | {"model.path": twin}, 1)
    assert "8 linear layers in FP8" in said
    assert_curve(tmp_path / "run", metrics(tmp_path / "plain"))


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    return Fp8Case(tmp_path_factory.mktemp("fp8"), "glm4_moe")


@pytest.mark.parametrize("ranks", [1, 2])
def test_inference_replies_as_transformers_does(tmp_path, small, ranks):
    tokenizer, plain = AutoTokenizer.from_pretrained(small.base), small.load()
    wanted = [plain_greedy(plain, before_last_reply(inputs, tokenizer)) for inputs, _ in small.rows]
    with api.load(small.fp8, tensor_parallel=ranks) as model:
        assert ids_of(model.generate(write_data(tmp_path, False)[1], Sampling(max_new_tokens=8))) == wanted


@slow
@pytest.mark.parametrize(
    ("model_type", "block"), [("glm_moe_dsa", BLOCK), ("glm4v", BLOCK), ("glm5_next", BLOCK), ("glm4_moe", PER_CHANNEL)]
)
def test_tensor_parallelism_gives_the_twins_loss(tmp_path, capsys, model_type, block):
    case = Fp8Case(tmp_path, model_type, block)
    found = evaluate(capsys, case.fp8, case.settings["data.train"], "--loss-only", "--tensor-parallel", 2)
    assert found["loss"] == pytest.approx(plain_loss(case.load(), case.rows).item(), rel=2e-5)


@pytest.mark.parametrize(("model_type", "stays"), [("glm4", True), ("llama", True), ("gpt2", False)])
def test_frozen_weights_take_a_byte_each_and_a_plan_without_files_knows_it(tmp_path, model_type, stays):
    write_native(tmp_path / "twin", model_type)
    folder = write_fp8(tmp_path / "twin", tmp_path / "fp8", BLOCK)
    built = build_model(open_model(folder), Placement(CPU, torch.bfloat16))
    stored, planned = tensors_in(folder), open_model(folder)
    planned.has_files = False
    in_fp8 = {name: t.nbytes + stored[f"{name}_scale_inv"].nbytes for name, t in stored.items() if t.dtype == FP8}
    assert {name: built.model.get_parameter(name).nbytes for name in built.quantized.tensors} == (
        in_fp8 if stays else {}
    )
    assert {name: planned.kept_in_fp8[name] for name in built.quantized.tensors} == built.quantized.tensors


def test_auto_precision_goes_by_the_weights_that_are_not_in_fp8(tmp_path):
    case = Fp8Case(tmp_path, "glm4", (64, 64), others=torch.float16, sizes={"intermediate_size": 1024})
    assert max(tensors_in(case.fp8).values(), key=torch.numel).dtype == FP8
    assert open_model(case.fp8).weights.stored.dtype == torch.float16


WEIGHT = "model.layers.1.mlp.experts.2.up_proj.weight"
SCALE = f"{WEIGHT}_scale_inv"


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({SCALE: None}, f"{SCALE} is missing"),
        ({SCALE: torch.ones(1, 4)}, rf"{SCALE} has the shape \[1, 4\], not \[2, 4\]"),
        ({SCALE: torch.ones(2, 4, dtype=torch.uint8)}, f"{SCALE} is in uint8"),
        ({SCALE: None, f"{WEIGHT}_scale": torch.ones(8, 1)}, f"{WEIGHT}_scale is a scale of another scheme"),
        ({WEIGHT: torch.ones(8, 32)}, f"{SCALE} is a scale, but {WEIGHT} is in float32"),
        ({WEIGHT: None}, f"{SCALE} is a scale, but {WEIGHT} is missing"),
        ({WEIGHT: torch.ones(8, 32).to(torch.float8_e5m2)}, "F8_E5M2.*16-bit"),
        ({"model.norm.weight": torch.ones(32).to(FP8)}, "model.norm.weight is in FP8, but is not the weight matrix"),
    ],
)
def test_a_damaged_scale_is_named_before_any_weight_is_read(tmp_path, small, changes, message):
    folder = shutil.copytree(small.fp8, tmp_path / "model", ignore=shutil.ignore_patterns("model*.safetensors*"))
    tensors = {name: tensor for name, tensor in (tensors_in(small.fp8) | changes).items() if tensor is not None}
    save_file(tensors, folder / "model.safetensors")
    with pytest.raises(UserError, match=message):
        _ = open_model(folder).weights


def test_fp8_files_need_a_config_that_says_so(tmp_path, small):
    folder = shutil.copytree(small.fp8, tmp_path / "model")
    shutil.copy(small.base / "config.json", folder)
    with pytest.raises(UserError, match=r"has weights in FP8.*no quantization_config"):
        _ = open_model(folder).weights


def compressed(**changes):
    stated = fp8_config(PER_CHANNEL)
    stated["config_groups"]["group_0"]["weights"] |= changes
    return stated


@pytest.mark.parametrize(
    ("stated", "message"),
    [
        ({"quant_method": "gptq", "bits": 4}, r"\(gptq\)"),
        (fp8_config(BLOCK) | {"fmt": "e5m2"}, "the fmt 'e5m2'"),
        (fp8_config(BLOCK) | {"weight_block_size": None}, "no weight_block_size"),
        (fp8_config((128, 0)), r"the weight_block_size \[128, 0\]"),
        (fp8_config(BLOCK) | {"modules_to_not_convert": "lm_head"}, "the modules_to_not_convert 'lm_head'"),
        (compressed(type="int"), "the type 'int'"),
        (compressed(num_bits=4), "the num_bits 4"),
        (compressed(strategy="group"), "the strategy 'group'"),
        (compressed(symmetric=False), "the symmetric False"),
        (compressed() | {"format": "pack-quantized"}, "the format 'pack-quantized'"),
        (compressed() | {"config_groups": None}, "no config_groups"),
        (compressed() | {"ignore": ["re:("]}, "the ignore"),
    ],
)
def test_an_unknown_scheme_is_named_with_the_models_that_work(tmp_path, stated, message):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "glm4_moe", "quantization_config": stated}))
    with pytest.raises(UserError, match=f"{message}.*16-bit.*-BF16") as refusal:
        open_model(tmp_path)
    assert "-FP8" not in str(refusal.value)


VALUES = st.recursive(
    st.none() | st.booleans() | st.integers(-1, 9) | st.sampled_from(["", "block", "re:[", "fp8"]),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.just("weights"), inner),
    max_leaves=4,
)


@given(st.sampled_from([BLOCK, PER_CHANNEL]), VALUES, st.data())
def test_any_value_in_the_config_is_read_or_refused(block, value, data):
    stated = fp8_config(block)
    group = stated.get("config_groups", {}).get("group_0")
    level = data.draw(
        st.sampled_from([stated, stated["config_groups"], group, group["weights"]] if group else [stated])
    )
    level[data.draw(st.sampled_from(sorted(level)))] = value
    try:
        scheme = read_scheme({"quantization_config": stated})
    except UnknownScheme as refusal:
        assert "16-bit" in str(refusal)
    else:
        assert min(scheme.layout(5, 7).grid) >= 1


@slow
def test_data_and_plan_take_the_published_config_with_the_template_of_glm_5_3(tmp_path, published, capsys):
    template = (published / "added/GLM-5.3/chat_template.jinja").read_text()
    tokenizer = write_tokenizer(folder := tmp_path / "model", template)
    shutil.copy(published / "added/GLM-5.2-FP8/config.json", folder)
    stops = tokenizer.convert_tokens_to_ids(["<|endoftext|>", "<|user|>", "<|observation|>"])
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": stops}))
    settings = {"model.path": folder, "data.train": write_data(tmp_path, False)[0], "deepspeed": "zero3.json"}
    finetune("data", "--recipe", "glm4_lora.yaml", "--show", 1, *(f"{key}={value}" for key, value in settings.items()))
    assert "Reasoning Effort" in capsys.readouterr().out
    plan = our_plan(settings, "--gpu-memory", 80, "--ranks", 16)
    # A block has 5 layers in attention and 3 in its dense or shared MLP, and 21 indexers have 2 more.
    assert plan["fits"] and plan["quantized_experts"] and plan["quantized_layers"] == 78 * 8 + 21 * 2
    experts = 75 * 256 * 3 * 6144 * 2048
    assert experts / 16 < plan["device"]["weights"] < experts / 16 + 3 * GIB
