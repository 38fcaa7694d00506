"""Plans a shipped recipe, and runs it on the null GPU at the model's real size."""

import argparse
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

from benchmarks import workloads
from benchmarks.null_speed import Report, on_null_gpu
from benchmarks.recipe_memory import Target, write_inputs
from benchmarks.watch import GIB, our_arguments, our_plan

STEPS = 3
_HOST_GIB_PER_RANK, _RANKS_PER_HOST = 128, 8


def hollow_inputs(recipe: str, target: Target, folder: Path) -> dict[str, Any]:
    """Write a target's model, with weights that take no room, and its data. Return the settings for them."""
    settings = write_inputs(recipe, target, folder)
    workloads.write_hollow_weights(settings["model.path"])
    return settings | {"train.steps": STEPS + 1}


def plan_and_run(recipe: str, target: Target, settings: dict[str, Any], *flags: Any) -> tuple[dict[str, Any], Report]:
    """Return the plan, which must fit, and the report of a null GPU of the target's size."""
    plan = our_plan(settings, "--ranks", target.gpus, "--gpu-memory", target.gib, recipe=f"{recipe}.yaml")
    if not plan["fits"]:
        raise SystemExit(f"{recipe} does not fit: {plan['advice']}")
    script = ["finetune/train.py", *our_arguments(settings | {"output.dir": "{tmp}/run"}, f"{recipe}.yaml")]
    machine = "--memory-gib", target.gib, "--host-gib", _HOST_GIB_PER_RANK * min(target.gpus, _RANKS_PER_HOST)
    return plan, on_null_gpu(script, "--ranks", target.gpus, *machine, "--steps", STEPS, *flags)


def beside(plan: dict[str, Any], peak: int) -> list[str]:
    """Format the allocator's peak, and how far the plan is above it."""
    return [f"{peak / GIB:.1f}", f"{plan['device_bytes'] / peak - 1:+.1%}"]


def chosen_cases(description: str | None, names: Sequence[str]) -> Collection[str]:
    """Return the cases that the command line names, or else all."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=f"any of {', '.join(names)} (default: all)")
    if unknown := set(chosen := parser.parse_args().cases or names) - set(names):
        parser.error(f"there is no case {min(unknown)}. The cases are {', '.join(names)}")
    return chosen
