"""Every recipe key, with its type, default and meaning. `docs/recipes.md` lists them from here."""

import os
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, get_args

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, model_validator

from finetune.config.objectives import OBJECTIVES, ObjectiveSpec

Precision = Literal["bf16", "fp16", "fp32"]
Part = Literal["language", "projector", "vision", "router"]
Thinking = bool | Literal["mixed"]
Quantization = Literal["int8", "nf4"]
Mode = Literal["lora", "full", "frozen"]
Tracker = Literal["tensorboard", "wandb", "swanlab"]
TokenMetric = Literal["loss", "perplexity", "token_accuracy"]
ReplyMetric = Literal["exact_match", "rouge1", "rouge2", "rouge_l", "bleu", "tool_call_accuracy", "stopped"]
PairMetric = Literal["reward_margin", "reward_accuracy"]
ALL_LINEAR = "all-linear"
MAX_NEW_TOKENS = 512
Column = Literal[
    "messages", "prompt", "input", "response", "system", "history", "tools", "images", "reasoning", "text", "role",
    "content", "chosen", "rejected",
]  # fmt: skip
Role = Literal["system", "user", "assistant", "observation"]
_COLUMN_ALIASES = {"instruction": "prompt", "output": "response", "conversations": "messages", "image": "images"}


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


def _metric_name(value: Any) -> Any:
    """Let `eval_loss` be `loss`, and `ROUGE-L` be `rouge_l`."""
    if not isinstance(value, str):
        return value
    name = value.strip().lower().replace("-", "_").removeprefix("eval_")
    return {"rougel": "rouge_l", "rouge_1": "rouge1", "rouge_2": "rouge2"}.get(name, name)


def _keywords(annotation: Any) -> list[str]:
    return [word for part in get_args(annotation) for word in ([part] if isinstance(part, str) else _keywords(part))]


def _usual_columns(value: Any) -> Any:
    """Let `instruction` be `prompt`."""
    return {_COLUMN_ALIASES.get(key, key): name for key, name in value.items()} if isinstance(value, dict) else value


def _text_encoding(name: str) -> str:
    try:
        "a".encode(name)
    except (LookupError, ValueError) as error:
        raise ValueError("an encoding such as 'utf-8', 'gb18030', 'big5' or 'cp1252'") from error
    return name


def _delimiter(text: str) -> str:
    character = {"tab": "\t", "\\t": "\t"}.get(text, text)
    if len(character) != 1 or character in '"\r\n ':
        raise ValueError("one character, or 'tab'")
    return character


def _source_list(value: Any) -> Any:
    """Let one source be a list, and a path be a source."""
    items = value if isinstance(value, list | tuple) else [value]
    return [item if isinstance(item, dict | Source) else {"path": item} for item in items]


Count = Annotated[int, Field(ge=1), BeforeValidator(_whole_number)]
CountOrZero = Annotated[int, Field(ge=0), BeforeValidator(_whole_number)]
Fraction = Annotated[float, Field(ge=0, lt=1)]
Text = Annotated[str, Field(min_length=1)]
Location = Annotated[Path, AfterValidator(expand_home)]
Targets = Annotated[Literal["all-linear"] | Annotated[list[Text], Field(min_length=1)], BeforeValidator(_names)]


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, use_attribute_docstrings=True)

    @model_validator(mode="before")
    @classmethod
    def _tidy(cls, given: Any) -> Any:
        """Let `LoRA` be `lora`. Let null be the default where that is `auto` or nothing: `keep: null` is ambiguous."""
        if not isinstance(given, dict):
            return given
        tidy = dict(given)
        for key in given.keys() & cls.model_fields.keys():
            value, field = given[key], cls.model_fields[key]
            if value is None and field.default in ("auto", 0, {}, []):
                del tidy[key]
            elif isinstance(value, str) and value.strip().lower() in _keywords(field.annotation):
                tidy[key] = value.strip().lower()
        return tidy


