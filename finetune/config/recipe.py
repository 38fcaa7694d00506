"""From a recipe's name and overrides to a checked `Recipe`, and back to YAML."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import yaml
from pydantic import ValidationError

from finetune.config.schema import Recipe, expand_home, recipe_keys
from finetune.config.settings import Setting, parse_overrides, read_settings, refuse
from finetune.config.shipped import find_file, shipped_folder
from finetune.errors import brief, did_you_mean

_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*", re.ASCII)


def load_recipe(name: str, overrides: Sequence[str] = ()) -> Recipe:
    """Read a recipe, and check its keys, its values and that the files it names exist."""
    path = find_file(name, "recipes", "--recipe")
    merged = read_settings(path)
    if path.name == "recipe.yaml" and path.with_name("run.json").exists():
        # A run's own recipe means that run, wherever its folder has been moved.
        merged["output.dir"] = Setting("output.dir", str(path.absolute().parent), str(path))
    merged |= parse_overrides(overrides)
    settings = {key: setting for key, setting in merged.items() if key in recipe_keys()}
    if (chosen := settings.get("deepspeed")) and isinstance(chosen.value, str):
        found = find_file(chosen.value, "ds_configs", f"{chosen.place}: deepspeed", named_in=chosen.file or path)
        is_shipped = found.resolve().parent == shipped_folder("ds_configs")
        settings["deepspeed"] = Setting("deepspeed", found.name if is_shipped else str(found.absolute()), chosen.place)
    recipe = _validate(settings, path)
    refuse([f"{settings[key].place}: {key}: {problem}" for key, problem in _missing_files(recipe).items()])
    return recipe


def portable(recipe: Recipe) -> dict[str, Any]:
    """Every key as plain data, with absolute paths, so that it means the same from any working directory."""

    def plain(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: plain(item) for key, item in value.items()}
        if isinstance(value, Path):
            return str(value.absolute())
        return list(value) if isinstance(value, tuple) else value

    content = plain(recipe.model_dump())
    if (folder := expand_home(recipe.model.path)).is_dir():
        content["model"]["path"] = str(folder.absolute())
    return content


def to_yaml(content: dict[str, Any]) -> str:
    return yaml.safe_dump(content, sort_keys=False, allow_unicode=True, width=120)


def _validate(settings: dict[str, Setting], path: Path) -> Recipe:
    tree: dict[str, Any] = {"model": {}, "data": {}, "output": {}}
    for key, setting in settings.items():
        section, _, leaf = key.rpartition(".")
        (tree.setdefault(section, {}) if section else tree)[leaf] = setting.value
    try:
        return Recipe.model_validate(tree)
    except ValidationError as error:
        # A key with several allowed types fails once for each of them.
        expected: dict[str, list[str]] = {}
        for failure in error.errors():
            key = ".".join(map(str, failure["loc"][:2]))
            wording = "a path" if failure["type"] == "path_type" else failure["msg"].split(", unable to")[0]
            expected.setdefault(key, []).append(wording.removeprefix("Input should be "))
        refuse([_wrong_value(key, settings.get(key), wordings, path) for key, wordings in expected.items()])
        raise


def _wrong_value(key: str, setting: Setting | None, expected: list[str], path: Path) -> str:
    if setting is None:
        return f"{path}: {key} is required. Add it to the recipe, or add {key}=... to the command."
    wanted = " or ".join(dict.fromkeys(expected))
    found = "empty" if setting.value is None else brief(setting.value)
    hint = did_you_mean(str(setting.value), re.findall(r"'([\w-]+)'", wanted))
    return f"{setting.place}: {key} is {found}. Expected: {wanted}.{hint}"


def _missing_files(recipe: Recipe) -> dict[str, str]:
    files = {
        "data.train": recipe.data.train,
        "data.eval": recipe.data.eval,
        "model.chat_template": recipe.model.chat_template,
    }
    if recipe.lora.init_from and not any(recipe.output.dir.glob("checkpoints/step-*")):
        files["lora.init_from"] = recipe.lora.init_from / "adapter_config.json"
    problems = {key: _absent("file", path) for key, path in files.items() if path and not path.is_file()}
    model = expand_home(recipe.model.path)
    if not model.is_dir() and not _HUB_ID.fullmatch(recipe.model.path):
        problems["model.path"] = _absent("folder", model) + " Give a model folder, or a hub id (owner/name)."
    if recipe.output.dir.is_file():
        problems["output.dir"] = f"{recipe.output.dir} is a file. Name a folder."
    return problems


def _absent(kind: str, path: Path) -> str:
    if path.exists():
        return f"{path} is not a {kind}."
    neighbours = [entry.name for entry in path.parent.iterdir()] if path.parent.is_dir() else []
    where = "" if path.is_absolute() else f" in the working directory, {Path.cwd()}"
    return f"there is no {kind} {path}{where}.{did_you_mean(path.name, neighbours)}"
