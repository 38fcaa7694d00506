"""Exports a checkpoint as a PEFT adapter, or as a whole model in the layout of the base model's files.

No model is built. One process reads, merges and writes one tensor at a time, so an export needs little memory.
`TunedWeights` is where LoRA is merged into the base weights.
"""

import json
import re
import shutil
from collections.abc import Callable, Iterable, Mapping
from functools import lru_cache
from pathlib import Path

import torch

from finetune import __version__
from finetune.checkpoint.manifest import MANIFEST, Adapter, Manifest
from finetune.checkpoint.shards import Checkpoint
from finetune.config.recipe import to_yaml
from finetune.distributed.precision import DTYPES
from finetune.errors import FinetuneError, UserError, explain_read_errors
from finetune.models.adapter import LORA_TENSOR, NO_TARGETS, PEFT_PREFIX
from finetune.models.experts import FusedExperts, Piece, convolution_piece_of, piece_of
from finetune.models.locate import TEMPLATE_FOLDER, WEIGHT_SUFFIXES, is_own_file, model_folder, weight_files
from finetune.models.weights import StoredWeights
from finetune.storage.digests import file_digest
from finetune.storage.durable import explain_write_errors, sole_writer, staged_folder
from finetune.storage.tensors import SafetensorsFile, TensorSpec, read_whole, scratch_tensor, write_safetensors

_INDEX = "model.safetensors.index.json"
# How many elements of a tensor are held in fp32 at once while it is merged.
_CHUNK_ELEMENTS = 1 << 22


def write_result(
    checkpoint: Checkpoint,
    out: Path,
    warn: Callable[[str], None],
    *,
    merge: bool = False,
    base_path: str | None = None,
    overwrite: bool = True,
) -> None:
    """Export a checkpoint to the folder `out`, atomically and with a model card.

    The result is an adapter, or a whole model if `merge` is set or the run used no LoRA. `base_path` says where the
    base model is now, if it has moved. Without `overwrite`, `out` must be new or empty. `warn` is told of
    each file that is left out because it is not the base model's own.
    """
    identity = checkpoint.manifest.identity
    base_path = base_path or identity.base.path
    adapter = None if merge else identity.adapter
    # A plain adapter needs no base weights. But it names its base, so a new path is checked all the same.
    needs_base = not adapter or adapter.config.get("modules_to_save") or base_path != identity.base.path
    base = _open_base(checkpoint, base_path) if needs_base else None
    with sole_writer(out), staged_folder(out, overwrite=overwrite) as staged:
        if not overwrite:
            # Another export may have finished since the caller looked.
            require_empty(out)
        if adapter:
            _write_adapter(checkpoint, adapter, base_path, base, staged)
        elif base:
            _write_model(checkpoint, base, staged)
            _copy_other_files(base, staged, warn)
        if identity.base.chat_template:
            # transformers and the servers read this file ahead of a template in tokenizer_config.json.
            (staged / "chat_template.jinja").write_text(identity.base.chat_template, encoding="utf-8")
        card = _model_card(checkpoint.manifest, base_path, is_adapter=adapter is not None)
        (staged / "README.md").write_text(card, encoding="utf-8")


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


def _write_model(checkpoint: Checkpoint, base: StoredWeights, out: Path) -> None:
    """Write the tuned weights with the base model's names, dtypes and shards."""
    tuned = TunedWeights(checkpoint, base)
    weight_map: dict[str, str] = {}
    for number, shard in enumerate(base.shards, 1):
        file_name = f"model-{number:05}-of-{len(base.shards):05}.safetensors"
        # The widest dtype comes first, as in the safetensors library, so that every tensor is aligned.
        specs = dict(sorted(shard.specs.items(), key=lambda item: -item[1].dtype.itemsize))
        _write_checked(out / file_name, specs, (tuned.tensor(name, spec.dtype) for name, spec in specs.items()))
        weight_map |= dict.fromkeys(specs, file_name)
    index = {"metadata": {"total_size": sum(spec.nbytes for spec in base.specs.values())}, "weight_map": weight_map}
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


def _model_card(manifest: Manifest, base_path: str, *, is_adapter: bool) -> str:
    """Return the text of the export's `README.md`."""
    progress = manifest.progress
    header: dict[str, object] = {"library_name": "peft" if is_adapter else "transformers", "tags": ["glm-finetune"]}
    # The Hub rejects a model card whose base_model is a local path.
    if not Path(base_path).is_absolute():
        header["base_model"] = base_path
    return (
        f"---\n{to_yaml(header)}---\n\n# {'LoRA adapter' if is_adapter else 'Fine-tuned model'}\n\n"
        f"Trained with glm-finetune {__version__}, to step {progress.step} of {progress.schedule.total_steps}. "
        "The base model's licence applies.\n"
        + _code_section("Base model", f"{base_path}\n", "text")
        + _code_section("Final metrics", to_yaml(progress.metrics), "yaml")
        + _code_section("Recipe", to_yaml(manifest.recipe), "yaml")
    )


def _code_section(title: str, text: str, language: str) -> str:
    """Return a Markdown heading with a code block, whose fence is longer than any run of backticks in the text."""
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
    return f"\n## {title}\n\n{fence}{language}\n{text}{fence}\n"


