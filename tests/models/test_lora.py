"""`tune` and `lora`: what is trained, and that plain peft gets the same model out of the result."""

import itertools
import json
import shutil

import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from safetensors.torch import save_file

from finetune.cli import main
from finetune.config.deepspeed_file import load_deepspeed_file
from finetune.config.recipe import load_recipe
from finetune.errors import UserError
from finetune.training.run_spec import RunSpec
from tests.support.oracle import encode_file, legacy_loss, load_legacy, open_model, plain_curve
from tests.support.results import assert_curve, metrics, tensors_in
from tests.support.runs import REFERENCE, train

MODEL, DATA = REFERENCE / "glm-4v/model", REFERENCE / "glm-4v/data.jsonl"
PARTS = ("language", "projector", "vision")
BASE = {"model.path": MODEL, "data.train": DATA, "train.schedule": "constant"}


def part_of(name):
    if ".vision." not in name:
        return "language"
    return "projector" if ".vision.conv." in name or ".vision.linear_proj." in name else "vision"


def tune(modes):
    return {f"tune.{part}": mode for part, mode in zip(PARTS, modes, strict=True)}


def plan(settings):
    recipe = load_recipe("glm4v_lora.yaml", [f"{key}={value}" for key, value in (BASE | settings).items()])
    spec = RunSpec.open(recipe, load_deepspeed_file(recipe))
    assert spec.identity.tensors
    return spec


@pytest.fixture(scope="module")
def loss_of():
    spec = open_model(MODEL)
    rows = encode_file(spec, DATA)
    return lambda model: legacy_loss(spec, model, rows)


def test_every_mix_trains_just_its_parts():
    names = [name for name in tensors_in(MODEL) if "inv_freq" not in name]
    for modes in set(itertools.product(("lora", "full", "frozen"), repeat=3)) - {("frozen",) * 3}:
        mode_of, trained = dict(zip(PARTS, modes, strict=True)), plan(tune(modes)).identity.tensors
        assert {name for name in trained if "lora_" not in name} == {n for n in names if mode_of[part_of(n)] == "full"}
        assert {part_of(name) for name in trained if "lora_" in name} == {p for p in PARTS if mode_of[p] == "lora"}


def test_data_that_cannot_train_the_model_is_refused(tmp_path):
    with pytest.raises(UserError, match="has no image"):
        plan(tune(("frozen", "full", "frozen")) | {"data.train": REFERENCE / "glm-4/data.jsonl"})
    model = shutil.copytree(MODEL, tmp_path / "model")
    (model / "tokenizer_config.json").write_text(
        (model / "tokenizer_config.json").read_text().replace('"328"', '"352"')
    )
    with pytest.raises(UserError, match="gives the id 352, but the embedding has 352 rows"):
        plan({"model.path": model})


def test_targets_apply_only_inside_the_parts_set_to_lora():
    job = plan({"lora.targets": "query_key_value"})
    assert list(job.identity.adapter.scales) == [
        f"transformer.encoder.layers.{layer}.self_attention.query_key_value" for layer in range(2)
    ]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (
            {"lora.targets": "q_proj"},
            "'q_proj' matches no .* dense, dense_4h_to_h, dense_h_to_4h, output_layer, query_key_value",
        ),
        ({"lora.targets": "dense,fc1"}, "'fc1' matches no"),
        ({"lora.targets": "dense", "tune.projector": "lora"}, "tune.projector is lora, but .* gate_proj"),
        ({"tune.language": "frozen"}, "Every part of this model is frozen"),
        ({"tune.language": "full", "lora.init_from": REFERENCE / "glm-4v/adapter"}, "Set tune.language=lora"),
    ],
)
def test_settings_that_would_train_nothing_are_refused(settings, message):
    with pytest.raises(UserError, match=message):
        plan(settings)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda tensors: {name: torch.zeros(0) for name in tensors}, "are empty"),
        (lambda tensors: {name: tensor[:, :3].contiguous() for name, tensor in tensors.items()}, "has the shape"),
        (lambda tensors: {name.replace("encoder", "model"): t for name, t in tensors.items()}, "not a linear layer"),
        (
            lambda tensors: tensors | {"base_model.model.transformer.vision.conv.bias": torch.ones(64)},
            "tune.projector=full",
        ),
    ],
)
def test_adapters_that_do_not_fit_are_refused(tmp_path, change, message):
    shutil.copy(REFERENCE / "glm-4v/adapter/adapter_config.json", tmp_path)
    save_file(change(tensors_in(REFERENCE / "glm-4v/adapter")), tmp_path / "adapter_model.safetensors")
    with pytest.raises(UserError, match=message):
        plan({"lora.init_from": tmp_path})


