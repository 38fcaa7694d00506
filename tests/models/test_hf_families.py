"""The native vision models and the mixtures of experts, against a plain transformers loop."""

import json
import re
from functools import partial

import pytest
import torch
from peft import PeftModel
from PIL import Image
from safetensors.torch import save_file
from transformers import AutoTokenizer

from finetune.cli import main
from finetune.errors import UserError
from tests.support.data import prepared, refusal, write
from tests.support.families import (
    TEMPLATE,
    TEXT_TYPES,
    VISION_TYPES,
    plain_loss,
)
from tests.support.family_case import Case
from tests.support.oracle import open_model
from tests.support.results import metrics, tensors_in
from tests.support.runs import needs_libaio, train

QUICK = {("glm4v", "full"), ("glm4v_moe", "lora"), ("glm4_moe", "full"), ("glm_moe_dsa", "lora"), ("glm5_next", "full")}


@pytest.mark.parametrize(
    ("model_type", "mode"),
    [
        pytest.param(model_type, mode, marks=[] if (model_type, mode) in QUICK else [pytest.mark.slow])
        for model_type in TEXT_TYPES | VISION_TYPES
        for mode in ("lora", "full")
    ],
)
def test_curve_resume_and_merge(tmp_path, model_type, mode):
    case = Case(tmp_path, model_type)
    case.settings |= {f"tune.{part}": mode for part in ("language", "projector", "vision")}
    case.settings["train.activation_checkpointing"] = mode == "lora"
    model = case.load()
    if mode == "lora":
        model = case.with_adapter(model, lambda _: True)
    for name, parameter in model.named_parameters():
        if re.search(r"mlp\.gate\.|indexer", name):
            parameter.requires_grad_(False)
    case.check(model)


def test_lora_on_routed_experts_with_a_trained_router(tmp_path):
    case = Case(tmp_path, "glm4_moe")
    experts = ["experts.down_proj", "experts.gate_up_proj"]
    config = {"target_parameters": experts, "modules_to_save": ["model.layers.1.mlp.gate"]}
    model = case.with_adapter(case.load(), lambda name: "self_attn" in name, **config)
    case.settings["tune.router"] = "full"
    case.check(model)


@pytest.mark.slow
def test_a_full_projector_and_a_frozen_encoder_beside_lora_at_stage_2(tmp_path):
    case = Case(tmp_path, "glm4v_moe")
    config = {"modules_to_save": ["model.visual.merger", "model.visual.downsample"]}
    model = case.with_adapter(case.load(), lambda name: "language_model" in name, **config)
    case.settings |= {"tune.projector": "full", "deepspeed": "zero2.json"}
    case.check(model)


@pytest.mark.slow
@needs_libaio
@pytest.mark.parametrize("model_type", ["glm4v_moe", "glm_moe_dsa", "glm5_next"])
def test_weights_on_nvme_where_blocks_are_not_gathered_whole(tmp_path, model_type):
    case = Case(tmp_path, model_type)
    experts = ["experts.down_proj", "experts.gate_up_proj"]
    model = case.with_adapter(case.load(), lambda _: True, target_parameters=experts)
    case.settings |= {"tune.projector": "lora", "tune.vision": "lora", "deepspeed": "zero3_nvme.json"}
    case.check(model)


@pytest.mark.parametrize(
    ("model_type", "tied"),
    [("glm_ocr", True), ("glm4v_moe", False), pytest.param("glm5_next", False, marks=pytest.mark.slow)],
)
def test_an_adapter_that_holds_the_whole_decoder(tmp_path, model_type, tied):
    case = Case(tmp_path, model_type, tie_word_embeddings=tied)
    template = write(tmp_path / "own.jinja", "{# Our own. #}" + TEMPLATE)
    case.settings |= {"tune.language": "full", "tune.vision": "lora", "model.chat_template": template}
    train(case.run, case.settings | {"data.eval": case.settings["data.train"]})
    adapted = PeftModel.from_pretrained(case.load(), case.run / "adapter")
    assert plain_loss(adapted, case.rows).item() == pytest.approx(metrics(case.run)[-1]["eval_loss"], rel=2e-5)
    assert case.plan(**{"lora.init_from": case.run / "adapter"}).model.initial_adapter.specs.keys() >= {
        "lm_head.weight"
    }
    assert main(["export", str(case.run), "--out", str(tmp_path / "merged"), "--merge"]) == 0
    assert AutoTokenizer.from_pretrained(tmp_path / "merged").chat_template == template.read_text()


