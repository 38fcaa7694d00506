"""What to change when a run does not fit."""

from dataclasses import dataclass, replace
from itertools import combinations, product
from typing import Any

from finetune.config.deepspeed_file import load_deepspeed_file
from finetune.config.schema import Precision, Recipe
from finetune.distributed.hardware import GIB, gib
from finetune.errors import counted
from finetune.planner.plan import Plan
from finetune.planner.summary import memory_text

Overrides = dict[str, Any]
_FILES = ("zero3.json", "zero3_offload.json", "zero3_offload_all.json")
_MOST_RANKS = 256
# Among ways that are about as fast, the one with the fewest overrides is best.
_AS_FAST = 1.02
# After running out of memory against the plan, aim this much lower.
_RETREAT = 0.85


@dataclass(frozen=True)
class Advice:
    overrides: list[str]
    """The fastest that fit on the same hardware. Empty if none do."""
    text: str


def shortfall(plan: Plan) -> str:
    memory, hardware = plan.memory, plan.hardware
    if memory.device_bytes > plan.usable_bytes:
        device = "card" if hardware.gpu_bytes else "rank"
        return f"needs {gib(memory.device_bytes)} on a {device} that has {gib(max(plan.usable_bytes, 0))} for tensors"
    return f"needs {gib(memory.host_bytes)} on a machine that has {gib(hardware.host_bytes or 0)}"


def advise(plan: Plan, given: Overrides | None = None) -> Advice:
    """`given` are overrides that every answer has. Only a narrower precision changes the curve."""
    sizes = [(given or {}) | way for way in _sizes(plan)]
    ways = [way | file for way in sizes for file in _files(plan)]
    can_narrow = plan.precision == "fp32" and "bf16" in plan.outline.zero.precisions()
    narrower = [way | {"model.dtype": "bf16"} for way in ways if can_narrow]
    for tier in (ways, narrower, [sizes[-1] | {"deepspeed": "zero3_nvme.json"}]):
        if fitting := [(found, way) for way in tier if (found := _changed(plan, way)).fits]:
            fastest = min(found.cost for found, _ in fitting)
            best, way = min((pair for pair in fitting if pair[0].cost <= _AS_FAST * fastest), key=lambda p: len(p[1]))
            return Advice(_words(way), f"Add {' '.join(_words(way))}, which needs {memory_text(best)}.")
    return Advice([], _last_resorts(plan))


def _sizes(plan: Plan) -> list[Overrides]:
    """Each way to give settings back to `auto`. The last gives back all."""
    keys = ("micro_batch_tokens", "activation_checkpointing")
    fixed = [f"train.{key}" for key in keys if getattr(plan.outline.recipe.train, key) != "auto"]
    return [dict.fromkeys(some, "auto") for count in range(len(fixed) + 1) for some in combinations(fixed, count)]


def _files(plan: Plan) -> list[Overrides]:
    return [{}, *({"deepspeed": name} for name in _FILES if name != plan.outline.recipe.deepspeed)]


def _words(overrides: Overrides) -> list[str]:
    return [f"{key}={value}" for key, value in overrides.items()]


def after_running_out(plan: Plan) -> str:
    cause, given = f"The plan expected it: this run {shortfall(plan)}.", {}
    if plan.fits:
        lower = _RETREAT * plan.memory.device_bytes
        lower = plan.gpu_bytes_for(lower) if plan.hardware.gpu_bytes else lower
        cause = f"The plan expected {gib(plan.memory.device_bytes)}, so another program may hold memory."
        given = {"train.device_memory_gib": float(f"{lower / GIB:.3g}")}
    return f"{cause} {advise(plan, given).text} Repeating the command continues from the last checkpoint."


def _last_resorts(plan: Plan) -> str:
    hardware, ways = plan.hardware, []
    counts = [1 << power for power in range(hardware.ranks.bit_length(), _MOST_RANKS.bit_length())]
    for count, file in product(counts if hardware.gpu_bytes else [], _files(plan)):
        if _changed(plan, way := _sizes(plan)[-1] | file, count).fits:
            machines = f" on machines like this one, {hardware.local_ranks} to each" * bool(hardware.host_bytes)
            ways.append(f"use {count} such cards{machines}" + f" with {' '.join(_words(way))}" * bool(way))
            break
    recipe = plan.outline.recipe
    if recipe.tune.language == "lora" and not (recipe.model.quantize or plan.stats.has_experts):
        ways.append("try model.quantize=nf4")
    if plan.outline.tuning.full:
        ways.append("set the parts under tune to lora or frozen")
    ways.append(f"lower data.max_length (the longest conversation has {counted(plan.workload.longest, 'token')})")
    return f"No setting of size or offload is enough. Use a larger machine, or {', or '.join(ways)}."


def _changed(plan: Plan, overrides: Overrides, ranks: int | None = None) -> Plan:
    outline, hardware = plan.outline, plan.hardware
    recipe: Recipe = outline.recipe
    for key, value in overrides.items():
        section, _, name = key.rpartition(".")
        change = {section: getattr(recipe, section).model_copy(update={name: value})} if section else {name: value}
        recipe = recipe.model_copy(update=change)
    zero = load_deepspeed_file(recipe) if "deepspeed" in overrides else outline.zero
    precision: Precision = overrides.get("model.dtype", plan.precision)
    if ranks:
        hardware = replace(hardware, ranks=ranks)
    return Plan(replace(outline, recipe=recipe, zero=zero), hardware, precision, plan.stored, plan.fast)
