"""Measures LoRA and QLoRA on one GPU, with random weights the size of glm-4-9b and glm-4v-9b: `make bench-gpu`.

It needs no network, and writes up to 28 GB into TMPDIR. Each case prints its rows as it ends, and one that fails does
not stop the others. With `--tiny` it runs anywhere.
"""

import argparse
import shutil
import sys
import traceback
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any
from unittest.mock import patch

from benchmarks import workloads
from benchmarks.watch import GIB, finish, our_arguments, our_metrics, our_plan, run_ranks, scratch_folder, table
from finetune.cli.rank import run_rank
from finetune.distributed.environment import expect_varying_sizes

STEPS_IN_AN_EPOCH = 3
# Tensors can use this much of a GPU of 24 or 16 GB, after the CUDA context has taken its share.
CARDS = {24: 22.5 * GIB, 16: 14.5 * GIB}
TINY = workloads.SMALL | {"num_hidden_layers": 2, "hidden_size": 64, "intermediate_size": 96, "vocab_size": 512}
TINY_ENCODER = workloads.SMALL_ENCODER | {"num_hidden_layers": 2, "image_size": 56}
_RUN_SECONDS = 400
# Two runs in bf16 that differ only in their kernels should stay closer than this.
_LOSS_TOLERANCE = 0.01


@dataclass(frozen=True)
class Result:
    """One row of the table."""

    label: str
    length: int
    tokens_per_second: float
    peak_bytes: int
    planned_bytes: int | None = None
    remark: str = ""


