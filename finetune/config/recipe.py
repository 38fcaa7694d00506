"""From a recipe's name and overrides to a checked `Recipe`, and back to YAML."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, get_args

import yaml
from pydantic import ValidationError

from finetune.config.paths import HUB_ID, absent, find_file, find_source, portable_source, shipped_folder
from finetune.config.schema import PairMetric, Recipe, ReplyMetric, TrainSection, expand_home
from finetune.config.settings import Setting, is_key, parse_overrides, read_settings, refuse
from finetune.config.validation_errors import wrong_values
from finetune.errors import UserError


def load_recipe(name: str, overrides: Sequence[str] = ()) -> Recipe:
    """Read a recipe, and check its keys, its values and that the files it names exist."""
    path = find_file(name, "recipes", "--recipe")
    merged = read_settings(path)
    if path.name == "recipe.yaml" and path.with_name("run.json").exists():
        # A run's own recipe means that run, wherever its folder has been moved.
        merged["output.dir"] = Setting("output.dir", str(path.absolute().parent), str(path))
    merged |= parse_overrides(overrides)
    settings = {key: setting for key, setting in merged.items() if is_key(key)}
    if (chosen := settings.get("deepspeed")) and isinstance(chosen.value, str):
        found = find_file(chosen.value, "ds_configs", f"{chosen.place}: deepspeed", named_in=chosen.file or path)
        is_shipped = found.resolve().parent == shipped_folder("ds_configs")
        settings["deepspeed"] = Setting("deepspeed", found.name if is_shipped else str(found.absolute()), chosen.place)
    recipe = validate(settings, path)
    refuse([*missing_files(recipe, settings), *_source_problems(recipe, settings), *_conflicts(recipe, settings)])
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
    for key in ("train", "eval"):
        if sources := getattr(recipe.data, key):
            written = [plain(portable_source(source)) for source in sources]
            content["data"][key] = written[0] if len(written) == 1 else written
    if (folder := expand_home(recipe.model.path)).is_dir():
        content["model"]["path"] = str(folder.absolute())
    return content


def to_yaml(content: dict[str, Any]) -> str:
    return yaml.safe_dump(content, sort_keys=False, allow_unicode=True, width=120)


def validate(settings: dict[str, Setting], path: Path) -> Recipe:
    tree: dict[str, Any] = {"model": {}, "data": {}, "output": {}}
    # Sorted, so that `data.columns.prompt` comes after the `data.columns` that it adds to.
    for key, setting in sorted(settings.items()):
        *sections, leaf = key.split(".")
        branch = tree
        for section in sections:
            inner = branch.get(section)
            branch[section] = dict(inner) if isinstance(inner, dict) else {}
            branch = branch[section]
        branch[leaf] = setting.value
    try:
        return Recipe.model_validate(tree)
    except ValidationError as error:
        refuse(wrong_values(error, settings, path))
        raise


def missing_files(recipe: Recipe, settings: dict[str, Setting]) -> list[str]:
    files = {"model.chat_template": recipe.model.chat_template}
    if recipe.lora.init_from and not any(recipe.output.dir.glob("checkpoints/step-*")):
        files["lora.init_from"] = recipe.lora.init_from / "adapter_config.json"
    problems = {key: absent("file", path) for key, path in files.items() if path and not path.is_file()}
    if "lora.init_from" in problems and (inside := Path(recipe.lora.init_from or "", "adapter")).is_dir():
        problems["lora.init_from"] = f"{inside.parent} is a run folder. Give its adapter, {inside}."
    model = expand_home(recipe.model.path)
    if not model.is_dir() and model.suffix != ".gguf" and not HUB_ID.fullmatch(recipe.model.path):
        problems["model.path"] = absent("folder", model) + " Give a model folder, or a hub id (owner/name)."
    if recipe.data.image_folder and not recipe.data.image_folder.is_dir():
        problems["data.image_folder"] = absent("folder", recipe.data.image_folder)
    if recipe.output.dir.is_file():
        problems["output.dir"] = f"{recipe.output.dir} is a file. Name a folder."
    return [f"{settings[key].place}: {key}: {problem}" for key, problem in problems.items()]


def _source_problems(recipe: Recipe, settings: dict[str, Setting]) -> list[str]:
    problems = []
    for key, sources in (("data.train", recipe.data.train), ("data.eval", recipe.data.eval)):
        for index, source in enumerate(sources or ()):
            place = f"{settings[key].place_of((index,))}: {key}"
            try:
                find_source(source)
            except UserError as error:
                problems.append(f"{place}: {error}")
            if key == "data.eval" and source.weight != 1:
                problems.append(f"{place}: evaluation counts each row once. Remove the weight.")
    return problems


def _conflicts(recipe: Recipe, settings: dict[str, Setting]) -> list[str]:
    return [f"{settings[key].place}: {key} {problem}" for key, problem in _broken_rules(recipe)]


def _broken_rules(recipe: Recipe) -> Iterator[tuple[str, str]]:
    """Each is a key, and the rest of a sentence about it."""
    data, train = recipe.data, recipe.train
    if data.eval and data.eval_fraction:
        yield "data.eval_fraction", "and data.eval are both set. Keep one."
    for key in ("eval_generate", "best_metric"):
        if getattr(train, key) and not (data.eval or data.eval_fraction):
            yield f"train.{key}", "needs data.eval or data.eval_fraction. Set one."
    if train.best_metric in get_args(ReplyMetric) and not train.eval_generate:
        yield "train.best_metric", "is measured on replies. Set train.eval_generate=true."
    if train.best_metric in get_args(PairMetric) and not train.objective_spec.pairs:
        yield "train.best_metric", "is measured on preference pairs. Set train.objective, or choose another."
    if train.patience and not train.best_metric:
        yield "train.patience", "needs train.best_metric, such as loss."
    if train.beta != "auto" and train.objective_spec.beta is None:
        yield "train.beta", "needs train.objective. AdamW's are train.betas."
    if train.gamma != TrainSection().gamma and not train.objective_spec.takes_gamma:
        yield "train.gamma", "is only SimPO's. Remove it, or set train.objective=simpo."
    if recipe.model.quantize and recipe.tune.language == "full":
        yield "model.quantize", "applies to frozen weights, but tune.language is full. Remove one."
