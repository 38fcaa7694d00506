"""The table of families, and the search for the one that a model folder belongs to."""

from pathlib import Path
from typing import Any

from finetune.config.schema import ModelSection
from finetune.errors import UserError, did_you_mean
from finetune.models.chatglm.families import CHATGLM_FAMILIES
from finetune.models.family import Family
from finetune.models.fp8.scheme import UnknownScheme, read_scheme
from finetune.models.hf import GENERIC_FAMILY, HF_FAMILIES
from finetune.models.remote_code import with_remote_code
from finetune.storage.text import read_json

FAMILIES = {family.name: family for family in (*CHATGLM_FAMILIES, *HF_FAMILIES, GENERIC_FAMILY)}
# These values of `model_type` belong to no family, and `GENERIC_FAMILY` could not run them either.
_UNSUPPORTED_TYPES = {
    "glm_image": "it generates images. To train a model that reads them, use zai-org/GLM-4.1V-9B-Thinking.",
    "glmasr": "it is a speech model. For text, use zai-org/GLM-4-9B-0414.",
}


def find_family(folder: Path, section: ModelSection) -> Family:
    """Return the family of the model in `folder`, or raise a `UserError` that says why it is not supported."""
    config = read_json(folder / "config.json")
    model_type, runs_remote_code = config.get("model_type"), section.trust_remote_code and bool(config.get("auto_map"))
    fitting = [each for each in FAMILIES.values() if (each.model_type or each.name) == model_type] or [GENERIC_FAMILY]
    family, names = fitting[0], [each.name for each in fitting]
    if reason := _unsupported(config) or family.unsupported(config, runs_remote_code):
        raise UserError(f"{section.path} is not supported: {reason}")
    if section.family and section.family not in names:
        raise UserError(
            f"model.family is {section.family!r}, but a model whose model_type is {model_type} takes "
            f"{' or '.join(names)}.{did_you_mean(section.family, names)}"
        )
    if family.detect:
        family = FAMILIES[section.family or family.detect(folder, config)]
    return with_remote_code(family, folder, config["auto_map"]) if runs_remote_code else family


def _unsupported(config: dict[str, Any]) -> str | None:
    """Return why a model cannot be used whatever its family, together with the nearest model that works."""
    try:
        read_scheme(config)
    except UnknownScheme as error:
        return str(error)
    if config.get("pre_seq_len"):
        return "it is a P-tuning checkpoint. Use the model that it was tuned from, such as zai-org/chatglm3-6b."
    if "glm-4-voice" in str(config.get("_name_or_path", "")).lower():
        return "it generates speech. For text, use zai-org/glm-4-9b-chat."
    return _UNSUPPORTED_TYPES.get(config.get("model_type", ""))