def test_what_a_recipe_adapts(tmp_path):
    case = Case(tmp_path, "glm_moe_dsa")
    layer = {name.split(".", 3)[3] for name in case.plan().identity.adapter.scales if ".1." in name}
    assert layer == {
        *(f"self_attn.{name}" for name in ("q_a_proj", "q_b_proj", "kv_a_proj_with_mqa", "kv_b_proj", "o_proj")),
        *(f"mlp.shared_experts.{name}_proj" for name in ("gate", "up", "down")),
    }
    assert "model.layers.0.mlp.up_proj" in case.plan().identity.adapter.scales
    adapted = case.plan(**{"lora.experts": True}).identity.adapter.parameters.values()
    assert sorted(each.name for each in adapted) == [
        f"model.layers.1.mlp.experts.{n}_proj" for n in ("down", "gate_up")
    ]
    assert not [
        name for name in case.plan(**{"tune.language": "full"}).identity.tensors if re.search(r"gate\.|indexer", name)
    ]
    with pytest.raises(UserError, match=r"lora\.experts=true"):
        case.plan(**{"lora.targets": "o_proj,experts"})
    with pytest.raises(UserError, match="takes glm_moe_dsa"):
        case.plan(**{"model.family": "glm4_moe"})
    tensors = tensors_in(case.base)
    del tensors["model.layers.1.mlp.experts.2.up_proj.weight"]
    save_file(tensors, case.base / "model.safetensors")
    with pytest.raises(UserError, match=r"experts\.2\.up_proj\.weight is missing"):
        case.plan()


def _watch_the_router(stored):
    from finetune.training.trainer import Trainer

    train_on = Trainer.train

    def check_and_train(self, *arguments):
        router = self.engine.model.model.model.layers[1].mlp.gate
        assert all(torch.equal(getattr(router, name), tensor) for name, tensor in stored.items())
        train_on(self, *arguments)

    Trainer.train = check_and_train


@pytest.mark.parametrize("file", ["zero3_offload.json", pytest.param("zero2.json", marks=pytest.mark.slow)])
def test_a_frozen_router_is_not_rounded_in_bf16(tmp_path, file):
    case = Case(tmp_path, "glm4_moe")
    stored = {name.rpartition(".")[2]: t for name, t in tensors_in(case.base).items() if "1.mlp.gate." in name}
    settings = case.settings | {"model.dtype": "bf16", "deepspeed": file, "lora.experts": True}
    train(case.run, settings, prepare=partial(_watch_the_router, stored))
    assert len(stored) == 2
    assert all(tensor.any() for tensor in tensors_in(case.run / "adapter").values())


def test_the_pixel_budget(tmp_path):
    case, turned = Case(tmp_path, "glm4v"), Image.Exif()
    turned[0x0112] = 6
    Image.new("RGB", (80, 20)).save(tmp_path / "a.jpg", exif=turned)
    Image.new("RGB", (900, 4)).save(tmp_path / "thin.png")
    data = write(tmp_path / "a.jsonl", [{"prompt": "a<image>b", "response": "c", "image": "a.jpg"}])
    (image,) = prepared(data, case.base, "model.max_pixels=256").train.tokens(0).images
    assert (image.at, image.num_tokens) == (6, 256 // 16)
    assert open_model(case.base, max_pixels=256).processor.images.pixels(image.path).grid == (1, 16, 4)
    assert "900 x 4 pixels" in refusal(write(data, [{"prompt": "a", "response": "c", "image": "thin.png"}]), case.base)


def test_the_flat_config_of_july_2025(tmp_path):
    case = Case(tmp_path, "glm4v")
    nested = open_model(case.base).config.text_config.to_dict()
    config = json.loads((case.base / "config.json").read_text())
    text = config.pop("text_config")
    rotary = text.pop("rope_parameters")
    flat = text | config | {key: rotary[key] for key in ("rope_theta", "partial_rotary_factor")}
    write(
        case.base / "config.json",
        [flat | {"rope_scaling": {"type": "default", "mrope_section": rotary["mrope_section"]}}],
    )
    found = open_model(case.base).config.text_config.to_dict()
    assert {key: found[key] for key in [*text, "rope_parameters"]} == {
        key: nested[key] for key in [*text, "rope_parameters"]
    }
