"""Exports a checkpoint as a PEFT adapter, or as a whole model in the layout of the base model's files.

No model is built. One process reads, merges and writes one tensor at a time, so an export needs little memory.
`merge.py` merges LoRA into the base weights, and `whole_model.py` gives the result the form in which it is stored.
"""

import json
import re
import shutil
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path

import torch

from finetune import __version__
from finetune.checkpoint.manifest import MANIFEST, Adapter, Manifest
from finetune.checkpoint.merge import TunedWeights
from finetune.checkpoint.shards import Checkpoint
from finetune.checkpoint.whole_model import InDtype, LikeBase
from finetune.config.recipe import to_yaml
from finetune.config.schema import Precision
from finetune.distributed.precision import DTYPES
from finetune.errors import FinetuneError, UserError, explain_read_errors
from finetune.models.adapter import LORA_TENSOR, NO_TARGETS, PEFT_PREFIX
from finetune.models.locate import TEMPLATE_FOLDER, WEIGHT_SUFFIXES, is_own_file, model_folder, weight_files
from finetune.models.weights import StoredWeights
from finetune.storage.digests import file_digest
from finetune.storage.durable import explain_write_errors, sole_writer, staged_folder
from finetune.storage.tensors import SafetensorsFile, TensorSpec, read_whole, write_safetensors

_INDEX = "model.safetensors.index.json"


def write_result(
    checkpoint: Checkpoint,
    out: Path,
    warn: Callable[[str], None],
    *,
    merge: bool = False,
    precision: Precision | None = None,
    base_path: str | None = None,
    overwrite: bool = True,
) -> None:
    """Export a checkpoint to the folder `out`, atomically and with a model card.

    The result is an adapter, or a whole model if `merge` is set or the run used no LoRA. A whole model is stored as
    its base is, or as plain weights in `precision`. `base_path` says where the base model is now, if it has moved.
    Without `overwrite`, `out` must be new or empty. `warn` is told of each file that is left out because it is not the
    base model's own, and of what rounding to FP8 has left of the update.
    """
    identity = checkpoint.manifest.identity
    base_path = base_path or identity.base.path
    adapter = None if merge else identity.adapter
    if adapter and precision:
        raise UserError("--dtype is for a whole model, and this run gives an adapter. Add --merge, or remove --dtype.")
    # A plain adapter needs no base weights. But it names its base, so a new path is checked all the same.
    needs_base = not adapter or adapter.config.get("modules_to_save") or base_path != identity.base.path
    base = _open_base(checkpoint, base_path) if needs_base else None
    rounding = None
    with sole_writer(out), staged_folder(out, overwrite=overwrite) as staged:
        if not overwrite:
            # Another export may have finished since the caller looked.
            require_empty(out)
        if adapter:
            _write_adapter(checkpoint, adapter, base_path, base, staged)
        elif base:
            tuned = TunedWeights(checkpoint, base)
            tensors = InDtype(tuned, base, DTYPES[precision]) if precision else LikeBase(tuned, base)
            _write_model(tensors, base, staged)
            _copy_other_files(base, staged, warn)
            if isinstance(tensors, InDtype):
                config = json.dumps(tensors.config(), indent=2, ensure_ascii=False)
                (staged / "config.json").write_text(config + "\n", encoding="utf-8")
            else:
                rounding = tensors.survival().describe(has_adapter=identity.adapter is not None)
        if identity.base.chat_template:
            # transformers and the servers read this file ahead of a template in tokenizer_config.json.
            (staged / "chat_template.jinja").write_text(identity.base.chat_template, encoding="utf-8")
        card = _model_card(checkpoint.manifest, base_path, rounding, is_adapter=adapter is not None)
        (staged / "README.md").write_text(card, encoding="utf-8")
    if rounding:
        warn(rounding)


def effort_reminder(manifest: Manifest) -> str | None:
    """Say which reasoning effort the run was trained with, if it set one. An export's files do not record it."""
    if not (effort := manifest.recipe.get("model", {}).get("reasoning_effort")):
        return None
    return (
        f"It was trained with the reasoning effort {json.dumps(effort)}. Ask for that when you use it: "
        "`model.reasoning_effort` in glm-finetune, or the chat template's `reasoning_effort` in a server."
    )


def require_empty(out: Path) -> None:
    """Raise `UserError` unless `out` is an empty folder, or does not exist."""
    with explain_write_errors(out):
        if out.exists() and (not out.is_dir() or any(out.iterdir())):
            raise UserError(f"--out: {out} is not an empty folder, and an export never overwrites. Name another.")


@explain_read_errors("the base model")
def _open_base(checkpoint: Checkpoint, path: str) -> StoredWeights:
    """Open the base model's weights, and check that they are the ones that the run started from."""
    if Path(path).is_absolute() and not Path(path).is_dir():
        raise UserError(f"The base model is no longer at {path}. Give its new folder with --base.")
    folder = model_folder(path)
    base = StoredWeights(folder, weight_files(path, folder))
    if base.fingerprint != checkpoint.manifest.identity.base.fingerprint:
        raise UserError(
            f"{path} is not the model that {checkpoint.folder / MANIFEST} was trained from: its weights or its config "
            "differ. Give the right one with --base."
        )
    return base


