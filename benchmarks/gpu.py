"""LoRA and QLoRA on one card, with random weights at the real sizes of glm-4-9b and glm-4v-9b: `make bench-gpu`.

It needs no network, and writes 28 GB into TMPDIR. With `--tiny` it runs anywhere.
"""

import argparse
import shutil
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from benchmarks import workloads
from benchmarks.watch import GIB, finish, our_arguments, our_metrics, our_plan, run_ranks, scratch_folder, table
from finetune.cli.rank import run_rank
from finetune.runtime.ranks import expect_varying_sizes

ROWS_IN_A_STEP, STEPS_IN_AN_EPOCH = 8, 3
# What tensors can have of a card of 24 or 16 GB, once the CUDA context has its share.
CARDS = {24: 22.5 * GIB, 16: 14.5 * GIB}
TINY = workloads.SMALL | {"num_hidden_layers": 2, "hidden_size": 64, "intermediate_size": 96, "vocab_size": 512}
TINY_TOWER = workloads.SMALL_TOWER | {"num_hidden_layers": 2, "image_size": 56}
Result = tuple[str, float, int, int | None]
"""A label, tokens a second, and the measured and the planned peak."""


def _rank(arguments: list[str]) -> None:
    expect_varying_sizes()
    import torch

    for card, tensors in CARDS.items():
        if f"train.device_memory_gib={card}" in arguments and torch.cuda.is_available():
            total = torch.cuda.get_device_properties(0).total_memory
            torch.cuda.set_per_process_memory_fraction(min(tensors / total, 1.0))
    finish(run_rank(arguments))


def _ours(label: str, folder: Path, model: str, changes: dict[str, Any]) -> Iterator[Result]:
    run = folder / "run"
    for earlier in (run, folder / "cache" / "features"):
        shutil.rmtree(earlier, ignore_errors=True)
    settings = {"model.path": folder / model, "data.train": folder / f"{model}.jsonl", "model.dtype": "bf16"}
    settings |= {"train.batch_size": ROWS_IN_A_STEP, "train.epochs": 2, "output.dir": run} | changes
    try:
        run_ranks("benchmarks.gpu", our_arguments(settings), 1)
    except SystemExit as failure:
        # Running out of memory under the cap is a result, and the other runs are still worth having.
        print(failure, file=sys.stderr)
        yield f"{label}: FAILED", 0, 0, None
        return
    lines, planned = our_metrics(run), our_plan(settings, "--ranks", 1)["device_bytes"]
    if any(line.get("skipped") for line in lines):
        raise SystemExit(f"{label}: a step was not finite")
    first, second = lines[1:STEPS_IN_AN_EPOCH], lines[STEPS_IN_AN_EPOCH:]
    for suffix, own in (
        {", new images": first, ", images seen before": second} if model == "vision" else {"": second}
    ).items():
        speed = sum(line["tokens"] for line in own) / sum(line["seconds"] for line in own)
        yield label + suffix, speed, lines[-1]["peak_memory_bytes"], planned


def _results(folder: Path, sizes: dict[str, int], tower: dict[str, Any], length: int) -> Iterator[Result]:
    text = workloads.write_legacy(folder / "text", sizes)
    vision = workloads.write_legacy(folder / "vision", sizes, tower, weights=False)
    workloads.write_weights(vision, shared=text)
    native = workloads.write_native(folder / "native", sizes, weights=False)
    rows, image = ROWS_IN_A_STEP * STEPS_IN_AN_EPOCH, (tower["image_size"] // tower["patch_size"] // 2) ** 2 + 2
    workloads.write_data(folder / "text.jsonl", [length] * rows)
    workloads.write_data(folder / "vision.jsonl", [length - image] * rows, images=True)
    yield from _ours("glm-4-9b", folder, "text", {})
    yield from _ours("glm-4v-9b", folder, "vision", {})
    yield from _ours("glm-4v-9b under a 24 GB cap", folder, "vision", {"train.device_memory_gib": 24})
    quantized = {"model.quantize": "nf4", "train.device_memory_gib": 16}
    yield from _ours("glm-4v-9b in nf4 under a 16 GB cap", folder, "vision", quantized)
    for label, model in (("glm-4-9b", native), ("glm-4v-9b", vision)):
        ((speed, peak),) = run_ranks("benchmarks.plain_loop", [model, length, ROWS_IN_A_STEP], 1)
        yield f"{label}, plain loop", speed, peak, None


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tiny", action="store_true", help="check the benchmark itself, on tiny models")
    parser.add_argument("--peak-tflops", type=float, default=989, help="the card's, in bf16 (default: an H100's)")
    options = parser.parse_args()
    import torch

    if not (options.tiny or torch.cuda.is_available()):
        raise SystemExit("There is no GPU. To check the benchmark on the CPU, add ARGS=--tiny.")
    sizes, tower, length = (
        (TINY, TINY_TOWER, 64) if options.tiny else (workloads.GLM_4_9B, workloads.GLM_4V_TOWER, 2048)
    )
    share_of_peak = workloads.flops_per_token(sizes, length) / (options.peak_tflops * 1e12)
    rows = []
    with scratch_folder({}) as folder:
        for label, speed, peak, planned in _results(folder, sizes, tower, length):
            memory = [f"{size / GIB:.2f}" if size else "" for size in (peak, planned)]
            rows.append([label, f"{speed:,.0f}", f"{speed * share_of_peak:.1%}", *memory])
            print(*rows[-1], sep="  ", file=sys.stderr)
    print(torch.cuda.get_device_name() if torch.cuda.is_available() else "CPU", f"with torch {torch.__version__}")
    print(table(["", "Tokens/s", "Utilisation", "Peak GiB", "Planned GiB"], rows))


if __name__ == "__main__":
    _rank(sys.argv[1:]) if "--recipe" in sys.argv else main()
