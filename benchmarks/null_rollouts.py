"""Compares `finetune plan` with the null GPU's allocator for GRPO and distillation: `make bench-null-rollouts`.

The models have their real sizes. Every token costs the host some time, and the null GPU's only token, 0, ends some
models' replies at once. So the replies are short, and it is long prompts that fill the KV cache and the micro-batches.
"""

import sys
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks import workloads
from benchmarks.null_recipes import beside, chosen_cases, hollow_inputs, plan_and_run
from benchmarks.recipe_memory import RECIPES
from benchmarks.watch import GIB, scratch_folder, table

_NEW_TOKENS = 8
# With these, training takes so little that the rollout is the peak.
_SAMPLING_LEADS = {"train.micro_batch_tokens": 4096, "train.activation_checkpointing": True}


class Case(NamedTuple):
    """A shipped recipe, with changes to its GPUs and its settings."""

    recipe: str
    target: dict[str, Any] = {}  # noqa: RUF012
    settings: dict[str, Any] = {}  # noqa: RUF012


CASES = {
    "grpo": Case("glm4_grpo"),
    "grpo-kv-cache": Case("glm4_grpo", {"gib": 40}, _SAMPLING_LEADS | {"rollout.samples": 32}),
    "grpo-gathered-once": Case("glm4_grpo", {"gpus": 4, "gib": 24}, _SAMPLING_LEADS | {"model.quantize": "nf4"}),
    "grpo-images": Case("glm41v_grpo", {"write_model": RECIPES["glm4v_lora"].write_model}),
    "grpo-full": Case(
        "glm4_grpo", {"gpus": 4, "gib": 80}, {"tune.language": "full", "deepspeed": "zero3.json", "train.beta": 0.04}
    ),
    "grpo-experts": Case(
        "glm4_grpo", {"gpus": 4, "gib": 80, "write_model": RECIPES["glm45_air_lora"].write_model}, {"train.beta": 0.04}
    ),
    "distill": Case("glm4_0414_distill"),
    "distill-experts": Case(
        "glm4_0414_distill",
        {"gpus": 4, "gib": 80, "write_teacher": RECIPES["glm45_air_lora"].write_model},
        {"teacher.quantize": "null"},
    ),
}


def compare(name: str, folder: Path) -> tuple[dict[str, Any], int]:
    """Return a case's plan, and the allocator's peak over the whole run."""
    case = CASES[name]
    target = RECIPES[case.recipe]._replace(**case.target)
    (folder := folder / name).mkdir()
    settings = hollow_inputs(case.recipe, target, folder) | case.settings
    settings["rollout.max_new_tokens"] = _NEW_TOKENS
    if target.write_teacher:
        workloads.write_hollow_weights(settings["teacher.path"])
    else:
        settings["rewards"] = "length"
    plan, report = plan_and_run(case.recipe, target, settings)
    return plan, report.content["run_peak_allocated_bytes"]


def main() -> None:
    """Print the planned and the counted memory of each case."""
    rows = []
    with scratch_folder() as folder:
        for name in chosen_cases(__doc__, list(CASES)):
            plan, peak = compare(name, folder)
            sizes = plan["kv_cache_bytes"], plan["teacher_bytes"] + plan["reference_bytes"], plan["device_bytes"]
            rows.append(
                [
                    name,
                    plan["ranks"],
                    plan["rollout_slots"],
                    *(f"{size / GIB:.1f}" for size in sizes),
                    *beside(plan, peak),
                ]
            )
            print(*rows[-1], sep="  ", file=sys.stderr)
    print(
        table(["", "GPUs", "Replies at a time", "KV cache GiB", "Second model", "Planned", "Allocated", "Error"], rows)
    )


if __name__ == "__main__":
    main()
