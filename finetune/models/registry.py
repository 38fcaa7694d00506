"""Which family a model folder belongs to, or why it is not supported."""

from pathlib import Path
from typing import Any

from transformers import CONFIG_MAPPING

from finetune.config.schema import ModelSection
from finetune.errors import UserError, did_you_mean
from finetune.models.chatglm.families import CHATGLM_FAMILIES, detect_family
from finetune.models.family import Family
from finetune.models.hf import HF_FAMILIES
from finetune.models.remote_code import with_remote_code
from finetune.storage.text import read_json

FAMILIES = {family.name: family for family in (*CHATGLM_FAMILIES, *HF_FAMILIES)}


def find_family(folder: Path, section: ModelSection) -> Family:
    config = read_json(folder / "config.json")
    runs_remote_code = section.trust_remote_code and bool(config.get("auto_map"))
    if reason := refusal(config, runs_remote_code=runs_remote_code):
        raise UserError(f"{section.path} is not supported: {reason}")
    model_type = config.get("model_type")
    fitting = [family.name for family in CHATGLM_FAMILIES]
    if model_type != "chatglm":
        # transformers builds the class that `model_type` names, whatever the family.
        fitting = [next((family.name for family in HF_FAMILIES if family.name == model_type), "transformers")]
    if section.family and section.family not in fitting:
        raise UserError(
            f"model.family is {section.family!r}, but a {model_type} model takes {' or '.join(fitting)}."
            + did_you_mean(section.family, fitting)
        )
    name = section.family or (detect_family(folder, config) if model_type == "chatglm" else model_type)
    family = FAMILIES[name if name in fitting else "transformers"]
    return with_remote_code(family, folder, config["auto_map"]) if runs_remote_code else family


_OTHER_TASKS = {
    "glm_image": "it generates images. To train a model that reads them, use zai-org/GLM-4.1V-9B-Thinking.",
    "glmasr": "it is a speech model. For text, use zai-org/GLM-4-9B-0414.",
    "glm5_next": "GLM-5.3's linear attention is not supported. Use zai-org/GLM-5, or zai-org/GLM-4.5V for images.",
}


def refusal(config: dict[str, Any], *, runs_remote_code: bool) -> str | None:
    """The reason, and the nearest model that works."""
    model_type, origin = config.get("model_type"), str(config.get("_name_or_path", "")).lower()
    fields = (config.get("text_config") or {}) | config
    if method := fields.get("quantization_config") or fields.get("quantization") or fields.get("quantization_bit"):
        kind = method.get("quant_method", method) if isinstance(method, dict) else f"{method} bits"
        return (
            f"its weights are already quantized ({kind}). Use the 16-bit model that it was made from: "
            "as a rule, the same name without -int4, -FP8, -GPTQ or -AWQ."
        )
    if config.get("pre_seq_len"):
        return "it is a P-tuning checkpoint. Use the model that it was tuned from, such as zai-org/chatglm3-6b."
    if model_type == "chatglm" and ("position_encoding_2d" in config or "inner_hidden_size" in config):
        return "the first ChatGLM-6B has another architecture. Use zai-org/chatglm3-6b."
    if model_type == "glm" and config.get("vision_config"):
        return "glm-edge-v has a vision tower that transformers lacks. Use zai-org/GLM-4.1V-9B-Thinking."
    if "glm-4-voice" in origin:
        return "it generates speech. For text, use zai-org/glm-4-9b-chat."
    if model_type in _OTHER_TASKS:
        return _OTHER_TASKS[model_type]
    if model_type != "chatglm" and model_type not in CONFIG_MAPPING and not runs_remote_code:
        return (
            f"transformers does not know its model_type, {model_type!r}. Upgrade transformers, "
            "or set model.trust_remote_code=true to run the model's own code."
        )
    return None
