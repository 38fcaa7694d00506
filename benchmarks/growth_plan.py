"""Measures how the time of `finetune plan` grows with the batch, for a run that does not fit.

That is the slowest case, because the advice plans again for each DeepSpeed file and each number of GPUs.
"""

import json
import os
import random
import subprocess
import tempfile
import time
from pathlib import Path

from benchmarks import workloads
from benchmarks.watch import our_command

_ROWS = 20_000
_GPU_GIB = 2


def plan_seconds(batch_size: int = 4096) -> float:
    """Return the seconds that the whole command takes for glm-4-9b, once the data is tokenized."""
    with tempfile.TemporaryDirectory() as name:
        folder, chance = Path(name), random.Random(0)
        settings = {
            "model.path": workloads.write_legacy(folder / "model", workloads.GLM_4_9B, weights=False),
            "data.train": workloads.write_data(folder / "data.jsonl", (chance.randint(30, 400) for _ in range(_ROWS))),
            "train.batch_size": batch_size,
        }
        environment = os.environ | {"FINETUNE_CACHE": str(folder / "cache")}
        subprocess.run(our_command("data", settings), env=environment, stdout=subprocess.DEVNULL, check=True)
        began = time.perf_counter()
        plan = subprocess.check_output(
            our_command("plan", settings, "--json", "--gpu-memory", _GPU_GIB), env=environment
        )
        seconds = time.perf_counter() - began
    if json.loads(plan)["fits"]:
        raise SystemExit("the run fits, so no advice was measured")
    return seconds


def main() -> None:
    """Print a table row for each batch size."""
    print("| Batch size | `finetune plan`, s |\n|---|---|")
    for batch_size in (16, 4096):
        print(f"| {batch_size:,} | {plan_seconds(batch_size):.1f} |")


if __name__ == "__main__":
    main()
