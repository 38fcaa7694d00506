"""What the rest of the toolkit needs to know about a family of models."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import nn
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.modeling_layers import GradientCheckpointingLayer

from finetune.chat.processor import Processor
from finetune.config.schema import ModelSection, Part
from finetune.data.batch import MicroBatch
from finetune.storage.text import read_json

_NOTHING = "(?!)"


class Stage(NamedTuple):
    """A module on an image's way to the decoder."""

    module: str
    run: Callable[[Any, torch.Tensor, torch.Tensor], torch.Tensor] = lambda module, values, _grids: module(values)


@dataclass(frozen=True)
class Family:
    name: str
    """For a native family, the config's `model_type`."""
    load_config: Callable[[Path], PreTrainedConfig]
    load_processor: Callable[[Path, PreTrainedConfig, ModelSection], Processor]
    """The tokenizer, the template and the handling of images, from the model's folder."""
    construct: Callable[[PreTrainedConfig, torch.dtype], PreTrainedModel]
    """The modules. Their values are read later."""
    hidden_states: Callable[[PreTrainedModel, MicroBatch], torch.Tensor]
    """What goes into the output head, [tokens, width]."""
    enable_packing: Callable[[PreTrainedConfig, int], bool] = lambda _config, _max_length: True
    """Set the config up for packed sequences of up to that length, or return False if the model cannot take them."""
    attention_shape: Callable[[PreTrainedConfig], tuple[int, int, int, int] | None] = lambda _config: None
    """From the text config: the query heads, the KV heads, and the head sizes of the keys and of the values. It is None
    if packed sequences do not go through `attend_within`."""
    parts: Mapping[str, Part] = field(default_factory=dict)
    """By patterns of names, the most specific first. Whatever matches none is the language part."""
    without_gradient: str = _NOTHING
    """A pattern of what no gradient reaches, and so is never trained."""
    gathered_whole: str = _NOTHING
    """A pattern of the modules that do not call each of their children once, and so are gathered with them."""
    encoder_stages: Callable[[PreTrainedConfig], Sequence[Stage]] = lambda _config: ()
    """In order. With the first few replaced by `nn.Identity`, the model takes their output in place of pixels."""
    has_prediction_layers: bool = False
    """The files may hold layers after the last, for multi-token prediction. They only pass through an export."""
    supports_kv_cache: Callable[[PreTrainedModel], bool] = lambda _model: True
    """False if each new token needs the whole sequence again."""
    supports_batched_generation: bool = True
    """False if only one sequence in a pass can have a past, although several can be packed."""
    remote_logits: Callable[[PreTrainedModel, MicroBatch], torch.Tensor] | None = None
    """For code that may do anything after its decoder: [tokens, vocabulary], in place of `hidden_states`."""
    verified: bool = True
    """False for architectures that we know only through transformers, which are checked when a run starts."""

    @property
    def is_known(self) -> bool:
        """Whether we know all that its forward pass does, and so may leave parts of it out."""
        return self.verified and not self.remote_logits

    def part_of(self, name: str) -> Part:
        return next((part for pattern, part in self.parts.items() if re.search(pattern, f"{name}.")), "language")

    def is_trainable(self, name: str) -> bool:
        return not re.search(self.without_gradient, f"{name}.")


def stop_ids(folder: Path, config: PreTrainedConfig, tokenizer_eos: int | None) -> list[int]:
    """The ids at which every server stops: the generation config's, or else the config's, or else the tokenizer's."""
    named = [read_json(folder / "generation_config.json", optional=True).get("eos_token_id")]
    named += [getattr(each, "eos_token_id", None) for each in (config, getattr(config, "text_config", None))]
    found: int | list[int] = next((entry for entry in (*named, tokenizer_eos) if entry not in (None, [])), [])
    return found if isinstance(found, list) else [found]


def find_blocks(model: nn.Module) -> dict[str, nn.Module]:
    """The outermost modules that transformers marks as blocks. They take their hidden states first."""
    modules = dict(model.named_modules())
    marked = [name for name, module in modules.items() if isinstance(module, GradientCheckpointingLayer)]
    # In code from before that mark, they are the members of a list.
    listed = [name for name in modules if isinstance(modules[name.rpartition(".")[0]], nn.ModuleList)]
    blocks: dict[str, nn.Module] = {}
    for name in marked or listed:
        if not name.startswith(tuple(f"{block}." for block in blocks)):
            blocks[name] = modules[name]
    return blocks