class ModelSection(Section):
    path: Text
    """A hub id or a model folder."""
    dtype: Literal["auto"] | Precision = "auto"
    """`auto`, `bf16`, `fp16` or `fp32`."""
    quantize: Literal["nf4"] | None = None
    """`nf4` keeps the frozen linear layers in 4 bits: QLoRA."""
    kernels: Literal["auto", "torch"] = "auto"
    """`auto` trains with fused kernels on a GPU, once they have passed a check. `torch` takes the plain operations."""
    family: Text | None = None
    """The model's family, for a folder that does not tell: `chatglm2` or `chatglm3`, say."""
    chat_template: Location | None = None
    """A Jinja file that replaces the model's chat format, or gives a base model one."""
    thinking: Thinking = True
    """`false` renders with thinking off, and leaves reasoning out. `mixed` does so for replies without reasoning."""
    max_pixels: Count = 1_254_400
    """GLM-4.1V and later: a larger image is scaled down to this area. Each 784 pixels are a token."""
    trust_remote_code: bool = False
    """Run the model folder's own Python code, in place of the built-in implementation."""


class TuneSection(Section):
    language: Mode = "lora"
    """`lora`, `full` or `frozen`: the embedding, the decoder and the output head."""
    projector: Mode = "frozen"
    """The same, for the modules between the vision tower and the decoder."""
    vision: Mode = "frozen"
    """The same, for the vision tower."""
    router: Literal["full", "frozen"] = "frozen"
    """`full` or `frozen`, for the routers of a mixture of experts."""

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
    experts: bool = False
    """Adapt the routed experts too."""
    init_from: Location | None = None
    """A PEFT adapter folder to continue. Its own rank, alpha and targets apply."""


class ReadOptions(Section):
    """How to read a file. Set under `data` for every source, or on one source for that one."""

    needs_reply: ClassVar[bool] = True

    columns: Annotated[dict[Column, Text], BeforeValidator(_usual_columns)] = {}
    """Your own column names, such as `{prompt: ask, response: reply}`."""
    roles: dict[Role, Text] = {}
    """Your own role names, such as `{user: customer, assistant: agent}`."""
    image_folder: Location | None = None
    """Where to look for images that are not beside the data file."""
    fetch_images: bool = False
    """Download the images that rows give as `http` or `https` URLs."""
    format: Literal["auto", "json", "csv", "text"] = "auto"
    """`json`, `csv` or `text`, for a text file whose content does not tell."""
    encoding: Annotated[Text, AfterValidator(_text_encoding)] | None = None
    """A text file's encoding, such as `cp1252`, if it is not detected rightly."""
    delimiter: Annotated[str, AfterValidator(_delimiter)] | None = None
    """What separates a table's cells, if the header does not tell: one character, or `tab`."""
    quotes: bool = True
    """`false` for a table in which `"` is an ordinary character."""
    document: Literal["line", "paragraph", "file"] = "line"
    """What makes one document in a plain text file: a `line`, a `paragraph` or the whole `file`."""


class PromptReadOptions(ReadOptions):
    """For generation, where a row may be only a question."""

    needs_reply = False


class Source(ReadOptions):
    path: Text
    """A file, a folder, a glob or a hub data set."""
    split: Annotated[str, Field(pattern=r"^\w[\w.]*$")] | None = None
    """Of a hub data set or a folder. `path:split` is short for it."""
    subset: Text | None = None
    """Of a hub data set that has several."""
    weight: Annotated[float, Field(gt=0, le=1000)] = 1
    """How many times an epoch takes each row."""
    limit: Count | None = None
    """Read only this many rows, from the start."""


Sources = Annotated[list[Source], Field(min_length=1), BeforeValidator(_source_list)]


