"""Compares our loading with `from_pretrained` under `zero.Init`, for 4 GB on 2 CPU ranks: `make bench-loading`.

Both are measured from after the imports and the start of the process group, until every slice has its values.
"""

import os
import sys
import threading
import time
from collections.abc import Callable
from typing import Any, NoReturn

import torch

from benchmarks import workloads
from benchmarks.watch import MIB, finish, memory_status, our_arguments, run_ranks, scratch_folder, table

RANKS = 2
SIZES = workloads.GLM_4_9B | {"num_hidden_layers": 28, "hidden_size": 2048, "intermediate_size": 6848}
SIZES |= {"num_attention_heads": 16}


def _begin() -> Callable[[], NoReturn]:
    """Start measuring. The returned function ends the rank, and reports its CPU seconds and growth in memory."""
    before = peak = memory_status("RssAnon")

    def sample() -> None:
        nonlocal peak
        while True:
            peak = max(peak, memory_status("RssAnon"))
            time.sleep(0.02)

    def end() -> NoReturn:
        result = [time.process_time() - began, max(peak, memory_status("RssAnon")) - before]
        torch.distributed.barrier()
        finish(result)

    threading.Thread(target=sample, daemon=True).start()
    began = time.process_time()
    return end


def _ours(arguments: list[str]) -> None:
    from finetune.cli.rank import run_rank
    from finetune.distributed.zero import construction
    from finetune.training import run as training_run

    open_run, output = training_run.RunSpec.open, os.dup(1)

    def begin_and_open(*inputs: Any) -> Any:
        end = _begin()

        def end_on_screen(*_model: Any, **_options: Any) -> None:
            os.dup2(output, 1)
            end()

        construction.check_materialized = end_on_screen
        return open_run(*inputs)

    training_run.RunSpec.open = begin_and_open  # type: ignore[assignment, method-assign]
    run_rank(arguments)


def _theirs(model: str) -> None:
    from transformers import GlmForCausalLM
    from transformers.integrations import HfDeepSpeedConfig

    from finetune.distributed.zero.startup import join_group

    join_group()
    end = _begin()
    settings = {"zero_optimization": {"stage": 3}, "bf16": {"enabled": True}, "train_micro_batch_size_per_gpu": 1}
    # While this lives, from_pretrained builds under zero.Init.
    _alive = HfDeepSpeedConfig(settings)
    _loaded = GlmForCausalLM.from_pretrained(model, dtype=torch.bfloat16)
    end()


def main() -> None:
    """Print the CPU time and the growth in anonymous memory for each way of loading."""
    with scratch_folder() as folder:
        model = workloads.write_native(folder / "model", SIZES)
        share = sum(file.stat().st_size for file in model.glob("*.safetensors")) / RANKS
        settings = {"model.path": model, "model.dtype": "bf16", "output.dir": folder / "run"}
        settings |= {"data.train": workloads.write_data(folder / "data.jsonl", [100] * 8)}
        ways: dict[str, list[Any]] = {
            "`from_pretrained` under `zero.Init`": [model],
            "glm-finetune, LoRA": our_arguments(settings),
            "glm-finetune, full tuning": our_arguments(settings | {"tune.language": "full"}),
        }
        # Tokenize the data and compile DeepSpeed's kernel, which are no part of loading.
        run_ranks("benchmarks.loading", our_arguments(settings), RANKS)
        rows = []
        for label, arguments in ways.items():
            seconds, growth = zip(*run_ranks("benchmarks.loading", arguments, RANKS), strict=True)
            rows.append([label, f"{sum(seconds):.1f}", f"{max(growth) / MIB:,.0f}", f"{max(growth) / share:.2f}"])
    heading = ["", "CPU seconds, both ranks", "Growth of a rank, MiB", f"Of its share, {share / MIB:,.0f} MiB"]
    print(table(heading, rows))


if __name__ == "__main__":
    if len(sys.argv) == 1:
        main()
    elif len(sys.argv) == 2:
        _theirs(sys.argv[1])
    else:
        _ours(sys.argv[1:])
