"""A DeepSpeed file: checked against the recipe, then completed into the engine's config.

The file owns partitioning and offload. The recipe owns batch, precision, optimizer and schedule, so the file may
leave those out, say "auto" or agree, but not differ.
"""

import copy
import math
import re
from dataclasses import dataclass
from difflib import get_close_matches
from pathlib import Path
from typing import Any

from finetune.config.paths import find_file
from finetune.config.schema import Precision, Recipe
from finetune.config.settings import refuse
from finetune.errors import UserError, brief
from finetune.storage.text import read_json

_PASSED_ON = (
    *("zero_optimization", "fp16", "data_types", "communication_data_type", "aio"),
    *("steps_per_print", "wall_clock_breakdown", "memory_breakdown", "comms_logger"),
)
_REPLACED = (
    *("bf16", "bfloat16", "optimizer", "scheduler", "gradient_clipping"),
    *("train_batch_size", "train_micro_batch_size_per_gpu", "gradient_accumulation_steps"),
    *("zero_allow_untested_optimizer", "zero_force_ds_cpu_optimizer"),
)
_SECTIONS = (
    *("fp16", "bf16", "bfloat16", "optimizer", "optimizer.params", "scheduler", "scheduler.params", "data_types"),
    *("zero_optimization.offload_optimizer", "zero_optimization.offload_param"),
)
_GATHERING_KEYS = ("stage3_param_persistence", "stage3_model_persistence", "stage3_max_", "stage3_module_", "zero_")
_LAYOUT_KEYS = ("zero_", "zenflow", "mics_")
_SIZE_KEY = re.compile(r"(bucket_size|group_size|param_persistence_threshold)$|^(stage3_max_|buffer_|max_in_cpu)")
_LARGEST_BUCKET = 50_000_000
_LARGEST_MESSAGE = 1_000_000_000


@dataclass(frozen=True)
class ModelSizes:
    """Element counts, from which "auto" buffer sizes follow."""

    trained: int
    """Without the flat adapters, whose gradients DeepSpeed does not reduce."""
    largest_tensor: int
    largest_block: int
    largest_resident: int
    """Tensors up to this size stay gathered."""


@dataclass(frozen=True)
class DeepSpeedFile:
    path: Path
    content: dict[str, Any]
    """The file without its "auto" values."""

    def get(self, dotted_key: str) -> Any:
        value: Any = self.content
        for key in dotted_key.split("."):
            value = value.get(key) if isinstance(value, dict) else None
        return value

    @property
    def stage(self) -> int:
        return self.get("zero_optimization.stage")

    def offload(self, what: str) -> str | None:
        """Where "optimizer" or "param" is offloaded to: "cpu", "nvme" or nowhere."""
        device = self.get(f"zero_optimization.offload_{what}.device")
        return None if device == "none" or (what == "param" and self.stage < 3) else device

    def leaves_gathering_open(self) -> bool:
        """Whether the file lets us keep all weights gathered."""
        is_settled = any(key.startswith(_GATHERING_KEYS) for key in self.content["zero_optimization"])
        return self.stage == 3 and not self.offload("param") and not is_settled

    def allows_flat_adapters(self, largest_adapter: int) -> bool:
        """Tell whether the file lets each rank hold the adapters whole, and has no layout of its own for them."""
        section = self.content["zero_optimization"]
        is_whole = self.stage < 3 or section.get("stage3_param_persistence_threshold", math.inf) >= largest_adapter
        has_layout = any(value for key, value in section.items() if key.startswith(_LAYOUT_KEYS))
        return is_whole and not has_layout and "nvme" not in (self.offload("optimizer"), self.offload("param"))

    def precisions(self) -> list[Precision]:
        """The precisions that the file leaves open."""
        said: dict[Precision, Any] = {name: self.get(f"{name}.enabled") for name in ("bf16", "fp16")}
        if "bfloat16" in self.content:
            said["bf16"] = self.get("bfloat16.enabled")
        enabled = [name for name, value in said.items() if value]
        return enabled or [*(name for name, value in said.items() if value is None), "fp32"]

    def allowed(self, recipe: Recipe) -> list[Precision]:
        return self.precisions() if recipe.model.dtype == "auto" else [recipe.model.dtype]

    def check_counts(self, recipe: Recipe, ranks: int, steps: int) -> None:
        """The comparisons that have to wait until the ranks and the data are known."""
        refuse(_contradictions(self, {"scheduler.params.total_num_steps": ("train.steps", steps)}))
        micro, passes = self.get("train_micro_batch_size_per_gpu"), self.get("gradient_accumulation_steps")
        if micro and passes and micro * passes * ranks != recipe.train.batch_size:
            raise UserError(
                f"{self.path}: train_micro_batch_size_per_gpu ({micro}) x gradient_accumulation_steps ({passes}) x "
                f'{ranks} ranks is not train.batch_size ({recipe.train.batch_size}). Set both to "auto".'
            )

    def notes(self) -> list[str]:
        """What the file says that has no effect."""
        keys = ["scheduler.type", "train_micro_batch_size_per_gpu", "gradient_accumulation_steps"]
        if self.stage < 3:
            keys.append("zero_optimization.offload_param.device")
        unused = [key for key in keys if self.get(key) not in (None, 1, "none")]
        unused += [key for key in self.content if key not in (*_PASSED_ON, *_REPLACED)]
        return [f"{self.path.name}: not used: {', '.join(unused)}."] if unused else []


