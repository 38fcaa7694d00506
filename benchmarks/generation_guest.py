"""Measures a token on the null GPU for `generation.py`: `generation_guest.py MODEL SOURCE_TREE REPLIES TEMPERATURE`.

It uses only the public API, which every revision has. A token's cost is the difference between a long generation and a
short one, divided by the tokens between them.
"""

import json
import sys
import time
from collections import Counter
from typing import Any

import torch

from benchmarks.nullgpu import counters
from benchmarks.nullgpu.steps import recorder

_SHORT, _LONG, _TRACED, _ROUNDS = 4, 68, 8, 3


def _let_all_hold() -> None:
    """27a3fa9 asks whether all logits are finite, and the null GPU's answers read as False. It still waits for one."""
    original: Any = torch.Tensor.all

    def all_hold(values: torch.Tensor, *arguments: Any, **options: Any) -> Any:
        result = original(values, *arguments, **options)
        return result.cpu().fill_(True) if result.is_cuda and not result.ndim else result

    torch.Tensor.all = all_hold  # type: ignore[method-assign, assignment]


def main(folder: str, tree: str, replies: int, temperature: float) -> None:
    """Print the costs as a line of JSON."""
    _let_all_hold()
    sys.path.insert(0, tree)
    from finetune.api import Sampling, load

    model, questions = load(folder), [f"Question {number}: " + "a word " * (10 + number) for number in range(replies)]

    def generate(tokens: int) -> tuple[float, Counter[str]]:
        counters.take()
        began = time.process_time()
        found = model.generate(questions, Sampling(tokens, temperature), batch_size=replies)
        milliseconds = (time.process_time() - began) * 1e3
        assert [len(reply.token_ids) for reply in found] == [tokens] * replies
        return milliseconds, counters.take()

    def device_ms(tokens: int) -> float:
        tracer = recorder().start_tracing()
        _, counts = generate(tokens)
        recorder().stop_tracing()
        return tracer.summary(counts, 1)["device_ms"]

    generate(_SHORT)
    # Other work on the machine only ever adds to a time.
    rounds = [(generate(_SHORT), generate(_LONG)) for _ in range(_ROUNDS)]
    (short_ms, short), (long_ms, long) = (min(each, key=lambda run: run[0]) for each in zip(*rounds, strict=True))
    steps, added = _LONG - _SHORT, long - short
    costs = {"step_ms": (long_ms - short_ms) / steps, "overall_ms": long_ms / _LONG}
    costs |= {"launches": (added["kernel_launches"] + added["graph_replays"]) / steps}
    costs |= {"syncs": added["host_syncs"] / steps}
    print(json.dumps(costs | {"device_ms": (device_ms(_TRACED) - device_ms(_SHORT)) / (_TRACED - _SHORT)}), flush=True)


if __name__ == "__main__":
    main(sys.argv[1], sys.argv[2], int(sys.argv[3]), float(sys.argv[4]))