@dataclass
class Bench:
    """The models, each written when a case first needs it, and the runs on them."""

    folder: Path
    sizes: dict[str, int]
    encoder: dict[str, Any]
    long: int
    short: int
    fast_kernels: list[str] = field(default_factory=list)
    """These are the fast kernels of the latest run."""
    rejected_kernels: dict[str, str] = field(default_factory=dict)
    """These failed their check in any run of the current case, each with what went wrong."""

    @cached_property
    def text(self) -> Path:
        """The folder of the text model, in the layout of glm-4-9b."""
        return workloads.write_legacy(self.folder / "text", self.sizes)

    @cached_property
    def vision(self) -> Path:
        """The folder of the vision model, which shares the text model's weight files."""
        model = workloads.write_legacy(self.folder / "vision", self.sizes, self.encoder, weights=False)
        workloads.write_weights(model, shared=self.text)
        return model

    def train(self, model: Path, rows: int, length: int, changes: dict[str, Any]) -> tuple[list[dict[str, Any]], int]:
        """Train for two epochs. Return the metrics of each step, and the planned peak."""
        run, has_images = self.folder / "run", model.name == "vision"
        for earlier in (run, self.folder / "cache" / "features"):
            shutil.rmtree(earlier, ignore_errors=True)
        image = (self.encoder["image_size"] // self.encoder["patch_size"] // 2) ** 2 + 2
        lengths = [length - image * has_images] * rows * STEPS_IN_AN_EPOCH
        data = workloads.write_data(self.folder / f"{model.name}-{rows}-{length}.jsonl", lengths, images=has_images)
        settings = {"model.path": model, "data.train": data, "model.dtype": "bf16", "output.dir": run}
        settings |= {"train.batch_size": rows, "train.epochs": 2} | changes
        ((status, self.fast_kernels, rejected),) = run_ranks("benchmarks.gpu", our_arguments(settings), 1, _RUN_SECONDS)
        if status or rejected:
            print((run / "logs" / "rank-0.log").read_text()[-6000:], file=sys.stderr)
        if status:
            raise SystemExit(f"the run ended with status {status}")
        self.rejected_kernels |= rejected
        lines = our_metrics(run)
        if any(line.get("skipped") for line in lines):
            raise SystemExit("a step was not finite")
        return lines, our_plan(settings, "--ranks", 1)["device_bytes"]

    def ours(self, label: str, model: Path, rows: int, length: int, **changes: Any) -> Iterator[Result]:
        """Time the second epoch and, with images, the first one without its first step."""
        lines, planned = self.train(model, rows, length, changes)
        first, second = lines[1:STEPS_IN_AN_EPOCH], lines[STEPS_IN_AN_EPOCH:]
        epochs = {", new images": first, ", images seen before": second} if model.name == "vision" else {"": second}
        for suffix, own in epochs.items():
            remark = f"fast kernels: {', '.join(self.fast_kernels) or 'none'}"
            yield Result(label + suffix, length, _speed(own), lines[-1]["peak_memory_bytes"], planned, remark)

    def kernels(self) -> Iterator[Result]:
        """Run case b with the fast kernels and with the plain operations, and compare their losses."""
        runs = {name: self.train(self.text, 16, self.short, {"model.kernels": name}) for name in ("auto", "torch")}
        losses = ([line["loss"] for line in lines] for lines, _ in runs.values())
        gap = max(abs(fast / plain - 1) for fast, plain in zip(*losses, strict=True))
        for name, (lines, planned) in runs.items():
            remark = (
                f"losses {' '.join(format(line['loss'], '.4f') for line in lines)}; they differ by {gap:.1e} at most"
            )
            figures = _speed(lines[STEPS_IN_AN_EPOCH:]), lines[-1]["peak_memory_bytes"], planned
            yield Result(f"glm-4-9b, case b with model.kernels={name}", self.short, *figures, remark)
        if gap > _LOSS_TOLERANCE:
            raise SystemExit(f"the losses differ by more than {_LOSS_TOLERANCE:.0%}")

    def plain_loop(self, label: str, model: Path) -> Iterator[Result]:
        """Run the baseline, which makes random weights of its own."""
        ((speed, peak),) = run_ranks("benchmarks.plain_loop", [model, self.long, 8], 1, timeout=_RUN_SECONDS)
        yield Result(f"{label}, plain loop", self.long, speed, peak)


def _speed(lines: list[dict[str, Any]]) -> float:
    return sum(line["tokens"] for line in lines) / sum(line["seconds"] for line in lines)


def _capped(bench: Bench, label: str, card: int, quantize: str) -> Iterator[Result]:
    changes = {"train.device_memory_gib": card, "model.quantize": quantize}
    return bench.ours(label, bench.vision, 8, bench.long, **changes)


CASES: dict[str, Callable[[Bench], Iterator[Result]]] = {
    "a": lambda bench: bench.ours("glm-4-9b, a: 8 long rows", bench.text, 8, bench.long),
    "b": lambda bench: bench.ours("glm-4-9b, b: 16 short rows", bench.text, 16, bench.short),
    "kernels": Bench.kernels,
    "d": lambda bench: bench.ours("glm-4v-9b, d: 16 long rows", bench.vision, 16, bench.long),
    "24gb": lambda bench: _capped(bench, "glm-4v-9b under a 24 GB cap", 24, "null"),
    "16gb": lambda bench: _capped(bench, "glm-4v-9b in nf4 under a 16 GB cap", 16, "nf4"),
    "plain-text": lambda bench: bench.plain_loop(
        "glm-4-9b", workloads.write_native(bench.folder / "native", bench.sizes, weights=False)
    ),
    "plain-vision": lambda bench: bench.plain_loop(
        "glm-4v-9b", workloads.write_legacy(bench.folder / "plain", bench.sizes, bench.encoder, weights=False)
    ),
}


def _rank(arguments: list[str]) -> None:
    expect_varying_sizes()
    import torch

    from finetune.kernels.selection import KernelChoice
    from finetune.training import setup

    for card, tensors in CARDS.items():
        if f"train.device_memory_gib={card}" in arguments and torch.cuda.is_available():
            total = torch.cuda.get_device_properties(0).total_memory
            torch.cuda.set_per_process_memory_fraction(min(tensors / total, 1.0))
    choose, choices = setup.checked_kernels, [KernelChoice()]

    def choose_and_note(*inputs: Any) -> KernelChoice:
        choices.append(choose(*inputs))
        return choices[-1]

    with patch.object(setup, "checked_kernels", choose_and_note):
        status = run_rank(arguments)
    finish([status, sorted(choices[-1].fast), choices[-1].rejected])


def _print_row(*cells: str) -> None:
    print(f"| {' | '.join(cells)} |", flush=True)


def _run_case(name: str, bench: Bench, peak_flops: float) -> bool:
    """Print a case's rows, or why it failed. Return whether it succeeded."""
    bench.rejected_kernels.clear()
    try:
        for result in CASES[name](bench):
            utilisation = result.tokens_per_second * workloads.flops_per_token(bench.sizes, result.length) / peak_flops
            memory = (f"{size / GIB:.2f}" if size else "" for size in (result.peak_bytes, result.planned_bytes))
            _print_row(result.label, f"{result.tokens_per_second:,.0f}", f"{utilisation:.1%}", *memory, result.remark)
        if bench.rejected_kernels:
            raise SystemExit("; ".join(f"{kernel} {failure}" for kernel, failure in bench.rejected_kernels.items()))
    except (Exception, SystemExit) as failure:
        traceback.print_exc()
        _print_row(f"{name}: FAILED", "", "", "", "", str(failure).partition("\n")[0])
        return False
    return True


def main() -> int:
    """Run the chosen cases, and return 1 if any of them failed."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=f"any of {', '.join(CASES)} (default: all)")
    parser.add_argument("--tiny", action="store_true", help="check the benchmark itself, on tiny models")
    parser.add_argument("--peak-tflops", type=float, default=989, help="the GPU's bf16 peak (default: an H100's)")
    options = parser.parse_args()
    if unknown := set(options.cases) - set(CASES):
        parser.error(f"there is no case {min(unknown)}. The cases are {', '.join(CASES)}")
    import torch

    if not (options.tiny or torch.cuda.is_available()):
        raise SystemExit("There is no GPU. To check the benchmark on the CPU, add ARGS=--tiny.")
    print(torch.cuda.get_device_name() if torch.cuda.is_available() else "CPU", f"with torch {torch.__version__}")
    print(table(["", "Tokens/s", "Utilisation", "Peak GiB", "Planned GiB", "Remark"], []), flush=True)
    with scratch_folder({}) as folder:
        real = Bench(folder, workloads.GLM_4_9B, workloads.GLM_4V_ENCODER, 2048, 200)
        bench = Bench(folder, TINY, TINY_ENCODER, 64, 20) if options.tiny else real
        succeeded = [_run_case(name, bench, options.peak_tflops * 1e12) for name in options.cases or CASES]
    return int(not all(succeeded))


if __name__ == "__main__":
    if "--recipe" in sys.argv:
        _rank(sys.argv[1:])
    sys.exit(main())
