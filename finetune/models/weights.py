"""A model's stored weights, and how their names map on to the model's."""

import hashlib
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

import torch
from transformers import PreTrainedModel

from finetune.errors import UserError, listing
from finetune.models.experts import FusedExperts, piece_of
from finetune.storage.digests import json_digest
from finetune.storage.tensors import TensorSource, TensorSpec, open_tensor_file, raw_bytes
from finetune.storage.text import read_json

if TYPE_CHECKING:
    from transformers import PreTrainedModel

_WINDOWS, _WINDOW = 8, 8192
# Buffers that older releases of transformers saved, and newer ones compute.
_OBSOLETE = (r"rotary_emb\.inv_freq$", r"(^|\.)position_ids$", r"\.(attn|attention)\.(masked_)?bias$")
_NOT_IDENTITY = ("_name_or_path", "transformers_version", "auto_map", "use_cache")


class StoredWeights:
    """The tensors of all shards, under the names that the files give them."""

    def __init__(self, folder: Path, paths: Sequence[Path]) -> None:
        self.folder = folder
        self.shards = [open_tensor_file(path) for path in paths]
        self._shard_of = {name: shard for shard in self.shards for name in shard.specs}
        self.specs = {name: shard.specs[name] for name, shard in self._shard_of.items()}

    def read(self, name: str, start: int, stop: int) -> torch.Tensor:
        return self._shard_of[name].read(name, start, stop)

    def view(self, name: str, start: int, stop: int) -> torch.Tensor:
        return self._shard_of[name].view(name, start, stop)

    @property
    def dtype(self) -> torch.dtype:
        return max(self.specs.values(), key=lambda spec: spec.numel).dtype

    @cached_property
    def fingerprint(self) -> str:
        """Of the config and the weights, whatever the folder, the sharding or the file format."""
        config = {
            key: value for key, value in read_json(self.folder / "config.json").items() if key not in _NOT_IDENTITY
        }
        return json_digest([config, {name: sample_digest(self, name) for name in self.specs}])


def sample_digest(source: TensorSource, name: str) -> str:
    """Of all of a small tensor, and of evenly spaced windows of a large one: any tuning or merge changes those."""
    spec = source.specs[name]
    digest = hashlib.sha256(f"{spec.shape}{spec.dtype}".encode())
    if spec.numel <= _WINDOWS * _WINDOW:
        digest.update(raw_bytes(source.read(name, 0, spec.numel)))
    else:
        # A large model has tens of thousands of experts' matrices.
        for window in range(1 if piece_of(name) else _WINDOWS):
            start = (spec.numel - _WINDOW) * window // (_WINDOWS - 1)
            digest.update(raw_bytes(source.read(name, start, start + _WINDOW)))
    return digest.hexdigest()


class ModelWeights:
    """Stored weights under the model's own names. Making one checks that each tensor has its place and shape."""

    def __init__(self, stored: StoredWeights, meta_model: "PreTrainedModel", extra_layer: int | None = None) -> None:
        """A stored layer with the index `extra_layer` is passed over."""
        self.stored = stored
        self.parameters = sum(parameter.numel() for parameter in meta_model.parameters())
        tensors = meta_model.state_dict(keep_vars=True)
        self._fused = fused = FusedExperts(stored, kept_apart=tensors)
        unused = [*_OBSOLETE, *(meta_model._keys_to_ignore_on_load_unexpected or ())]
        unused += [rf"\.layers\.{extra_layer}\."] * (extra_layer is not None)
        # Tied weights are one tensor with several names, of which the first is the one that we use.
        first_names: dict[int, str] = {}
        own_name = {name: first_names.setdefault(id(tensor), name) for name, tensor in tensors.items()}
        found = defaultdict(list)
        problems = []
        for stored_name, name in _model_names(list(fused.specs), meta_model).items():
            if name in tensors:
                found[own_name[name]].append(stored_name)
                if (shape := fused.specs[stored_name].shape) != tuple(tensors[name].shape):
                    problems.append(f"{stored_name} has the shape {list(shape)}, not {list(tensors[name].shape)}")
            elif not _matches(name, unused):
                problems.append(f"{stored_name} is unexpected")
        buffers = dict(meta_model.named_buffers())
        for name in first_names.values():
            if name not in found and not (
                name in buffers and _matches(name, meta_model._keys_to_ignore_on_load_missing)
            ):
                problems.append(f"{name} is missing")
            elif len(found.get(name, ())) > 1 and len({sample_digest(stored, copy) for copy in found[name]}) > 1:
                problems.append(f"{' and '.join(found[name])} differ, but tie_word_embeddings is true")
        if problems:
            is_own_code = type(meta_model).__module__.startswith("transformers_modules")
            raise UserError(
                f"The weights in {stored.folder} do not match its config.json:\n{listing(problems)}\n"
                "Fetch or copy the model again, with the config that belongs to it."
                + " Each parameter that your own code adds must be in the files too."
                * is_own_code
            )
        self.own_names: Mapping[str, str] = {name: own for name, own in own_name.items() if own in found}
        self.stored_as: Mapping[str, list[str]] = dict(found)
        self.specs: Mapping[str, TensorSpec] = {name: fused.specs[names[0]] for name, names in found.items()}

    def read(self, name: str, start: int, stop: int) -> torch.Tensor:
        return self._fused.read(self.stored_as[name][0], start, stop)

    def view_whole(self, name: str) -> torch.Tensor:
        """Return a tensor in its own shape, on the file's own pages. Never write to it."""
        return self.view(name, 0, self.specs[name].numel).view(self.specs[name].shape)

    def can_view(self, name: str, dtype: torch.dtype) -> bool:
        """Experts are stored apart, and have to be copied."""
        return self.stored_as[name][0] in self.stored.specs and self.specs[name].dtype == dtype

    def view(self, name: str, start: int, stop: int) -> torch.Tensor:
        """On the files' own pages, and so never to be written to."""
        return self.stored.view(self.stored_as[name][0], start, stop)


def _model_names(stored_names: Sequence[str], meta_model: "PreTrainedModel") -> dict[str, str]:
    """Apply the renamings that `from_pretrained` would."""
    from transformers.conversion_mapping import get_model_conversion_mapping
    from transformers.core_model_loading import WeightRenaming, rename_source_key

    renamings = [rule for rule in get_model_conversion_mapping(meta_model) if isinstance(rule, WeightRenaming)]
    tensors = meta_model.state_dict()
    return {
        name: name
        if name in tensors
        else rename_source_key(name, renamings, [], meta_model.base_model_prefix, tensors)[0]
        for name in stored_names
    }


def _matches(name: str, patterns: Sequence[str] | None) -> bool:
    return any(re.search(pattern, name) for pattern in patterns or ())


def plain_name(name: str) -> str:
    """A tensor's name without what peft adds in memory: as in the base's files, or in an adapter's."""
    if ".lora_" in name:
        # Adapters on two parameters of one module wrap each other, and `base_layer` tells them apart.
        return name.replace(".default.", ".")
    return ".".join(word for word in name.split(".") if word != "base_layer")
