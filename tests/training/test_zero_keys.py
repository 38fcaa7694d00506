"""Each key of `zero_optimization` that is passed on to DeepSpeed trains on the reference curve."""

import json
from types import SimpleNamespace

import pytest

from finetune.config.zero_keys import read_zero_section
from tests.support.results import assert_curve, metrics
from tests.support.rollouts import train_in_turn
from tests.support.runs import ROOT, arguments, expected, needs_libaio, reference_settings, train
from tests.support.zero_schema import SPELLINGS, section_with

MODES = ("full", "lora")
STEPS = 3
ROUND_WEIGHTS = ("zero_quantized_weights", "zero_quantized_nontrainable_weights")
NEED_GPUS = (*ROUND_WEIGHTS, "offload_optimizer.super_offload")


def _case(name):
    return json.loads((ROOT / "tests" / "cases" / name / "ds.json").read_text())["zero_optimization"]


def _assert_curves(folder, sections, modes, ranks=2, case="glm-4", *, by_block=False):
    """Train with each named `zero_optimization` in one launch, and return the output."""
    runs = {
        (folder / f"{name}-{mode}", mode): {"deepspeed": {"zero_optimization": dict(section)}}
        for name, section in sections.items()
        for mode in modes
    }
    # Several micro-batches in a step make the keys that concern accumulation matter.
    common = {"train.steps": STEPS, "train.micro_batch_tokens": 100}
    commands = [
        arguments(run, reference_settings(case, mode) | common | file, by_block=by_block)
        for (run, mode), file in runs.items()
    ]
    output = train_in_turn(commands, ranks)
    for run, mode in runs:
        assert_curve(run, expected(case)[mode][:STEPS])
    return output


def _passed_on(stage, device):
    """A section for each spelling that is neither refused nor unused, with that device for its offload."""
    sections = {spelling: section_with(spelling, stage, device) for spelling in SPELLINGS if spelling not in NEED_GPUS}
    read = {spelling: read_zero_section(section) for spelling, section in sections.items()}
    return {spelling: sections[spelling] for spelling, zero in read.items() if not (zero.problems or zero.unused)}


def test_the_cases_train_on_the_reference_curve(tmp_path):
    sections = {name: _case(name) for name in ("zero-key-without-prefix", "zero-hpz")}
    sections["whole-model-leaf"] = {"stage": 3, "module_granularity_threshold": 1e9, "elastic_checkpoint": True}
    sections["whole-model-leaf"]["zero_quantized_gradients"] = True
    output = _assert_curves(tmp_path, sections, MODES)
    assert "kept gathered" not in output and "zero_optimization.elastic_checkpoint" in output
    assert "zero_quantized_gradients (all ranks are on one machine)" in output


@pytest.mark.slow
def test_hpz_with_groups_smaller_than_the_job(tmp_path):
    offloaded = _case("zero-hpz") | {"offload_param": {"device": "cpu"}, "offload_optimizer": {"device": "cpu"}}
    _assert_curves(tmp_path, {"plain": _case("zero-hpz"), "offloaded": offloaded}, MODES, ranks=4, case="glm-4v")


@pytest.mark.slow
@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize(("stage", "by_block"), [(2, False), (3, False), (3, True)])
def test_each_key_that_is_passed_on(tmp_path, stage, by_block, mode):
    sections = _passed_on(stage, "cpu")
    if by_block:
        # This is the key by which `arguments` partitions every weight.
        del sections["model_persistence_threshold"]
        sections["every-kind-of-leaf"] = {"stage": 3, "leaf_module": {"classes": ["Module"]}}
    _assert_curves(tmp_path, sections, [mode], by_block=by_block)


@needs_libaio
@pytest.mark.slow
@pytest.mark.parametrize("mode", MODES)
def test_each_key_of_nvme_offload(tmp_path, monkeypatch, mode):
    monkeypatch.chdir(tmp_path)
    sections = {name: section for name, section in _passed_on(3, "nvme").items() if name.startswith("offload")}
    on_nvme = {"offload_optimizer": {"device": "nvme"}, "offload_param": {"device": "nvme"}}
    sections["fast_init-with-weights"] = on_nvme | sections["offload_optimizer.fast_init"]
    _assert_curves(tmp_path, sections, [mode], by_block=True)


def test_partial_offload_is_refused_without_cpu_adam(tmp_path):
    env = {"CXX": "/no/compiler", "TORCH_EXTENSIONS_DIR": str(tmp_path / "extensions")}
    file = {"zero_optimization": section_with("offload_optimizer.ratio", 3)}
    output = train(tmp_path / "run", reference_settings("glm-4", "full") | {"deepspeed": file}, 1, status=2, env=env)
    assert "offload_optimizer.ratio needs DeepSpeed's cpu_adam" in output


def _use_a_quantizer_in_torch():
    """Stand in for DeepSpeed's CUDA extension, which rounds each group of values symmetrically to 8 bits."""
    import torch
    from deepspeed.ops.op_builder import QuantizerBuilder

    def quantize(values, groups, _bits, _kind):
        rows = values.float().view(groups, -1)
        scales = rows.abs().amax(1, keepdim=True).clamp(min=1e-8) / 127
        return (rows / scales).round().to(torch.int8).view(values.shape), scales.flatten()

    def dequantize(values, scales, groups, _bits, _kind):
        return (values.view(groups, -1) * scales.view(groups, 1)).half().view(values.shape)

    QuantizerBuilder.load = lambda _self: SimpleNamespace(quantize=quantize, dequantize=dequantize, Symmetric=None)


@pytest.mark.parametrize("key", ROUND_WEIGHTS)
def test_weights_are_rounded_where_the_quantizer_builds_and_elsewhere_the_key_is_refused(tmp_path, key):
    file, run = {"zero_optimization": section_with(key, 3)}, tmp_path / "run"
    settings = reference_settings("glm-4", "lora") | {"deepspeed": file, "train.steps": STEPS}
    assert f"remove {key}, because DeepSpeed's quantizer extension did not build" in train(run, settings, status=2)
    assert f"{key} makes DeepSpeed round values" in train(run, settings, prepare=_use_a_quantizer_in_torch)
    for line, exact in zip(metrics(run), expected("glm-4")["lora"][:STEPS], strict=True):
        assert 1e-5 < abs(line["loss"] - exact["loss"]) < 1e-2


def _let_super_offload_run_on_the_cpu():
    from deepspeed.accelerator import get_accelerator
    from deepspeed.runtime.superoffload import superoffload_stage3

    superoffload_stage3._validate_superoffload_accelerator = lambda: None
    get_accelerator().current_stream = lambda *_device: SimpleNamespace(synchronize=lambda: None)


@pytest.mark.slow
@pytest.mark.parametrize("mode", MODES)
def test_super_offload_needs_a_gpu_and_resumes_on_the_reference_curve(tmp_path, mode):
    file, run = {"zero_optimization": section_with("offload_optimizer.super_offload", 3)}, tmp_path / "run"
    settings = reference_settings("glm-4", mode) | {"deepspeed": file}
    assert "super_offload, because SuperOffload only supports NVIDIA" in train(run, settings, ranks=1, status=2)
    for steps, ranks in ((2, 2), (5, 1)):
        train(run, settings | {"train.steps": steps}, ranks, prepare=_let_super_offload_run_on_the_cpu)
    assert_curve(run, expected("glm-4")[mode][:5])