class TunedWeights:
    """The base model's tensors with a checkpoint applied: trained tensors replace them, and LoRA is merged into them.

    A tensor has a stored name, in the base model's files, and a model name, which the checkpoint uses. They differ
    where transformers renames a tensor, and where it fuses the experts' matrices into one [experts, out, in] tensor.
    """

    def __init__(self, checkpoint: Checkpoint, base: StoredWeights) -> None:
        identity = checkpoint.manifest.identity
        self._checkpoint, self._base = checkpoint, base
        self._adapter, self._stored_as = identity.adapter, identity.base.stored_as
        self._model_names = {stored: name for name, names in self._stored_as.items() for stored in names}
        self._fused = FusedExperts(base, kept_apart=checkpoint.specs)
        # This maps the model name of each adapted tensor to the module of its LoRA layer.
        self._adapted = {self._adapter.weight_of(each): each for each in self._adapter.scales} if self._adapter else {}
        self._changed = checkpoint.specs.keys() | self._adapted.keys()

    def spec_in_model(self, name: str, dtype: torch.dtype) -> TensorSpec:
        """Return the spec to export a tensor in. An unchanged one, such as a router's bias, keeps its own dtype."""
        spec = self._fused.specs[self._stored_as.get(name, [name])[0]]
        return TensorSpec(spec.shape, dtype) if name in self._changed else spec

    def in_model(self, name: str, spec: TensorSpec) -> torch.Tensor:
        """Return a tuned tensor by its model name, so with the experts fused."""
        stored_names = self._fused.stored_names(self._stored_as.get(name, [name])[0])
        pieces = [self.tensor(stored, spec.dtype) for stored in stored_names]
        return torch.cat(pieces).view(spec.shape) if len(pieces) > 1 else pieces[0]

    def tensor(self, stored_name: str, dtype: torch.dtype) -> torch.Tensor:
        """Return a tuned tensor by its stored name, in its stored shape."""
        if (name := self._model_names.get(stored_name, stored_name)) in self._changed:
            return self._merge(stored_name, name, None, dtype)
        # The stored tensor may be one piece of a fused tensor that has changed.
        piece = piece_of(stored_name) or convolution_piece_of(stored_name)
        if piece and (name := self._model_names.get(piece.fused, piece.fused)) in self._changed:
            return self._merge(stored_name, name, piece, dtype)
        return read_whole(self._base, stored_name).to(dtype)

    def _merge(self, stored_name: str, name: str, piece: Piece | None, dtype: torch.dtype) -> torch.Tensor:
        """Compute W + scale * B @ A in fp32, a few rows at a time, and round it to `dtype` once.

        W is the checkpoint's tensor if it was trained in full, and otherwise the base model's.
        """
        spec, is_trained = self._base.specs[stored_name], name in self._checkpoint.specs
        read, key = (self._checkpoint.read, name) if is_trained else (self._base.read, stored_name)
        offset = (piece.expert * piece.blocks + piece.block) * spec.numel if piece and is_trained else 0
        result = scratch_tensor(spec.shape, dtype)
        width = spec.shape[-1] if spec.shape else 1
        # A file that stores the experts fused has one matrix for each of them.
        matrices = result.view(spec.shape[0] if len(spec.shape) == 3 and name in self._adapted else 1, -1, width)
        for index, matrix in enumerate(matrices):
            factors = self._lora_factors(name, piece, index) if name in self._adapted else None
            for start in range(0, len(matrix), count := max(_CHUNK_ELEMENTS // width, 1)):
                stop, first = min(start + count, len(matrix)), offset + index * matrix.numel()
                chunk = scratch_tensor([stop - start, width], torch.float32)
                chunk.view(-1).copy_(read(key, first + start * width, first + stop * width))
                matrix[start:stop] = chunk.addmm_(factors[0][start:stop], factors[1]) if factors else chunk
        return result

    def _lora_factors(self, name: str, piece: Piece | None, index: int) -> tuple[torch.Tensor, torch.Tensor]:
        """Return two matrices, [rows, rank] and [rank, columns], whose product LoRA adds to one stored matrix.

        For fused experts, that matrix is the `piece`, or without one the whole matrix of the expert at `index`.
        """
        assert self._adapter
        module, expert = self._adapted[name], piece.expert if piece else index
        (a, b), scale = self._lora_weights(module), self._adapter.scales[module]
        if adapted := self._adapter.parameters.get(module):
            # peft groups the rows of A by expert, and interleaves the experts in the columns of B.
            a, b = a.chunk(adapted.experts)[expert], b[:, expert :: adapted.experts]
        left, right = (a.T * scale, b.T) if module in self._adapter.transposed else (b * scale, a)
        return left.chunk(piece.blocks)[piece.block] if piece else left, right

    # This is cached because every expert of a layer takes its factors from the same two tensors.
    @lru_cache(maxsize=2)  # noqa: B019
    def _lora_weights(self, module: str) -> list[torch.Tensor]:
        return [read_whole(self._checkpoint, f"{module}.lora_{side}.weight") for side in "AB"]