def load_deepspeed_file(recipe: Recipe) -> DeepSpeedFile:
    path = find_file(recipe.deepspeed, "ds_configs", "deepspeed")
    file = DeepSpeedFile(path, _without_auto(read_json(path)))
    if file.stage not in (2, 3):
        raise UserError(f"{path}: zero_optimization.stage is {file.stage!r}. Set it to 2 or 3.")
    refuse(_misplaced(file))
    refuse(_read_sizes(file))
    train = recipe.train
    problems = _contradictions(
        file,
        {
            "train_batch_size": ("train.batch_size", train.batch_size),
            "gradient_clipping": ("train.max_grad_norm", train.max_grad_norm),
            "optimizer.params.lr": ("train.learning_rate", train.learning_rate),
            "optimizer.params.betas": ("train.betas", list(train.betas)),
            "optimizer.params.eps": ("train.eps", train.eps),
            "optimizer.params.weight_decay": ("train.weight_decay", train.weight_decay),
            "scheduler.params.warmup_max_lr": ("train.learning_rate", train.learning_rate),
            "scheduler.params.warmup_min_lr": ("first rate of a warmup", 0),
            "scheduler.params.warmup_num_steps": ("train.warmup_steps", train.warmup_steps),
        },
    )
    if str(file.get("optimizer.type") or "adamw").lower() not in ("adam", "adamw"):
        problems.append(f"{path}: optimizer.type is {file.get('optimizer.type')!r}, but we use AdamW. Remove it.")
    if file.get("optimizer.params.adam_w_mode") is False and train.weight_decay:
        problems.append(f"{path}: optimizer.params.adam_w_mode is false, but we use AdamW. Remove it.")
    if {"bf16", "fp16"} == set(file.precisions()):
        problems.append(f'{path}: bf16.enabled and fp16.enabled are both true. Set both to "auto".')
    elif recipe.model.dtype not in ("auto", *file.precisions()):
        problems.append(
            f"{path}: its bf16.enabled and fp16.enabled mean {' or '.join(file.precisions())}, but model.dtype is "
            f'{recipe.model.dtype}. Set both to "auto".'
        )
    refuse(problems)
    return file


