"""Every recipe key, with its type, default and meaning. `docs/recipes.md` lists them from here."""

import os
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field

Precision = Literal["bf16", "fp16", "fp32"]
Part = Literal["language", "projector", "vision"]
Mode = Literal["lora", "full", "frozen"]
ALL_LINEAR = "all-linear"


def expand_home(path: str | Path) -> Path:
    """Unlike `Path.expanduser`, this leaves `~nobody` as it is, for the check of the file to name."""
    return Path(os.path.expanduser(path))  # noqa: PTH111


def _whole_number(value: Any) -> Any:
    """Let `1e4` be an integer."""
    try:
        return float(value) if isinstance(value, str) and "e" in value.lower() else value
    except ValueError:
        return value


def _names(value: Any) -> Any:
    """Let `q_proj,v_proj` be a list."""
    names = [name.strip() for name in value.split(",")] if isinstance(value, str) else value
    return ALL_LINEAR if names in ([ALL_LINEAR], ["all_linear"], ["all"]) else names


Count = Annotated[int, Field(ge=1), BeforeValidator(_whole_number)]
CountOrZero = Annotated[int, Field(ge=0), BeforeValidator(_whole_number)]
Fraction = Annotated[float, Field(ge=0, lt=1)]
Text = Annotated[str, Field(min_length=1)]
Location = Annotated[Path, AfterValidator(expand_home)]
Targets = Annotated[Literal["all-linear"] | Annotated[list[Text], Field(min_length=1)], BeforeValidator(_names)]


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, use_attribute_docstrings=True)


class ModelSection(Section):
    path: Text
    """A hub id or a model folder."""
    dtype: Literal["auto"] | Precision = "auto"
    """`auto`, `bf16`, `fp16` or `fp32`."""
    family: Text | None = None
    """The model's family, for a folder that does not tell: `chatglm2` or `chatglm3`, say."""
    chat_template: Location | None = None
    """A Jinja file that replaces the model's chat format, or gives a base model one."""


class TuneSection(Section):
    language: Mode = "lora"
    """`lora`, `full` or `frozen`: the embedding, the decoder and the output head."""
    projector: Mode = "frozen"
    """The same, for the modules between the vision tower and the decoder."""
    vision: Mode = "frozen"
    """The same, for the vision tower."""

    def mode(self, part: Part) -> Mode:
        return getattr(self, part)


class LoraSection(Section):
    rank: Count = 8
    """The adapter's rank."""
    alpha: Annotated[float, Field(gt=0)] = 32
    """The adapter's output is scaled by alpha / rank."""
    dropout: Fraction = 0.0
    """Dropout on the adapter's input."""
    targets: Targets = "all-linear"
    """`all-linear` (all but the output head), or names of linear layers inside the parts set to `lora`."""
    init_from: Location | None = None
    """A PEFT adapter folder to continue. Its own rank, alpha and targets apply."""


class DataSection(Section):
    train: Location
    """The conversations to train on."""
    eval: Location | None = None
    """The conversations to measure `eval_loss` on."""
    max_length: Count = 4096
    """The most tokens in a conversation, an image's included. Capped at the model's context."""
    packing: bool = True
    """Put several conversations into one forward pass. `false` runs them one at a time."""


class TrainSection(Section):
    epochs: Annotated[float, Field(gt=0)] = 3
    """Passes over the data."""
    steps: Count | None = None
    """Optimizer steps. Wins over `epochs`."""
    batch_size: Count = 16
    """Conversations per optimizer step, over all ranks together."""
    micro_batch_tokens: Literal["auto"] | Count = "auto"
    """The most tokens in one forward pass on one rank. A longer conversation runs alone."""
    learning_rate: Annotated[float, Field(ge=0)] = 1e-4
    """AdamW's peak rate."""
    schedule: Literal["cosine", "linear", "constant"] = "cosine"
    """`cosine` or `linear` decay to zero, or `constant`."""
    warmup_steps: CountOrZero = 0
    """Steps over which the rate rises from zero."""
    weight_decay: Annotated[float, Field(ge=0)] = 0.0
    """AdamW's decay. Biases and norm weights get none."""
    betas: tuple[Fraction, Fraction] = (0.9, 0.999)
    """AdamW's betas."""
    eps: Annotated[float, Field(gt=0)] = 1e-8
    """AdamW's epsilon."""
    max_grad_norm: Annotated[float, Field(ge=0)] = 1.0
    """Gradients are clipped to this norm. 0 turns clipping off."""
    activation_checkpointing: Literal["auto"] | bool = "auto"
    """Recompute each block in the backward pass, to save memory: `auto`, `true` or `false`."""
    eval_every: Count | None = None
    """Steps between evaluations; unset, `output.save_every`. The last step is always evaluated."""
    seed: Annotated[int, Field(ge=0, lt=2**32)] = 0
    """Fixes the order of the data, LoRA's first weights and dropout."""


class OutputSection(Section):
    dir: Location
    """The run folder."""
    save_every: Count = 500
    """Steps between checkpoints. The last step always saves one."""
    keep: Count = 2
    """How many checkpoints to keep."""


class Recipe(Section):
    model: ModelSection
    tune: TuneSection = TuneSection()
    lora: LoraSection = LoraSection()
    data: DataSection
    train: TrainSection = TrainSection()
    deepspeed: Text = "zero3_offload.json"
    """A shipped DeepSpeed file, or your own."""
    output: OutputSection


def recipe_keys() -> dict[str, Any]:
    """Each dotted key with its pydantic field, in the order of a recipe."""
    keys = {}
    for name, field in Recipe.model_fields.items():
        if isinstance(field.annotation, type) and issubclass(field.annotation, Section):
            keys.update({f"{name}.{key}": inner for key, inner in field.annotation.model_fields.items()})
        else:
            keys[name] = field
    return keys
