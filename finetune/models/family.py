"""What the rest of the toolkit needs to know about a family of models."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path

import torch
from transformers import PreTrainedConfig, PreTrainedModel

from finetune.chat.codec import ChatCodec
from finetune.config.schema import Part
from finetune.data.batches import Batch
from finetune.storage.text import read_json


@dataclass(frozen=True)
class Family:
    name: str
    load_config: Callable[[Path], PreTrainedConfig]
    load_codec: Callable[[Path, PreTrainedConfig, str | None], ChatCodec]
    """From the folder, the config and the user's own chat template, if any."""
    construct: Callable[[PreTrainedConfig, torch.dtype], PreTrainedModel]
    hidden_states: Callable[[PreTrainedModel, Batch], torch.Tensor]
    """What goes into the output head, [tokens, width]."""
    enable_packing: Callable[[PreTrainedConfig, int], bool] = lambda _config, _max_length: True
    """Set the config up for packed sequences of up to that length, or return False if the model cannot take them."""
    parts: Mapping[str, Part] = field(default_factory=dict)
    """Module prefixes, the most specific first. Whatever matches none is the language part."""
    verified: bool = True
    """False for architectures that we know only through transformers, which are checked when a run starts."""

    def part_of(self, name: str) -> Part:
        return next((part for prefix, part in self.parts.items() if f"{name}.".startswith(f"{prefix}.")), "language")


def stop_ids(folder: Path, config: PreTrainedConfig, tokenizer_eos: int | None) -> list[int]:
    """The ids at which a server stops: the generation config's, the config's and the tokenizer's."""
    generation = read_json(folder / "generation_config.json", optional=True)
    named = (generation.get("eos_token_id"), getattr(config, "eos_token_id", None), tokenizer_eos)
    ids = [token for entry in named if entry is not None for token in (entry if isinstance(entry, list) else [entry])]
    return list(dict.fromkeys(ids))
