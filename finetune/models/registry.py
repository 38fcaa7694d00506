"""Which family a model folder belongs to."""

from pathlib import Path
from typing import Any

from transformers import CONFIG_MAPPING

from finetune.errors import UserError, did_you_mean
from finetune.models.family import Family
from finetune.models.legacy.families import LEGACY_FAMILIES, legacy_family_name
from finetune.models.native import NATIVE_FAMILIES
from finetune.storage.text import read_json

FAMILIES = {family.name: family for family in (*LEGACY_FAMILIES, *NATIVE_FAMILIES)}


def find_family(folder: Path, override: str | None = None) -> Family:
    config = read_json(folder / "config.json")
    if reason := _refusal(config):
        raise UserError(f"{folder} cannot be trained: {reason}")
    model_type = config["model_type"]
    fitting = [family.name for family in (LEGACY_FAMILIES if model_type == "chatglm" else NATIVE_FAMILIES)]
    if override is None:
        name = legacy_family_name(folder, config) if model_type == "chatglm" else model_type
        return FAMILIES[name if name in fitting else "transformers"]
    if override not in fitting:
        raise UserError(
            f"model.family is {override!r}, but a {model_type} model is one of {', '.join(fitting)}."
            + did_you_mean(override, fitting)
        )
    return FAMILIES[override]


def _refusal(config: dict[str, Any]) -> str | None:
    model_type = config.get("model_type")
    if config.get("quantization_bit") or config.get("quantization_config"):
        return "its weights are already quantized. Use the 16-bit model that it was made from."
    if config.get("pre_seq_len"):
        return "it is a P-tuning checkpoint. Use the model that it was tuned from."
    if model_type == "chatglm" and ("position_encoding_2d" in config or "inner_hidden_size" in config):
        return "the first ChatGLM-6B has another architecture. Use zai-org/chatglm3-6b."
    if model_type != "chatglm" and model_type not in CONFIG_MAPPING:
        return f"transformers does not know its model_type, {model_type!r}, and a model's own code is never run."
    return None
