"""Times a step with LoRA on 64 routed experts, beside one with frozen experts: `make bench-expert-lora`."""

import statistics
import subprocess
import sys
from collections.abc import Mapping
from typing import Any
from unittest.mock import patch

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from benchmarks import workloads
from benchmarks.watch import MIB, finish, our_arguments, our_command, our_metrics, run_ranks, scratch_folder, table
from finetune.cli.rank import run_rank

SIZES = workloads.SMALL | workloads.EXPERTS | {"n_routed_experts": 64, "moe_intermediate_size": 256, "vocab_size": 512}
_STEPS, _ROUNDS = 6, 3


class _LargestNewTensor(TorchDispatchMode):
    """Notes the size of the largest result of an operator that is no view of its arguments."""

    nbytes = 0

    def __torch_dispatch__(self, operator: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = operator(*args, **(kwargs or {}))
        given, made = (
            {each.untyped_storage().data_ptr(): each for each in tree_leaves(tree) if torch.is_tensor(each)}
            for tree in ((args, kwargs), result)
        )
        self.nbytes = max([self.nbytes, *(made[address].nbytes for address in made.keys() - given.keys())])
        return result


def largest_new_tensor(settings: Mapping[str, Any]) -> int:
    """Train on one rank, and return the bytes of the largest tensor that a forward or backward pass made."""
    return run_ranks(__spec__.name, our_arguments(settings), 1, timeout=600)[0]


def _watched_rank() -> None:
    from finetune.training import step

    largest, accumulate = _LargestNewTensor(), step.accumulate_gradients

    def watched(*arguments: Any) -> Any:
        with largest:
            return accumulate(*arguments)

    with patch.object(step, "accumulate_gradients", watched):
        if run_rank(sys.argv[1:]):
            raise SystemExit(1)
    finish(largest.nbytes)


def main() -> None:
    """Run both kinds of step in turn, and print their median times and their largest tensors."""
    with scratch_folder() as folder:
        model = workloads.write_native(folder / "model", SIZES, "glm4_moe")
        common: dict[str, Any] = {
            "model.path": model,
            "data.train": workloads.write_data(folder / "rows.jsonl", [256] * 8),
        }
        common |= {"model.dtype": "fp32", "train.steps": _STEPS}
        seconds: dict[bool, list[float]] = {False: [], True: []}
        for number in range(_ROUNDS):
            for adapted, found in seconds.items():
                settings = common | {"lora.experts": adapted, "output.dir": (run := folder / f"{adapted}-{number}")}
                subprocess.run(our_command("train", settings, "--ranks", 1), check=True, stdout=subprocess.DEVNULL)
                found += [line["seconds"] for line in our_metrics(run)[1:]]
        rows, frozen = [], statistics.median(seconds[False])
        for adapted, label in ((False, "Frozen"), (True, "With LoRA")):
            median, watched = statistics.median(seconds[adapted]), folder / f"{adapted}-watched"
            largest = largest_new_tensor(common | {"lora.experts": adapted, "train.steps": 1, "output.dir": watched})
            rows.append([label, f"{median:.2f}", f"{median / frozen:.2f}", f"{largest / MIB:.0f}"])
    print(table(["Experts", "Seconds a step", "Over frozen", "Largest new tensor, MiB"], rows))
    down = 4 * SIZES["n_routed_experts"] * SIZES["hidden_size"] * SIZES["moe_intermediate_size"] / MIB
    print(f"\nA layer's experts: {2 * down:.0f} MiB of gate and up projections, {down:.0f} MiB of down projections.")


if __name__ == "__main__":
    _watched_rank() if sys.argv[1:] else main()