@pytest.mark.parametrize(
    "modes",
    [
        ("lora", "full", "frozen"),
        ("lora", "frozen", "full"),
        ("full", "lora", "lora"),
        ("frozen", "lora", "full"),
    ],
    ids="-".join,
)
@torch.no_grad()
def test_peft_and_the_merge_give_the_trained_model(tmp_path, modes, loss_of):
    run = tmp_path / "run"
    # A step of one conversation leaves a rank with none, and makes steps without any image.
    settings = {"data.eval": DATA, "train.batch_size": 1, "train.steps": 6, "train.learning_rate": 3e-3}
    train(run, BASE | tune(modes) | settings | {"train.activation_checkpointing": True}, by_block=True)
    trained_loss = metrics(run)[-1]["eval_loss"]
    assert trained_loss < loss_of(load_legacy(MODEL)).item() - 0.01
    adapted = PeftModel.from_pretrained(load_legacy(MODEL), run / "adapter")
    assert loss_of(adapted).item() == pytest.approx(trained_loss, rel=2e-5)

    assert main(["export", str(run), "--out", str(tmp_path / "merged"), "--merge"]) == 0
    base, merged, by_peft = tensors_in(MODEL), tensors_in(tmp_path / "merged"), adapted.merge_and_unload().state_dict()
    changed = {part_of(name) for name in base if not torch.equal(base[name], merged[name])}
    assert changed == {part for part, mode in zip(PARTS, modes, strict=True) if mode != "frozen"}
    # Half a unit in bf16's last place.
    torch.testing.assert_close(
        {name: tensor.float() for name, tensor in merged.items()}, dict(by_peft), rtol=2**-8, atol=1e-7
    )

    continued = plan(tune(modes) | {"lora.init_from": run / "adapter"})
    assert {part_of(name) for name in continued.identity.tensors} == changed


def test_lora_in_the_encoder_beside_a_full_projector_follows_plain_peft(tmp_path, loss_of):
    torch.manual_seed(0)
    saved = ["transformer.vision.conv", "transformer.vision.linear_proj"]
    config = LoraConfig(r=2, target_modules=["query_key_value", "fc2"], modules_to_save=saved, init_lora_weights=False)
    model = get_peft_model(load_legacy(MODEL), config).train()
    model.save_pretrained(tmp_path / "start", save_embedding_layers=False)
    settings = tune(("lora", "full", "lora")) | {"lora.init_from": tmp_path / "start", "train.micro_batch_tokens": 70}
    train(tmp_path / "run", BASE | settings | {"train.steps": 4, "train.learning_rate": 1e-3}, ranks=3)
    assert_curve(tmp_path / "run", plain_curve(model, loss_of, 4, 1e-3))
    assert sorted(json.loads((tmp_path / "run/adapter/adapter_config.json").read_text())["modules_to_save"]) == saved


def test_a_fresh_adapter_and_shuffled_steps_do_not_depend_on_the_ranks(tmp_path):
    settings = (
        BASE
        | tune(("lora", "full", "frozen"))
        | {"train.batch_size": 2, "train.epochs": 2, "train.learning_rate": 3e-3}
    )
    train(tmp_path / "one", settings | {"deepspeed": "zero2.json"}, ranks=1)
    train(tmp_path / "three", settings | {"data.eval": DATA, "train.eval_every": 1}, ranks=3, by_block=True)
    assert len(metrics(tmp_path / "one")) == 6
    assert_curve(tmp_path / "three", metrics(tmp_path / "one"))
