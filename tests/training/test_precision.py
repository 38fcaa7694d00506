"""16-bit training, loss scaling, and steps that are not finite."""

import os
import shutil
from functools import partial

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.support.results import metrics, tensors_in
from tests.support.runs import REFERENCE, expected, reference_settings, train


def _lack_16_bits():
    torch.ops.mkldnn._is_mkldnn_fp16_supported = lambda: False


def test_fp16_finds_its_loss_scale_without_losing_a_step(tmp_path):
    config = {
        "fp16": {"initial_scale_power": 26, "hysteresis": 2},
        "zero_optimization": {"stage": 3, "offload_optimizer": {"device": "cpu"}},
    }
    settings = reference_settings("chatglm3", "lora") | {"model.dtype": "fp16", "deepspeed": config}
    output = train(tmp_path / "run", settings | {"train.steps": 4}, prepare=_lack_16_bits)
    assert "emulates fp16" in output
    train(tmp_path / "run", settings | {"deepspeed": "zero2.json"})
    lines, curve = metrics(tmp_path / "run"), expected("chatglm3")["lora"]
    # fp16 has 11 significant bits.
    for key, tolerance in (("loss", 2**-10), ("grad_norm", 2**-7)):
        assert [line[key] for line in lines] == pytest.approx([point[key] for point in curve], rel=tolerance)
    assert 2**16 < lines[3]["loss_scale"] < 2**26
    assert lines[4]["loss_scale"] == lines[3]["loss_scale"]


def _poison_one_rank(step):
    from finetune.distributed.zero.engine import Engine

    backward, calls = Engine.backward, []

    def poisoned(self, loss):
        calls.append(None)
        backward(self, loss * float("inf") if len(calls) == step and os.environ["RANK"] == "1" else loss)

    Engine.backward = poisoned


@pytest.mark.parametrize(("deepspeed", "dtype"), [("zero3_offload.json", "fp32"), ("zero2.json", "bf16")])
def test_one_ranks_bad_gradient_makes_all_skip_the_step(tmp_path, deepspeed, dtype):
    settings = reference_settings("glm-4", "lora") | {"deepspeed": deepspeed, "model.dtype": dtype}
    output = train(tmp_path / "run", settings | {"train.steps": 3}, prepare=partial(_poison_one_rank, 2))
    train(tmp_path / "run", settings | {"train.steps": 4})
    train(tmp_path / "clean", settings | {"train.steps": 3})
    lines = metrics(tmp_path / "run")
    assert [line.get("skipped") for line in lines] == [None, True, None, None]
    assert output.count("skipped") == 1
    assert ("emulates" in output) == (dtype == "bf16" and not torch.ops.mkldnn._is_mkldnn_bf16_supported())
    assert [line["loss"] for line in lines if "skipped" not in line] == [
        line["loss"] for line in metrics(tmp_path / "clean")
    ]
    assert all(
        a.equal(b)
        for a, b in zip(*(tensors_in(tmp_path / r / "adapter").values() for r in ("run", "clean")), strict=True)
    )


def test_repeated_bad_steps_stop_the_run_with_advice(tmp_path):
    model = shutil.copytree(REFERENCE / "glm-4/model", tmp_path / "model")
    shard = model / "model-00002-of-00002.safetensors"
    save_file({name: tensor * float("nan") for name, tensor in load_file(shard).items()}, shard)
    settings = reference_settings("glm-4", "lora") | {"model.path": model, "model.dtype": "fp16"}
    output = train(tmp_path / "run", settings, status=1)
    assert output.count("model.dtype=bf16") == 1
    assert "Traceback" not in output
    assert [(line["loss"], line["skipped"]) for line in metrics(tmp_path / "run")] == [(None, True)] * 3
    assert not (tmp_path / "run/adapter").exists()
