"""Runs the large mixtures of experts on the null GPU, at their real sizes: `make bench-null-experts`.

Memory, traffic and syncs are counted. Device times are modelled, not measured. The null GPU makes the routing up.
"""

import argparse
import sys
from pathlib import Path
from typing import Any

from benchmarks import recipe_memory, workloads
from benchmarks.null_speed import Report, on_null_gpu
from benchmarks.watch import GIB, our_arguments, our_plan, scratch_folder, table

RECIPES = ("glm47_flash_qlora", "glm45_air_qlora", "glm45_air_qlora_offload", "glm5_qlora")
_TRAFFIC_RECIPE, _TRAFFIC_RANKS = "glm45_air_lora", 8
_STEPS, _SKEWED_STEP = 3, 2
_HOST_GIB_PER_RANK = 128


def _inputs(recipe: str, folder: Path) -> dict[str, Any]:
    settings = recipe_memory.write_inputs(recipe, folder)
    workloads.write_hollow_weights(settings["model.path"])
    return settings | {"train.steps": _STEPS + 1}


def _run(recipe: str, settings: dict[str, Any], ranks: int, gib: int) -> tuple[dict[str, Any], Report]:
    """Return the plan and the null GPU's report. The last step has an even routing, and the one before a skewed one."""
    plan = our_plan(settings, "--ranks", ranks, "--gpu-memory", gib, recipe=f"{recipe}.yaml")
    script = ["finetune/train.py", *our_arguments(settings | {"output.dir": "{tmp}/run"}, f"{recipe}.yaml")]
    flags = "--ranks", ranks, "--memory-gib", gib, "--steps", _STEPS, "--skewed-step", _SKEWED_STEP
    return plan, on_null_gpu(script, *flags, "--host-gib", _HOST_GIB_PER_RANK * min(ranks, 8))


def memory_row(recipe: str, folder: Path) -> list[Any]:
    """Compare a shipped recipe's plan with the allocator's peak, on the hardware that the recipe states."""
    _, ranks, gib = recipe_memory.RECIPES[recipe]
    plan, report = _run(recipe, _inputs(recipe, folder), ranks, gib)
    peaks = [step["peak_allocated_bytes"] for step in report.content["steps"]]
    skewed = peaks.pop(_SKEWED_STEP - 1)
    planned, cells = plan["device_bytes"], []
    for peak in (max(peaks), skewed):
        cells += [f"{peak / GIB:.1f}", f"{planned / peak - 1:+.1%}"]
    return [
        f"`{recipe}.yaml`",
        f"{ranks} x {gib} GB",
        f"{planned / GIB:.1f}",
        *cells,
        f"{plan['host_bytes'] / GIB:.0f}",
    ]


def traffic_row(settings: dict[str, Any], expert_ranks: int) -> list[Any]:
    """Count a rank's traffic in one step. Every byte that it sends, and every byte that it receives, is added up."""
    plan, report = _run(_TRAFFIC_RECIPE, settings | {"parallel.experts": expert_ranks}, _TRAFFIC_RANKS, 80)
    content = report.content
    traffic = sum(kind["bytes"] for kind in content["nccl"].values())
    figures = traffic / 1e9, content["host_syncs"], content["kernel_launches"], report.device_ms
    cells = [f"{figure:,.0f}" for figure in (*figures, content["model"]["nccl_ms"])]
    return [expert_ranks, f"{plan['micro_batch_tokens']:,}", *cells]


def main() -> None:
    """Print the table of memory, and that of traffic."""
    names = [*RECIPES, "traffic"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=f"any of {', '.join(names)} (default: all)")
    if unknown := set(chosen := parser.parse_args().cases or names) - set(names):
        parser.error(f"there is no case {min(unknown)}. The cases are {', '.join(names)}")
    with scratch_folder() as folder:
        rows = []
        for recipe in (recipe for recipe in RECIPES if recipe in chosen):
            rows.append(memory_row(recipe, folder))
            print(*rows[-1], sep="  ", file=sys.stderr)
        if rows:
            peaks = ["Peak, even routing", "Plan over it", "Peak, skewed", "Plan over it"]
            print(table(["Recipe", "GPUs", "Planned GiB", *peaks, "Planned host GiB"], rows), "\n")
        if "traffic" in chosen:
            data = workloads.write_data(folder / "traffic.jsonl", [2048] * 16)
            settings = _inputs(_TRAFFIC_RECIPE, folder) | {"data.train": data}
            heading = ["`parallel.experts`", "Tokens in a micro-batch", "Traffic, GB", "Syncs", "Launches"]
            heading += ["Device ms (modelled)", "NCCL ms (modelled)"]
            print(table(heading, [traffic_row(settings, count) for count in (1, _TRAFFIC_RANKS)]))


if __name__ == "__main__":
    main()
