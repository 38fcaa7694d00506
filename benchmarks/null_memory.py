"""Compares `finetune plan` with the null GPU's allocator, at the real model sizes: `make bench-null-memory`.

The allocator is torch's own, so its peak is counted and not modelled. So is the pinned memory.
"""

import sys
from pathlib import Path
from typing import NamedTuple

from benchmarks.null_speed import CASES as SPEED_CASES
from benchmarks.null_speed import FLASH_CUT_DOWN, Case, on_null_gpu, write_case
from benchmarks.watch import GIB, our_arguments, our_plan, scratch_folder, table

_STEPS = 3
# Each has its recipe, the GiB of its GPU, and its step.
CASES = {
    "glm-4v-9b, 16 rows of 4,096": ("glm4v_lora.yaml", 24, Case("", "glm-4v-9b", 16, 4096)),
    "The same with QLoRA": ("glm4v_qlora.yaml", 16, Case("", "glm-4v-9b", 16, 4096)),
    "glm-4-9b, 8 rows of 2,048 (case a)": ("glm4_lora.yaml", 80, SPEED_CASES["a"]),
    "glm-4-9b, one row of 131,072, with offloaded activations": (
        "glm4_lora.yaml",
        40,
        Case("", "glm-4-9b", 1, 131_072),
    ),
    "GLM-5.3-Flash with 8 layers of 16 experts, one row of 4,096": (
        "glm5_lora.yaml",
        24,
        Case("", FLASH_CUT_DOWN, 1, 4096),
    ),
    "The same, one row of 32,768": ("glm5_lora.yaml", 80, Case("", FLASH_CUT_DOWN, 1, 32_768)),
}


class Comparison(NamedTuple):
    """What was planned and what was counted, in bytes."""

    fits: bool
    offloads_activations: bool
    planned: int
    allocated: int
    planned_pinned: int
    pinned: int


def compare(name: str, folder: Path) -> Comparison:
    """Plan a case, and run it on a null GPU of that size. The peaks are those of the whole run, with its loading."""
    recipe, size, case = CASES[name]
    settings = write_case(folder, case, _STEPS) | {"data.max_length": case.length}
    plan = our_plan(settings, "--gpu-memory", size, recipe=recipe)
    script = ["finetune/train.py", *our_arguments(settings | {"output.dir": "{tmp}/run"}, recipe)]
    counted = on_null_gpu(script, "--memory-gib", size, "--steps", _STEPS).content
    figures = (
        plan["device_bytes"],
        counted["run_peak_allocated_bytes"],
        plan["pinned_bytes"],
        counted["peak_pinned_bytes"],
    )
    return Comparison(plan["fits"], plan["offloads_activations"], *figures)


def _beside(planned: int, counted: int) -> list[str]:
    return [f"{planned / GIB:.2f}", f"{counted / GIB:.2f}", f"{planned / counted - 1:+.1%}"]


def main() -> None:
    """Print the planned and the counted memory of each case."""
    rows = []
    with scratch_folder() as folder:
        for name, (_, size, _) in CASES.items():
            found = compare(name, folder)
            rows.append(
                [name, size, *_beside(found.planned, found.allocated), *_beside(found.planned_pinned, found.pinned)]
            )
            print(*rows[-1], sep="  ", file=sys.stderr)
    print(
        table(
            ["LoRA on", "GPU GiB", "Planned GiB", "Allocated", "Error", "Planned pinned GiB", "Pinned", "Error"], rows
        )
    )


if __name__ == "__main__":
    main()