def engine_config(
    file: DeepSpeedFile, recipe: Recipe, precision: Precision, sizes: ModelSizes, ranks: int
) -> dict[str, Any]:
    config = {key: copy.deepcopy(value) for key, value in file.content.items() if key in _PASSED_ON}
    config.update(
        # The loop decides how many passes a step has. DeepSpeed would still divide the gradients by its own count.
        managed_gradient_accumulation=False,
        gradient_accumulation_steps=1,
        train_micro_batch_size_per_gpu=1,
        gradient_clipping=recipe.train.max_grad_norm,
        zero_force_ds_cpu_optimizer=False,
        # This timer would wait for the GPU before each micro-batch.
        timers={"throughput": {"enabled": False}},
        bf16={"enabled": precision == "bf16", "check_grad_overflow": True},
    )
    # A step that overflows is run again only if the loss scale falls at once.
    fp16 = {"enabled": precision == "fp16", "hysteresis": 1, "auto_cast": False, "fp16_master_weights_and_grads": False}
    config.setdefault("fp16", {}).update(fp16)
    # Summed in 16 bits, the gradient would depend on the number of passes.
    config.setdefault("data_types", {})["grad_accum_dtype"] = "fp32"
    zero = config["zero_optimization"]
    zero.setdefault("reduce_bucket_size", min(max(sizes.trained, 1), _LARGEST_BUCKET))
    if file.stage == 2:
        # With this, DeepSpeed's own map from tensors to its fp32 buffer is wrong, and checkpoints go by that map.
        zero["round_robin_gradients"] = False
        zero.pop("offload_param", None)
        zero.setdefault("allgather_bucket_size", _LARGEST_BUCKET)
        if not sizes.trained:
            # The engine holds only the flat adapters, for which both stages mean the same. Only stage 3 can be handed
            # a rank's share of a gradient.
            zero["stage"] = 3
    else:
        zero.setdefault("stage3_param_persistence_threshold", sizes.largest_resident)
        zero.setdefault("stage3_prefetch_bucket_size", sizes.largest_block)
        zero.setdefault("stage3_max_live_parameters", 2 * sizes.largest_block)
        zero.setdefault("stage3_max_reuse_distance", sizes.largest_block)
        # One message for a block is unpacked into a second copy, for which a block of experts is too large.
        zero.setdefault("stage3_allgather_sequential", sizes.largest_block > _LARGEST_MESSAGE)
        zero.setdefault("sub_group_size", 2 * _LARGEST_BUCKET)
    for what in ("optimizer", "param"):
        if file.offload(what) == "nvme":
            zero[f"offload_{what}"].setdefault("nvme_path", str(recipe.output.dir / "offload"))
    if file.offload("optimizer") == "nvme":
        # A checkpoint swaps one group in at a time, which the pipelined swapper's reads in flight do not allow.
        zero["offload_optimizer"].update(pipeline_read=False, pipeline_write=False)
    if file.offload("param") == "nvme":
        zero["offload_param"].setdefault("buffer_size", -(-sizes.largest_tensor // ranks))
    return config


def _without_auto(section: dict[str, Any]) -> dict[str, Any]:
    return {
        key: _without_auto(value) if isinstance(value, dict) else value
        for key, value in section.items()
        if value is not None and str(value).lower() != "auto"
    }


def _misplaced(file: DeepSpeedFile) -> list[str]:
    """DeepSpeed ignores a top-level key that it does not know."""
    problems = [
        f"{file.path}: {key} is {brief(file.get(key))}. It should be an object, in braces."
        for key in _SECTIONS
        if not isinstance(file.get(key), dict | None)
    ]
    known = [*_PASSED_ON, *_REPLACED]
    for key in file.content:
        if key.startswith(("offload_", "stage")) or key.endswith("_bucket_size"):
            problems.append(f"{file.path}: {key} has no effect at the top level. Move it into zero_optimization.")
        elif key not in known and (nearest := get_close_matches(key, known, n=1, cutoff=0.85)):
            problems.append(f"{file.path}: unknown key {brief(key)}. Did you mean {nearest[0]}?")
    return problems


def _read_sizes(file: DeepSpeedFile) -> list[str]:
    """The planner computes with these before DeepSpeed sees them. Like DeepSpeed, it takes a number in quotes."""
    problems = [
        f'{file.path}: offload_{what}.device is {brief(device)}. Set it to "cpu", "nvme" or "none".'
        for what in ("optimizer", "param")
        if (device := file.offload(what)) not in (None, "cpu", "nvme")
    ]
    for section in (file.content["zero_optimization"], file.get("zero_optimization.offload_param") or {}):
        for key in filter(_SIZE_KEY.search, section):
            try:
                section[key] = int(float(section[key]))
            except (TypeError, ValueError, OverflowError):
                problems.append(f'{file.path}: {key} is {brief(section[key])}. Set it to a number, or to "auto".')
    return problems


def _contradictions(file: DeepSpeedFile, owned: dict[str, tuple[str, Any]]) -> list[str]:
    return [
        f'{file.path}: {key} is {file.get(key)!r}, but the recipe\'s {owner} is {value!r}. Set it to "auto".'
        for key, (owner, value) in owned.items()
        if file.get(key) not in (None, value)
    ]
