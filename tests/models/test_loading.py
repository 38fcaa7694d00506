"""Model folders: what is accepted, what is refused by name, and what a rank reads of one."""

import json
import math
import os
import re
import shutil
from functools import partial
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from finetune.distributed.precision import choose_precision
from finetune.errors import UserError
from tests.support.oracle import load_legacy, open_model
from tests.support.results import tensors_in
from tests.support.runs import REFERENCE, reference_settings, train

SHARD = "model-00001-of-00002.safetensors"
EMBEDDING = "transformer.embedding.word_embeddings.weight"


def copy_of(case, tmp_path):
    return shutil.copytree(REFERENCE / case / "model", tmp_path / "model")


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def test_missing_unexpected_and_misshapen_tensors_are_all_named(tmp_path):
    folder = copy_of("glm-4", tmp_path)
    tensors = {name: tensor.clone() for name, tensor in load_file(folder / SHARD).items()}
    missing = next(name for name in tensors if "mlp" in name)
    del tensors[missing]
    save_file(tensors | {"stray.weight": torch.zeros(1), EMBEDDING: tensors[EMBEDDING][:-1]}, folder / SHARD)
    with pytest.raises(UserError) as caught:
        load_legacy(folder)
    for fragment in (
        f"{missing} is missing",
        "stray.weight is unexpected",
        f"{EMBEDDING} has the shape [351, 64], not [352",
    ):
        assert fragment in str(caught.value)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda folder: (folder / SHARD).unlink(), f"lacks {SHARD}"),
        (lambda folder: os.truncate(folder / SHARD, 5000), f"{SHARD} is damaged"),
        (lambda folder: (folder / SHARD).write_text("version https://git-lfs.github.com/spec/v1\n"), "Git LFS pointer"),
        (lambda folder: (folder / "tokenizer.model").unlink(), "tokenizer.model is missing"),
        (lambda folder: (folder / "tokenizer.model").write_text("version https://git-lfs.x"), "Git LFS pointer"),
        (lambda folder: (folder / "config.json").write_text("{"), "config.json:1: not valid JSON"),
        (lambda folder: edit_json(folder / "config.json", quantization_bit=4), "already quantized"),
        (lambda folder: edit_json(folder / "config.json", model_type="mine"), "trust_remote_code=true"),
    ],
)
def test_damaged_folders(tmp_path, damage, message):
    damage(folder := copy_of("glm-4", tmp_path))
    with pytest.raises(UserError, match=message):
        load_legacy(folder)


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"config.json": {"model_type": "glm", "vision_config": {"a": 1}}}, "glm-edge-v.*GLM-4.1V"),
        (
            {"config.json": {"model_type": "glm4_moe", "quantization_config": {"quant_method": "fp8"}}},
            r"\(fp8\).*16-bit",
        ),
        (
            {"config.json": {"model_type": "glm4v", "text_config": {"quantization_config": {"quant_method": "awq"}}}},
            "awq",
        ),
        ({"config.json": {"model_type": "chatglm", "pre_seq_len": 128}}, "P-tuning.*chatglm3-6b"),
        ({"config.json": {"model_type": "chatglm", "_name_or_path": "THUDM/glm-4-voice-9b"}}, "speech.*glm-4-9b-chat"),
        ({"config.json": {"model_type": "glmasr"}}, "speech.*GLM-4-9B-0414"),
        ({"config.json": {"model_type": "glm_image"}}, "generates images.*GLM-4.1V"),
        ({"config.json": {"model_type": "glm4", "quantization": {"bits": 4}}}, "already quantized"),
        ({"model_index.json": {}}, "generates images.*GLM-4.1V"),
        ({"config.json": {"model_type": "glm4"}, "q4.gguf": {}}, "GGUF.*16-bit"),
    ],
)
def test_what_is_not_trained_is_refused_without_its_weights(tmp_path, files, message):
    for name, content in files.items():
        (tmp_path / name).write_text(json.dumps(content))
    with pytest.raises(UserError, match=message):
        open_model(tmp_path)


class _Trap:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


def test_code_in_a_bin_file_is_not_run(tmp_path):
    folder = copy_of("chatglm3", tmp_path)
    torch.save({"trap": _Trap(tmp_path / "ran")}, folder / "pytorch_model-00001-of-00002.bin")
    with pytest.raises(UserError, match="Python objects"):
        load_legacy(folder)
    assert not (tmp_path / "ran").exists()


def test_a_nameless_6b_folder_is_not_guessed_at(tmp_path):
    folder = copy_of("chatglm3", tmp_path)
    edit_json(folder / "config.json", _name_or_path="")
    edit_json(folder / "tokenizer_config.json", name_or_path="")
    with pytest.raises(UserError, match=r"Set model\.family"):
        open_model(folder)
    assert open_model(folder, family="chatglm2").family.name == "chatglm2"
    (folder / "tokenization_chatglm.py").write_text('raise SystemExit("<|user|>")')
    assert open_model(folder).family.name == "chatglm3"


@pytest.mark.parametrize(
    ("stored", "device", "bf16_works", "wanted"),
    [
        (torch.bfloat16, "cpu", True, "fp32"),
        (torch.bfloat16, "cuda", True, "bf16"),
        (torch.bfloat16, "cuda", False, "fp16"),
        (torch.float16, "cuda", True, "fp16"),
        (torch.float32, "cuda", True, "bf16"),
    ],
)
def test_auto_precision(stored, device, bf16_works, wanted):
    assert choose_precision(["bf16", "fp16", "fp32"], stored, torch.device(device), bf16_works) == wanted


def _record_loading(folder):
    """Note how much the rank reads, and then holds."""
    from finetune.distributed.zero import construction
    from finetune.models.weights import ModelWeights

    seen = {"read": 0}
    read, check = ModelWeights.read, construction.check_materialized

    def counting_read(self, name, start, stop):
        seen["read"] += 0 if name.endswith("inv_freq") else stop - start
        return read(self, name, start, stop)

    def measuring_check(model, **options):
        base = [parameter for name, parameter in model.named_parameters() if "lora_" not in name]
        seen["held"] = sum(parameter.numel() + parameter.ds_tensor.untyped_storage().size() // 4 for parameter in base)
        check(model, **options)
        (folder / f"seen-{os.environ['RANK']}.json").write_text(json.dumps(seen))

    ModelWeights.read, construction.check_materialized = counting_read, measuring_check


@pytest.mark.parametrize(("mode", "not_held"), [("full", "inv_freq"), ("lora", "inv_freq|vision|word_embeddings")])
def test_a_rank_reads_and_holds_only_its_share(tmp_path, mode, not_held):
    settings = reference_settings("glm-4v", mode) | {"train.steps": 1}
    train(tmp_path / "run", settings, ranks=3, by_block=True, prepare=partial(_record_loading, tmp_path))
    stored = tensors_in(settings["model.path"])
    sizes = [tensor.numel() for name, tensor in stored.items() if not re.search(not_held, name)]
    share = sum(math.ceil(size / 3) for size in sizes)
    seen = [json.loads((tmp_path / f"seen-{rank}.json").read_text()) for rank in range(3)]
    assert sum(rank["read"] for rank in seen) == sum(sizes)
    assert all(rank["read"] <= rank["held"] == share for rank in seen)
