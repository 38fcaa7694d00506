"""Compares `finetune plan` with the measured peak of tensor memory, on CPU ranks: `make bench-plan`."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from benchmarks import tensor_peak, workloads
from benchmarks.watch import MIB, our_plan, scratch_folder, table

LARGER = workloads.SMALL | {"num_hidden_layers": 12, "hidden_size": 1024, "intermediate_size": 3424, "head_dim": 128}
FULL, FP32 = {"tune.language": "full"}, {"model.dtype": "fp32"}
ENCODER = FULL | {"tune.vision": "full", "tune.projector": "full"}


def _recomputing(value: Any) -> dict[str, Any]:
    return {"train.activation_checkpointing": value}


# The model, the data, the ranks, and what differs from bf16 LoRA with the default settings.
CASES: list[tuple[str, str, int, dict[str, Any]]] = [
    ("larger", "short", 1, {}),
    ("larger", "short", 2, {}),
    ("larger", "short", 2, {"train.device_memory_gib": 0.28}),
    ("larger", "short", 2, {"deepspeed": "zero3_offload_all.json"}),
    ("larger", "short", 1, FULL),
    ("larger", "short", 2, FULL | {"deepspeed": "zero3.json"}),
    ("larger", "short", 2, FULL | {"deepspeed": "zero2.json"}),
    ("larger", "short", 3, FULL | FP32 | {"train.device_memory_gib": 1.7}),
    ("wordy", "short", 2, {"deepspeed": "zero3_offload_all.json"}),
    ("wordy", "mixed", 1, {}),
    ("small", "mixed", 2, {}),
    ("small", "long", 1, {}),
    ("small", "long", 2, FP32 | {"lora.dropout": 0.1}),
    ("small", "long", 1, _recomputing(True)),
    ("small", "long", 1, _recomputing("offload")),
    ("vision", "pictured", 2, {}),
    ("vision", "pictured", 1, ENCODER),
    ("experts", "long", 1, {}),
    ("experts", "short", 2, {"deepspeed": "zero3_offload_all.json"}),
]


def cases(folder: Path) -> Iterator[tuple[str, dict[str, Any], int]]:
    """Write the models and the data, and yield each case's label, settings and number of ranks."""
    workloads.write_native(folder / "small", workloads.SMALL)
    workloads.write_native(folder / "wordy", workloads.SMALL | {"vocab_size": 151_552})
    workloads.write_native(folder / "larger", LARGER)
    workloads.write_native(folder / "experts", workloads.SMALL | workloads.EXPERTS, "glm4_moe")
    workloads.write_legacy(folder / "vision", workloads.SMALL, workloads.SMALL_ENCODER)
    workloads.write_data(folder / "short.jsonl", [24] * 12)
    workloads.write_data(folder / "mixed.jsonl", workloads.log_normal_lengths(12))
    workloads.write_data(folder / "long.jsonl", [2000, 600, 500, 400])
    workloads.write_data(folder / "pictured.jsonl", [60] * 12, images=True)
    for index, (model, data, ranks, changes) in enumerate(CASES):
        settings = {"model.path": folder / model, "data.train": folder / f"{data}.jsonl", "model.dtype": "bf16"}
        # DeepSpeed prefetches only from its third micro-batch on.
        settings |= {"train.batch_size": 4, "train.steps": 3, "output.dir": folder / f"run-{index}"}
        words = " ".join(f"`{key}={value}`" for key, value in changes.items())
        yield f"{model} | {data} | {ranks} | {words}", settings | changes, ranks


def main() -> None:
    """Print the planned and the measured memory of each case."""
    rows = []
    with scratch_folder() as folder:
        for label, settings, ranks in cases(folder):
            plan, peak = our_plan(settings, "--ranks", ranks), tensor_peak.measure(settings, ranks)
            planned, largest = plan["device_bytes"], max(plan["device"], key=plan["device"].get)
            rows.append([label, largest, f"{planned / MIB:,.0f}", f"{peak / MIB:,.0f}", f"{planned / peak - 1:+.0%}"])
    print(table(["Model", "Data", "Ranks", "Settings", "Largest part", "Planned MiB", "Measured MiB", "Error"], rows))


if __name__ == "__main__":
    main()