class _Selection(Section):
    train: Sources
    """What to train on: a file, a folder, a glob, a hub data set, or a list of such sources."""
    eval: Sources | None = None
    """The same, to measure `eval_loss` on."""
    eval_fraction: Fraction = 0.0
    """In place of `data.eval`: the share of the rows to hold out, picked by `train.seed`."""
    max_length: Count = 4096
    """The most tokens in a conversation, an image's included. Capped at the model's context."""
    overlong: Literal["turns", "truncate", "error"] = "turns"
    """For a longer conversation: keep the whole `turns` that fit, `truncate` it, or count it as an `error`."""
    supervise: Literal["all", "last"] = "all"
    """The replies that get loss: `all`, or the `last` one."""
    on_error: Literal["error", "skip"] = "error"
    """A bad row is an `error`. With `skip` the run goes on, and lists such rows in `skipped.jsonl`."""
    packing: bool = True
    """Put several conversations into one forward pass. `false` runs them one at a time."""
    feature_cache_gib: Annotated[float, Field(ge=0)] = 20
    """The most disk space for what a frozen tower makes of the images. 0 computes that anew each time."""


class DataSection(ReadOptions, _Selection):
    def read_options_of(self, source: Source) -> ReadOptions:
        owners = {key: source if key in source.model_fields_set else self for key in ReadOptions.model_fields}
        return ReadOptions(**{key: getattr(owner, key) for key, owner in owners.items()})


class TrainSection(Section):
    objective: Literal[tuple(OBJECTIVES)] = "sft"  # type: ignore[valid-type]
    """`sft`, or for preference pairs `dpo`, `orpo` or `simpo`."""
    beta: Literal["auto"] | Annotated[float, Field(gt=0)] = "auto"
    """DPO's and SimPO's beta, or ORPO's lambda. `auto` is 2 for SimPO, and otherwise 0.1."""
    gamma: Annotated[float, Field(ge=0)] = 0.5
    """The margin by which SimPO wants the chosen reply to win."""
    epochs: Annotated[float, Field(gt=0)] = 3
    """Passes over the data."""
    steps: Count | None = None
    """Optimizer steps. Wins over `epochs`."""
    batch_size: Count = 16
    """Conversations, or pairs, per optimizer step, over all ranks together."""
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
    activation_checkpointing: Literal["auto", "offload"] | bool = "auto"
    """Recompute blocks in the backward pass, to save memory: `auto`, `true`, `false`, or `offload` for the least."""
    device_memory_gib: Annotated[float, Field(gt=0)] | None = None
    """The memory on each device that the `auto` settings may count on; unset, the whole card's."""
    eval_every: Count | None = None
    """Steps between evaluations; unset, `output.save_every`. The last step is always evaluated."""
    eval_generate: bool = False
    """Each evaluation also writes greedy replies, and scores them as `finetune eval` does."""
    eval_max_new_tokens: Count = MAX_NEW_TOKENS
    """The most tokens in such a reply."""
    best_metric: Annotated[Literal[TokenMetric, ReplyMetric, PairMetric] | None, BeforeValidator(_metric_name)] = None
    """Keep the checkpoint that is best by this, such as `loss` or `rouge_l`, and make the result from it."""
    patience: Count | None = None
    """Stop early after this many evaluations in a row that are no better than the best."""
    seed: Annotated[int, Field(ge=0, lt=2**32)] = 0
    """Fixes the order of the data, LoRA's first weights and dropout."""

    @property
    def objective_spec(self) -> ObjectiveSpec:
        """The objective's line in the table of objectives."""
        return OBJECTIVES[self.objective]


class OutputSection(Section):
    dir: Location
    """The run folder."""
    save_every: Count = 500
    """Steps between checkpoints. The last step always saves one."""
    keep: Count = 2
    """How many checkpoints to keep."""
    trackers: Annotated[list[Tracker], BeforeValidator(_names)] = []
    """Where else the metrics go: any of `tensorboard`, `wandb` and `swanlab`."""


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
