"""Runs the large mixtures of experts on the null GPU, at their real sizes: `make bench-null-experts`.

Memory, traffic and syncs are counted. Device times are modelled, not measured. The null GPU makes the routing up.
"""

import sys
from pathlib import Path
from typing import Any

from benchmarks import workloads
from benchmarks.null_recipes import beside, chosen_cases, hollow_inputs, plan_and_run
from benchmarks.recipe_memory import RECIPES
from benchmarks.watch import GIB, scratch_folder, table

CASES = (
    *("glm47_flash_qlora", "glm45_air_qlora", "glm45_air_qlora_offload", "glm5_qlora"),
    *("glm53_lora", "glm53_flash_lora", "glm53_flash_qlora"),
)
_TRAFFIC_RECIPE = "glm45_air_lora"
_TRAFFIC_TARGET = RECIPES[_TRAFFIC_RECIPE]._replace(gpus=8)
_SKEWED_STEP = 2


def _memory_row(recipe: str, folder: Path) -> list[Any]:
    """Compare a shipped recipe's plan with the allocator's peak, on the hardware that the recipe states."""
    target = RECIPES[recipe]
    plan, report = plan_and_run(recipe, target, hollow_inputs(recipe, target, folder), "--skewed-step", _SKEWED_STEP)
    peaks = [step["peak_allocated_bytes"] for step in report.content["steps"]]
    skewed = peaks.pop(_SKEWED_STEP - 1)
    planned = f"{plan['device_bytes'] / GIB:.1f}", *beside(plan, max(peaks)), *beside(plan, skewed)
    return [f"`{recipe}.yaml`", f"{target.gpus} x {target.gib} GB", *planned, f"{plan['host_bytes'] / GIB:.0f}"]


def _traffic_row(settings: dict[str, Any], expert_ranks: int) -> list[Any]:
    """Count a rank's traffic in one step. Tokens count both when they are sent and when they are received."""
    plan, report = plan_and_run(_TRAFFIC_RECIPE, _TRAFFIC_TARGET, settings | {"parallel.experts": expert_ranks})
    content = report.content
    traffic = sum(kind["bytes"] for kind in content["nccl"].values())
    figures = traffic / 1e9, content["host_syncs"], content["kernel_launches"], report.device_ms
    cells = [f"{figure:,.0f}" for figure in (*figures, content["model"]["nccl_ms"])]
    return [expert_ranks, f"{plan['micro_batch_tokens']:,}", *cells]


def main() -> None:
    """Print the table of memory, and that of traffic."""
    chosen, rows = chosen_cases(__doc__, [*CASES, "traffic"]), []
    with scratch_folder() as folder:
        for recipe in (recipe for recipe in CASES if recipe in chosen):
            rows.append(_memory_row(recipe, folder))
            print(*rows[-1], sep="  ", file=sys.stderr)
        if rows:
            peaks = ["Peak, even routing", "Plan over it", "Peak, skewed", "Plan over it"]
            print(table(["Recipe", "GPUs", "Planned GiB", *peaks, "Planned host GiB"], rows), "\n")
        if "traffic" in chosen:
            data = workloads.write_data(folder / "traffic.jsonl", [2048] * 16)
            settings = hollow_inputs(_TRAFFIC_RECIPE, _TRAFFIC_TARGET, folder) | {"data.train": data}
            heading = ["`parallel.experts`", "Tokens in a micro-batch", "Traffic, GB", "Syncs", "Launches"]
            heading += ["Device ms (modelled)", "NCCL ms (modelled)"]
            print(table(heading, [_traffic_row(settings, count) for count in (1, _TRAFFIC_TARGET.gpus)]))


if __name__ == "__main__":
    main()