def _write_adapter(
    checkpoint: Checkpoint, adapter: Adapter, base_path: str, base: StoredWeights | None, out: Path
) -> None:
    """Write the adapter in peft's format. `base` is needed only if the adapter has `modules_to_save`."""
    config = adapter.config | {"base_model_name_or_path": base_path, "inference_mode": True}
    saved = tuple(f"{module}." for module in adapter.config.get("modules_to_save") or ())
    # peft puts no LoRA inside a saved module, so any that was trained there goes into that module's weights.
    lora_names = filter(LORA_TENSOR.fullmatch, checkpoint.specs)
    specs = {name: checkpoint.specs[name] for name in lora_names if not name.startswith(saved)}
    if base and adapter.saved:
        tuned = TunedWeights(checkpoint, base)
        dtype = next(dtype for name, dtype in DTYPES.items() if name == checkpoint.manifest.progress.precision)
        if not specs:
            config["target_modules"] = NO_TARGETS
        specs |= {name: tuned.spec_in_model(own, dtype) for name, own in adapter.saved.items()}
    tensors = (
        tuned.in_model(adapter.saved[name], spec) if name in adapter.saved else read_whole(checkpoint, name)
        for name, spec in specs.items()
    )
    peft_specs = {PEFT_PREFIX + name: spec for name, spec in specs.items()}
    _write_checked(out / "adapter_model.safetensors", peft_specs, tensors)
    (out / "adapter_config.json").write_text(json.dumps(config, indent=2) + "\n", encoding="utf-8")


def _write_model(tensors: LikeBase | InDtype, base: StoredWeights, out: Path) -> None:
    """Write the tuned weights in the base model's shards."""
    shards = [specs for shard in base.shards if (specs := tensors.specs_in(shard.specs))]
    weight_map: dict[str, str] = {}
    for number, specs in enumerate(shards, 1):
        file_name = f"model-{number:05}-of-{len(shards):05}.safetensors"
        _write_checked(out / file_name, specs, map(tensors.tensor, specs))
        weight_map |= dict.fromkeys(specs, file_name)
    total_size = sum(spec.nbytes for specs in shards for spec in specs.values())
    index = {"metadata": {"total_size": total_size}, "weight_map": weight_map}
    (out / _INDEX).write_text(json.dumps(index, indent=2, sort_keys=True) + "\n", encoding="utf-8")


def _copy_other_files(base: StoredWeights, out: Path, warn: Callable[[str], None]) -> None:
    """Copy the base model's config, tokenizer and the like. An export gets shared, so no link may add a stray file."""
    weights = [shard.path for shard in base.shards]
    for file in sorted((*base.folder.iterdir(), *base.folder.glob(f"{TEMPLATE_FOLDER}/*"))):
        is_weights = Path(file.name.removesuffix(".index.json")).suffix in WEIGHT_SUFFIXES
        if is_weights or file.name.startswith(".") or file.name == "README.md" or not file.is_file():
            continue
        if not is_own_file(file, base.folder, weights):
            warn(
                f"{file} is left out: it leads to {file.resolve()}, which is not one of the model's own files. "
                "If the model needs it, copy it into the result."
            )
            continue
        with explain_read_errors(file):
            digest = file_digest(file)
        copy = out / file.relative_to(base.folder)
        copy.parent.mkdir(exist_ok=True)
        shutil.copyfile(file, copy)
        _expect(file_digest(copy) == digest, copy)


def _write_checked(path: Path, specs: Mapping[str, TensorSpec], tensors: Iterable[torch.Tensor]) -> None:
    """Write a safetensors file, and then read it back to check its header and its checksum."""
    sha256 = write_safetensors(path, specs, tensors)
    _expect(file_digest(path) == sha256 and SafetensorsFile(path).specs == specs, path)


def _expect(is_intact: bool, path: Path) -> None:
    if not is_intact:
        raise FinetuneError(f"{path.name} does not read back as it was written. Check the disk, and try again.")


def _model_card(manifest: Manifest, base_path: str, rounding: str | None, *, is_adapter: bool) -> str:
    """Return the text of the export's `README.md`. `rounding` says what FP8 has kept of the update."""
    progress = manifest.progress
    header: dict[str, object] = {"library_name": "peft" if is_adapter else "transformers", "tags": ["glm-finetune"]}
    # The Hub rejects a model card whose base_model is a local path.
    if not Path(base_path).is_absolute():
        header["base_model"] = base_path
    return (
        f"---\n{to_yaml(header)}---\n\n# {'LoRA adapter' if is_adapter else 'Fine-tuned model'}\n\n"
        f"Trained with glm-finetune {__version__}, to step {progress.step} of {progress.schedule.total_steps}. "
        "The base model's licence applies.\n"
        + (f"\n{reminder}\n" if (reminder := effort_reminder(manifest)) else "")
        + (f"\n## FP8 rounding\n\n{rounding}\n" if rounding else "")
        + _code_section("Base model", f"{base_path}\n", "text")
        + _code_section("Final metrics", to_yaml(progress.metrics), "yaml")
        + _code_section("Recipe", to_yaml(manifest.recipe), "yaml")
    )


def _code_section(title: str, text: str, language: str) -> str:
    """Return a Markdown heading with a code block, whose fence is longer than any run of backticks in the text."""
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
    return f"\n## {title}\n\n{fence}{language}\n{text}{fence}\n"
