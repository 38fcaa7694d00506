"""Compares glm-finetune with LLaMA-Factory, in turn, on one workload and 2 CPU ranks: `make bench`.

Each run has two epochs, and the second is timed. An epoch holds each conversation once, however a toolkit packs them.
"""

import argparse
import os
import shutil
import statistics
import sys
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from benchmarks import peer, workloads
from benchmarks.watch import MIB, ROOT, Moment, our_command, our_metrics, scratch_folder, table, watch
from finetune.distributed.hardware import is_slow_on_cpu

RANKS, BATCH, EPOCHS = 2, 8, 2
OURS, VISION, CACHED = "glm-finetune", "glm-finetune, glm-4v, new images", "glm-finetune, glm-4v, images seen before"
PEER_FILES = {"ZeRO-2": "zero2.json", "ZeRO-3 with the optimizer offloaded": "zero3_offload.json"}


class Figures(NamedTuple):
    """The results of one run of one toolkit."""

    tokens_per_second: float
    cpu_milliseconds_per_token: float
    peak_mebibytes: float
    seconds_to_first_step: float

    @classmethod
    def between(cls, first: Moment, start: Moment, end: Moment, tokens: int) -> "Figures":
        """Compute the figures for `tokens` trained from `start` to `end`. `first` is the end of step 1."""
        cpu = 1000 * (end.cpu_seconds - start.cpu_seconds) / tokens
        return cls(tokens / (end.seconds - start.seconds), cpu, end.peak_bytes / MIB, first.seconds)


def _ours(folder: Path, model: Path, data: Path, dtype: str) -> dict[str, Figures]:
    run, steps = folder / "ours", -(-len(data.read_text().splitlines()) // BATCH)
    shutil.rmtree(run, ignore_errors=True)
    shutil.rmtree(folder / "cache" / "features", ignore_errors=True)
    settings = {"model.path": model, "model.dtype": dtype, "data.train": data, "output.dir": run}
    # One more step, so that the ranks are still there when the last timed one is seen.
    settings |= {"train.batch_size": BATCH, "train.steps": EPOCHS * steps + 1}
    command = our_command("train", settings, "--ranks", RANKS)
    first, middle, last = watch(command, {}, run / "metrics.jsonl", (1, steps, EPOCHS * steps))
    tokens = [line["tokens"] for line in our_metrics(run)]
    second_epoch = Figures.between(first, middle, last, sum(tokens[steps : 2 * steps]))
    if model.name == "text":
        return {OURS: second_epoch}
    return {VISION: Figures.between(first, first, middle, sum(tokens[1:steps])), CACHED: second_epoch}


def _peer(
    folder: Path, model: Path, data: Path, dtype: str, home: Path, stage: str
) -> Callable[[], dict[str, Figures]]:
    """Warm the peer's caches, and return a function that measures one run of it.

    Two packs of 1,024 tokens make a step of about 8 conversations.
    """
    (folder := folder / Path(PEER_FILES[stage]).stem).mkdir()
    run = folder / "run"
    settings = {"cutoff_len": 1024, "neat_packing": True, "tokenized_path": folder / "tokenized", "output_dir": run}
    settings |= {"per_device_train_batch_size": 1, "gradient_accumulation_steps": 1, "num_train_epochs": EPOCHS}
    file = peer.write_settings(folder, model, data, PEER_FILES[stage], bf16=dtype == "bf16", **settings)
    command = [home / "bin/llamafactory-cli", "train", file]
    environment = {"FORCE_TORCHRUN": "1", "NPROC_PER_NODE": str(RANKS), "HF_HOME": str(folder / "hub")}
    environment |= {"PATH": f"{home / 'bin'}{os.pathsep}{os.environ['PATH']}", "PYTHONPATH": str(peer.CPU_SHIM)}
    # Two environments would each compile DeepSpeed's kernels over the other's.
    environment |= {"TORCH_EXTENSIONS_DIR": str(home / "extensions")}
    log = run / "trainer_log.jsonl"
    watch([*command, "max_steps=2"], environment, log, [1])
    packs = peer.packed_tokens(folder)
    steps = -(-len(packs) // RANKS)
    # Its sampler repeats packs to fill the last step. They count in its favour.
    tokens = sum(packs) + max(packs) * (steps * RANKS - len(packs))
    print(f"{peer.NAME} made {len(packs)} packs with {sum(packs):,} real tokens", file=sys.stderr)

    def measure() -> dict[str, Figures]:
        shutil.rmtree(run)
        words = [*command, f"max_steps={EPOCHS * steps + 1}"]
        first, middle, last = watch(words, environment, log, (1, steps, EPOCHS * steps))
        return {f"{peer.NAME}, {stage}": Figures.between(first, middle, last, tokens)}

    return measure


def main() -> None:
    """Run each toolkit several times, and print the medians."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--peer", type=Path, default=ROOT / ".venv-peer", help="the peer's venv, built if missing")
    parser.add_argument("--dtype", choices=("bf16", "fp32"), default="fp32" if is_slow_on_cpu("bf16") else "bf16")
    options = parser.parse_args()
    dtype = options.dtype
    peer.install(home := options.peer.absolute())
    results: dict[str, list[Figures]] = {}
    with scratch_folder() as folder:
        lengths = workloads.log_normal_lengths()
        text = workloads.write_native(folder / "text", workloads.SMALL)
        vision = workloads.write_legacy(folder / "vision", workloads.SMALL, workloads.SMALL_ENCODER)
        data = workloads.write_data(folder / "text.jsonl", lengths)
        pictured = workloads.write_data(folder / "vision.jsonl", lengths[:64], images=True)
        print(
            f"{len(lengths)} conversations with {sum(lengths):,} tokens, in {dtype}. Warming the caches.",
            file=sys.stderr,
        )
        runs = [lambda: _ours(folder, text, data, dtype), lambda: _ours(folder, vision, pictured, dtype)]
        for run in runs:
            run()
        runs[1:1] = [_peer(folder, text, data, dtype, home, stage) for stage in PEER_FILES]
        for run in runs * options.repeats:
            for label, figures in run().items():
                print(f"{label}: {', '.join(f'{figure:,.2f}' for figure in figures)}", file=sys.stderr)
                results.setdefault(label, []).append(figures)
    medians = {label: list(map(statistics.median, zip(*each, strict=True))) for label, each in results.items()}
    formats = (",.0f", ".2f", ",.0f", ".1f")
    rows = []
    for label, figures in medians.items():
        rows.append([label, *map(format, figures, formats)])
        if label.startswith(peer.NAME):
            rows.append(["Ours over that", *(f"{a / b:.2f}" for a, b in zip(medians[OURS], figures, strict=True))])
    print(table(["", "Tokens/s", "CPU ms a token", "Peak MiB a rank", "Seconds to step 1"], rows))


if __name__ == "__main__":
    main()
