"""Measures the perplexity and the memory of SmolLM2-135M in int8 and nf4: `make bench-quantize ARGS=FILE`."""

import json
import subprocess
import sys

from benchmarks.watch import MIB, finish, memory_status, run_ranks, scratch_folder, table

MODEL, ROWS = "HuggingFaceTB/SmolLM2-135M-Instruct", 100


def _memory(kind: str) -> None:
    from finetune.api import load
    from finetune.models.quantization import bitsandbytes

    bitsandbytes()
    # The first load imports what later ones only use.
    load(MODEL, quantize="nf4").close()
    before = memory_status("RssAnon")
    with load(MODEL, dtype="bf16", quantize=kind or None) as model:  # type: ignore[arg-type]
        finish([model.decoder_bytes[0], memory_status("RssAnon") - before])


def main(data: str) -> None:
    """Evaluate on the file `data` with each kind of quantization, and print a table."""
    rows, plain = [], 0.0
    with scratch_folder({"DS_ACCELERATOR": "cpu", "MALLOC_MMAP_THRESHOLD_": "65536"}):
        for kind in ("", "int8", "nf4"):
            command = [sys.executable, "-m", "finetune", "eval", "--model", MODEL, "--data", data, f"--limit={ROWS}"]
            found = json.loads(
                subprocess.check_output([*command, "--loss-only", "--json", *["--quantize", kind] * bool(kind)])
            )
            plain = plain or found["perplexity"]
            (sizes,) = run_ranks("benchmarks.quantization", ["--memory", kind], 1)
            change = f"{found['perplexity'] / plain - 1:+.1%}"
            rows.append(
                [kind or "none", f"{found['perplexity']:.3f}", change, *(f"{size / MIB:.0f}" for size in sizes)]
            )
    print(f"{found['supervised_tokens']:,} supervised tokens")
    print(table(["`--quantize`", "Perplexity", "Change", "Blocks, MiB", "Growth of the process, MiB"], rows))


if __name__ == "__main__":
    if len(sys.argv) < 2:
        raise SystemExit("Name a data file: make bench-quantize ARGS=alpaca_en_demo.json")
    _memory(sys.argv[2]) if sys.argv[1] == "--memory" else main(sys.argv[1])
