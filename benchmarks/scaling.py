"""Measures time and memory at 10x the sequence length, and at 10x the vocabulary: `make bench-scaling`."""

import statistics
import subprocess
import time

import torch
from torch.nn.functional import scaled_dot_product_attention

from benchmarks import tensor_peak, workloads
from benchmarks.watch import MIB, our_command, our_metrics, scratch_folder, table

LENGTH, VOCABULARY = 1024, workloads.SMALL["vocab_size"]


def _attention_seconds(length: int) -> float:
    """Time torch's attention alone, forward and backward, in all layers. It is quadratic in the length."""
    sizes = workloads.SMALL
    counts = (sizes["num_attention_heads"], sizes["num_key_value_heads"], sizes["num_key_value_heads"])
    query, key, value = (torch.randn(1, length, n, sizes["head_dim"]).bfloat16().transpose(1, 2) for n in counts)
    times = []
    for _ in range(sizes["num_hidden_layers"]):
        began = time.perf_counter()
        output = scaled_dot_product_attention(query.requires_grad_(), key, value, is_causal=True, enable_gqa=True)
        output.backward(torch.ones_like(output))
        times.append(time.perf_counter() - began)
    return statistics.median(times) * len(times)


def main() -> None:
    """Print the work, time and memory of each size, and their ratios to the smallest."""
    figures = {}
    torch.set_num_threads(1)
    with scratch_folder() as folder:
        for length, words in ((LENGTH, VOCABULARY), (10 * LENGTH, VOCABULARY), (LENGTH, 10 * VOCABULARY)):
            sizes, name = workloads.SMALL | {"vocab_size": words}, f"{length}-{words}"
            settings = {
                "model.path": workloads.write_native(folder / name, sizes),
                "model.dtype": "bf16",
                "data.train": workloads.write_data(folder / f"{name}.jsonl", [length]),
                "data.max_length": length,
                "train.activation_checkpointing": False,
            }
            timed = settings | {"train.steps": 6 if length == LENGTH else 3, "output.dir": folder / f"{name}-timed"}
            subprocess.run(our_command("train", timed, "--ranks", 1), check=True, stdout=subprocess.DEVNULL)
            seconds = statistics.median(line["seconds"] for line in our_metrics(folder / f"{name}-timed")[1:])
            peak = tensor_peak.measure(settings | {"train.steps": 1, "output.dir": folder / f"{name}-weighed"}, 1)
            work = length * workloads.flops_per_token(sizes, length, workloads.ANSWER_SHARE)
            figures[length, words] = (work / 1e9, seconds, _attention_seconds(length), peak / MIB)
    first = figures[LENGTH, VOCABULARY]
    rows = [
        [
            f"{length:,}",
            f"{words:,}",
            *(f"{a:,.{2 * (a < 50)}f} ({a / b:.1f}x)" for a, b in zip(own, first, strict=True)),
        ]
        for (length, words), own in figures.items()
    ]
    print(table(["Tokens", "Vocabulary", "GFLOP", "Seconds", "Attention alone", "Peak MiB of tensors"], rows))


if __name__ == "__main__":
    main()
