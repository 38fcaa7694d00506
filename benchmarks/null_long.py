"""Runs one very long conversation on the null GPU, at the models' real sizes: `make bench-null-long`.

No `parallel` key is set. The allocator's peak is counted, and the time is modelled, not measured.
"""

import sys
from typing import Any

from benchmarks.null_recipes import beside, chosen_cases, hollow_inputs, plan_and_run
from benchmarks.recipe_memory import RECIPES
from benchmarks.watch import GIB, scratch_folder, table

_LONG, _GLM_5 = RECIPES["glm4_long"], RECIPES["glm5_qlora"]
# Each has its label, its recipe, its target, and its overrides.
CASES: dict[str, tuple[Any, ...]] = {
    "1m": ("glm-4-9b-chat-1m", "glm4_long", _LONG, {}),
    "250k": ("The same in nf4", "glm4_long", _LONG._replace(gpus=1, gib=24, length=256_000), {"model.quantize": "nf4"}),
    "32k": ("GLM-5 in nf4", "glm5_qlora", _GLM_5._replace(length=32_768), {}),
    "128k": ("GLM-5 in nf4", "glm5_qlora", _GLM_5._replace(gpus=16, length=131_072), {}),
}


def main() -> None:
    """Print what `auto` chose for each case, and its planned and counted memory."""
    chosen, rows = chosen_cases(__doc__, list(CASES)), []
    for label, recipe, target, overrides in (case for name, case in CASES.items() if name in chosen):
        with scratch_folder() as folder:
            settings = hollow_inputs(recipe, target, folder) | overrides
            settings |= {"data.max_length": target.length, "data.overlong": "error", "train.batch_size": 1}
            plan, report = plan_and_run(recipe, target, settings)
        saving = "offload" if plan["offloads_activations"] else "tiles" if plan["tiles"] else "checkpointing"
        row = [label, f"{target.length:,}", f"{target.gpus} x {target.gib} GB", plan["sequence_ranks"], saving]
        row += [f"{plan['device_bytes'] / GIB:.1f}", *beside(plan, report.content["run_peak_allocated_bytes"])]
        rows.append([*row, f"{plan['host_bytes'] / GIB:.0f}", f"{report.device_ms / 1000:,.0f}"])
        print(*rows[-1], sep="  ", file=sys.stderr)
    heading = ["LoRA on", "Tokens", "GPUs", "Ranks that share it", "Activations", "Planned GiB", "Peak", "Plan over it"]
    print(table([*heading, "Planned host GiB", "Device seconds (modelled)"], rows))


if __name__ == "__main__":
    main()
