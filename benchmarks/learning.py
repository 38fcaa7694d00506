"""Measures what SmolLM2-135M learns with DPO and QLoRA: `make bench-learning ARGS=FOLDER`."""

import json
import subprocess
import sys
from pathlib import Path
from typing import Any

from benchmarks.watch import our_command, our_metrics, scratch_folder, table

SETTINGS = {"model.path": "HuggingFaceTB/SmolLM2-135M-Instruct", "train.batch_size": 8}
SETTINGS |= {"data.max_length": 384, "data.eval_fraction": 0.3, "train.epochs": 2, "train.learning_rate": 2e-4}


def _run(folder: Path, changes: dict[str, Any]) -> list[dict[str, Any]]:
    subprocess.run(
        our_command("train", SETTINGS | changes | {"output.dir": folder}, "--ranks", 2), check=True, stdout=sys.stderr
    )
    return our_metrics(folder)


def main(samples: Path) -> None:
    """Train on LLaMA-Factory's demo data in `samples`, and print a table for DPO and one for QLoRA."""
    with scratch_folder() as folder:
        pairs = {"data.train": samples / "dpo_en_demo.json", "train.objective": "dpo", "data.max_length": 768}
        counts = json.loads(subprocess.check_output(our_command("data", SETTINGS | pairs, "--json")))
        lines = _run(folder / "dpo", pairs)
        print(f"DPO on {counts['rows']} pairs, with {counts['eval']['rows']} held out")
        half, keys = len(lines) // 2, ("loss", "reward_margin", "reward_accuracy")
        stretches = {"Step 1": lines[:1], "First epoch": lines[:half], "Second epoch": lines[half:]}
        rows = [
            [name, *(f"{sum(line[key] for line in own) / len(own):.3f}" for key in keys)]
            for name, own in stretches.items()
        ]
        rows.append(["Held out, at the end", *(f"{lines[-1][f'eval_{key}']:.3f}" for key in keys)])
        print(table(["", "Loss", "Margin", "Accuracy"], rows), flush=True)

        rows = []
        for name, quantize in (("LoRA", "null"), ("QLoRA", "nf4")):
            changes = {
                "data.train": f"[{{path: {samples / 'alpaca_en_demo.json'}, limit: 160}}]",
                "model.quantize": quantize,
            }
            untrained = _run(folder / f"{name}-0", changes | {"train.steps": 1, "train.learning_rate": 0})
            rows.append([name, *(f"{each[-1]['eval_loss']:.4f}" for each in (untrained, _run(folder / name, changes)))])
        print(table(["", "Evaluation loss before", "After"], rows))


if __name__ == "__main__":
    if len(sys.argv) != 2:
        raise SystemExit("Name the folder that has dpo_en_demo.json and alpaca_en_demo.json: ARGS=FOLDER")
    main(Path(sys.argv[1]).absolute())
