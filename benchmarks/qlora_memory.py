"""Measures the quantized bytes that each of 2 CPU ranks holds while it trains: `make bench-qlora-memory`."""

import os
import sys
from typing import Any, NamedTuple

from benchmarks import workloads
from benchmarks.watch import MIB, finish, memory_status, our_arguments, run_ranks, scratch_folder, table

SIZES = workloads.SMALL | {"num_hidden_layers": 24, "hidden_size": 2048, "intermediate_size": 6848}
SIZES |= {"num_attention_heads": 16, "head_dim": 128}


class Held(NamedTuple):
    """The bytes that one rank holds after its last step."""

    own_quantized: int
    all_quantized: int
    grown: int


def _rank(arguments: list[str]) -> None:
    import finetune.cli.rank
    from finetune.models.quantization import QuantizedLinear
    from finetune.training.trainer import Trainer

    output = os.dup(1)

    def report(trainer: Trainer, *_line: Any) -> None:
        layers: list[Any] = [each for each in trainer.engine.model.modules() if isinstance(each, QuantizedLinear)]
        held = sum(
            each.untyped_storage().nbytes() for layer in layers for each in (layer.weight, layer.weight.ds_tensor)
        )
        figures = [held, sum(layer.layout.nbytes for layer in layers), memory_status("RssAnon") - before]
        trainer.group.all_gather_object(None)
        os.dup2(output, 1)
        finish(figures)

    Trainer._save = report  # type: ignore[assignment, method-assign]
    before = memory_status("RssAnon")
    finetune.cli.rank.run_rank(arguments)


def measure(sizes: dict[str, Any]) -> list[Held]:
    """Train a model of these sizes in nf4 for two steps, and return what each rank holds."""
    with scratch_folder() as folder:
        settings = {"model.path": workloads.write_legacy(folder / "model", sizes), "model.quantize": "nf4"}
        settings |= {"data.train": workloads.write_data(folder / "data.jsonl", [64] * 2), "output.dir": folder / "run"}
        found = run_ranks("benchmarks.qlora_memory", our_arguments(settings | {"train.steps": 2}), 2)
    return [Held(*each) for each in found]


def main() -> None:
    """Print each rank's share of the quantized weights, and its growth in memory."""
    found = measure(SIZES)
    print(f"The quantized layers have {found[0].all_quantized / MIB:,.0f} MiB in nf4.")
    rows = [
        [rank, f"{held / MIB:,.0f}", f"{held / whole:.3f}", f"{grown / MIB:,.0f}"]
        for rank, (held, whole, grown) in enumerate(found)
    ]
    print(table(["Rank", "Quantized MiB held", "Share", "Growth of anonymous memory, MiB"], rows))


if __name__ == "__main__":
    _rank(sys.argv[1:]) if sys.argv[1:] else main()
