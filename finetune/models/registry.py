"""Which family a model folder belongs to."""

from pathlib import Path

from finetune.config.schema import ModelSection
from finetune.errors import UserError, did_you_mean
from finetune.models.family import Family
from finetune.models.legacy.families import LEGACY_FAMILIES, legacy_family_name
from finetune.models.native import NATIVE_FAMILIES
from finetune.models.own_code import with_own_code
from finetune.models.refusals import refusal
from finetune.storage.text import read_json

FAMILIES = {family.name: family for family in (*LEGACY_FAMILIES, *NATIVE_FAMILIES)}


def find_family(folder: Path, section: ModelSection) -> Family:
    config = read_json(folder / "config.json")
    runs_own_code = section.trust_remote_code and bool(config.get("auto_map"))
    if reason := refusal(config, runs_own_code=runs_own_code):
        raise UserError(f"{section.path} is not supported: {reason}")
    model_type = config.get("model_type")
    fitting = [family.name for family in LEGACY_FAMILIES]
    if model_type != "chatglm":
        # transformers builds the class that `model_type` names, whatever the family.
        fitting = [next((family.name for family in NATIVE_FAMILIES if family.name == model_type), "transformers")]
    if section.family and section.family not in fitting:
        raise UserError(
            f"model.family is {section.family!r}, but a {model_type} model takes {' or '.join(fitting)}."
            + did_you_mean(section.family, fitting)
        )
    name = section.family or (legacy_family_name(folder, config) if model_type == "chatglm" else model_type)
    family = FAMILIES[name if name in fitting else "transformers"]
    return with_own_code(family, folder, config["auto_map"]) if runs_own_code else family
