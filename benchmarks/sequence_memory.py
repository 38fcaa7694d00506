"""Measures activation memory on CPU ranks, as ranks share a sequence and as GLM-5's grows: `make bench-sequence`.

Activation memory is the peak of torch's allocator on the fullest rank, less that of the same run on 16 tokens.
"""

from pathlib import Path
from typing import Any

from benchmarks import tensor_peak, workloads
from benchmarks.watch import MIB, scratch_folder, table

_SHORTEST = 16
_DENSE = workloads.SMALL | {"vocab_size": 512}
_SPARSE = {"num_hidden_layers": 4, "hidden_size": 256, "intermediate_size": 512, "vocab_size": 512}
_SPARSE |= {"num_attention_heads": 4, "num_key_value_heads": 4, "q_lora_rank": 96, "kv_lora_rank": 32}
_SPARSE |= {"qk_nope_head_dim": 48, "qk_rope_head_dim": 16, "v_head_dim": 64}
_SPARSE |= {"index_topk": 128, "index_n_heads": 8, "index_head_dim": 32} | workloads.EXPERTS
_SPARSE |= {"moe_intermediate_size": 128}


def _activation_bytes(model: Path, ranks: int, lengths: list[int], recomputes: bool) -> list[int]:
    peaks = []
    for length in (_SHORTEST, *lengths):
        name = f"{model.name}-{ranks}-{length}-{recomputes}"
        settings: dict[str, Any] = {"model.path": model, "model.dtype": "fp32", "output.dir": model.parent / name}
        settings |= {"data.train": workloads.write_data(model.parent / f"{name}.jsonl", [length])}
        settings |= {"data.max_length": length, "train.steps": 1, "train.activation_checkpointing": recomputes}
        peaks.append(tensor_peak.measure(settings | {"parallel.sequence": ranks, "deepspeed": "zero2.json"}, ranks))
    return [peak - peaks[0] for peak in peaks[1:]]


def main() -> None:
    """Print each pair of runs, with the ratio of their activation memory."""
    rows = []
    with scratch_folder() as folder:
        dense = workloads.write_native(folder / "dense", _DENSE)
        sparse = workloads.write_native(folder / "sparse", _SPARSE, "glm_moe_dsa")
        for recomputes in (False, True):
            shared = [_activation_bytes(dense, ranks, [4096], recomputes)[0] for ranks in (1, 4)]
            longer = _activation_bytes(sparse, 1, [512, 5120], recomputes)
            for label, (before, after) in (
                ("`glm` at 4,096 tokens, from 1 rank to 4", shared),
                ("`glm_moe_dsa` on 1 rank, from 512 tokens to 5,120", longer),
            ):
                figures = f"{before / MIB:.0f}", f"{after / MIB:.0f}", f"{after / before:.2f}"
                rows.append([label, "On" if recomputes else "Off", *figures])
    print(table(["Change", "Activation checkpointing", "MiB before", "MiB after", "Ratio"], rows))


if __name__ == "__main__":
    main()
