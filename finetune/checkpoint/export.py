"""From a checkpoint to a PEFT adapter, or to a model in the base's own layout. One process, one tensor at a time."""

import json
import re
import shutil
from collections.abc import Iterable, Mapping
from pathlib import Path

import torch

from finetune import __version__
from finetune.checkpoint.manifest import MANIFEST, Adapter, Manifest
from finetune.checkpoint.merge import TunedWeights
from finetune.checkpoint.shards import Checkpoint
from finetune.config.recipe import to_yaml
from finetune.distributed.precision import DTYPES
from finetune.errors import FinetuneError, UserError
from finetune.models.adapter import LORA_TENSOR, NO_TARGETS, PEFT_PREFIX
from finetune.models.locate import TEMPLATE_FOLDER, WEIGHT_SUFFIXES, model_folder, weight_files
from finetune.models.weights import StoredWeights
from finetune.storage.digests import file_digest
from finetune.storage.durable import staged_folder
from finetune.storage.tensors import SafetensorsFile, TensorSpec, read_whole, write_safetensors

_INDEX = "model.safetensors.index.json"


def write_result(checkpoint: Checkpoint, out: Path, *, merge: bool = False, base_path: str | None = None) -> None:
    """Write an adapter, or a model if `merge` is set or no part used LoRA. `base_path` is where the base is now."""
    identity = checkpoint.manifest.identity
    base_path = base_path or identity.base.path
    adapter = None if merge else identity.adapter
    # A plain adapter needs nothing of the base, but must not come to name one that was never checked.
    needs_base = not adapter or adapter.config.get("modules_to_save") or base_path != identity.base.path
    base = _open_base(checkpoint, base_path) if needs_base else None
    with staged_folder(out) as staged:
        if adapter:
            _write_adapter(checkpoint, adapter, base_path, base, staged)
        elif base:
            _write_model(checkpoint, base, staged)
        if identity.base.chat_template:
            # transformers and the servers read this file ahead of a template in tokenizer_config.json.
            (staged / "chat_template.jinja").write_text(identity.base.chat_template, encoding="utf-8")
        card = model_card(checkpoint.manifest, base_path, is_adapter=adapter is not None)
        (staged / "README.md").write_text(card, encoding="utf-8")


def _open_base(checkpoint: Checkpoint, path: str) -> StoredWeights:
    if Path(path).is_absolute() and not Path(path).is_dir():
        raise UserError(f"The base model is not at {path}. Say where it is with --base.")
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
    config = adapter.config | {"base_model_name_or_path": base_path, "inference_mode": True}
    saved = tuple(f"{module}." for module in adapter.config.get("modules_to_save") or ())
    # peft puts no LoRA inside a saved module, so any that was trained there goes into that module's weights.
    specs = {
        name: spec
        for name, spec in checkpoint.specs.items()
        if LORA_TENSOR.fullmatch(name) and not name.startswith(saved)
    }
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
    _write_checked(
        out / "adapter_model.safetensors", {PEFT_PREFIX + name: spec for name, spec in specs.items()}, tensors
    )
    (out / "adapter_config.json").write_text(json.dumps(config, indent=2) + "\n", encoding="utf-8")


def _write_model(checkpoint: Checkpoint, base: StoredWeights, out: Path) -> None:
    tuned = TunedWeights(checkpoint, base)
    weight_map: dict[str, str] = {}
    for number, shard in enumerate(base.shards, 1):
        file_name = f"model-{number:05}-of-{len(base.shards):05}.safetensors"
        # Widest first, as the safetensors library orders them, so that every tensor is aligned.
        specs = dict(sorted(shard.specs.items(), key=lambda item: -item[1].dtype.itemsize))
        _write_checked(out / file_name, specs, (tuned.tensor(name, spec.dtype) for name, spec in specs.items()))
        weight_map |= dict.fromkeys(specs, file_name)
    index = {"metadata": {"total_size": sum(spec.nbytes for spec in base.specs.values())}, "weight_map": weight_map}
    (out / _INDEX).write_text(json.dumps(index, indent=2, sort_keys=True) + "\n", encoding="utf-8")
    for file in (*base.folder.iterdir(), *base.folder.glob(f"{TEMPLATE_FOLDER}/*")):
        is_weights = Path(file.name.removesuffix(".index.json")).suffix in WEIGHT_SUFFIXES
        if file.is_file() and not is_weights and not file.name.startswith(".") and file.name != "README.md":
            copy = out / file.relative_to(base.folder)
            copy.parent.mkdir(exist_ok=True)
            shutil.copyfile(file, copy)
            _expect(file_digest(copy) == file_digest(file), copy)


def _write_checked(path: Path, specs: Mapping[str, TensorSpec], tensors: Iterable[torch.Tensor]) -> None:
    """Write a file, then read it back: the library must accept it, and its bytes must be the ones we sent."""
    sha256 = write_safetensors(path, specs, tensors)
    _expect(file_digest(path) == sha256 and SafetensorsFile(path).specs == specs, path)


def _expect(read_back_rightly: bool, path: Path) -> None:
    if not read_back_rightly:
        raise FinetuneError(
            f"{path.name} does not read back as it was written. Check the disk, and repeat the command."
        )


def model_card(manifest: Manifest, base_path: str, *, is_adapter: bool) -> str:
    progress = manifest.progress
    header: dict[str, object] = {"library_name": "peft" if is_adapter else "transformers", "tags": ["glm-finetune"]}
    # The hub rejects a card whose base_model is a local path.
    if not Path(base_path).is_absolute():
        header["base_model"] = base_path
    return "\n\n".join(
        [
            f"---\n{to_yaml(header)}---",
            "# LoRA adapter" if is_adapter else "# Fine-tuned model",
            f"Trained with glm-finetune {__version__}, to step {progress.step} of {progress.schedule.total_steps}. "
            "The base model's licence applies.",
            "## Base model",
            _fenced(f"{base_path}\n", "text"),
            "## Final metrics",
            _fenced(to_yaml(progress.metrics), "yaml"),
            "## Recipe",
            _fenced(to_yaml(manifest.recipe), "yaml") + "\n",
        ]
    )


def _fenced(text: str, language: str) -> str:
    """A code block that no backticks in users' paths can end early."""
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
    return f"{fence}{language}\n{text}{fence}"
