"""Measures generation: `make bench-generation`.

`null` is the host's cost of a token of glm-4-9b on a null H100, beside an earlier revision that is run in turn. Device
times there are modelled, not measured. `cpu` is SmolLM2-135M's speed on the CPU, beside transformers' `generate`.
"""

import argparse
import json
import sys
import time
from collections.abc import Callable
from functools import partial
from typing import Any

from benchmarks.null_speed import check_out, on_null_gpu, write_model
from benchmarks.watch import ROOT, scratch_folder, table

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_REPLIES = (1, 8, 32)
_MAX_NEW_TOKENS, _ROUNDS = 192, 3
_TOPICS = ("the Moon", "honey bees", "Paris", "a bicycle", "volcanoes", "the violin", "chess", "green tea")
_BACKGROUND = "I am preparing a talk for a class of ten-year-olds, who ask a lot of questions and get bored quickly. "
# The replies to these run from a few tokens to the limit.
_QUESTIONS = (
    "Answer with one word: do you know anything about {}?",
    _BACKGROUND * 3 + "Give me one short sentence about {}.",
    "List three facts about {}.",
    _BACKGROUND + "Write a story about {}.",
)


def _on_null_gpu(baseline: str) -> str:
    rows = []
    with scratch_folder({}) as folder:
        trees = {"glm-finetune": ROOT} | ({baseline: check_out(baseline, folder / "baseline")} if baseline else {})
        script = [ROOT / "benchmarks/generation_guest.py", write_model(folder, "glm-4-9b")]
        for replies, temperature in [*((each, 0) for each in _REPLIES), (_REPLIES[-1], 1)]:
            case = f"{replies}, {'sampled' if temperature else 'greedy'}"
            print(f"Running {case}", file=sys.stderr)
            found = {
                label: _guest_result(on_null_gpu([*script, tree, replies, temperature]).output)
                for label, tree in trees.items()
            }
            for index, (label, own) in enumerate(found.items()):
                last = found[baseline or label]
                times = (f"{own[name]:.1f} ({own[name] / last[name]:.3f})" for name in ("step_ms", "overall_ms"))
                counts = f"{own['launches']:,.0f}", f"{own['syncs']:.2f}"
                rows.append(["" if index else case, label, *times, *counts, f"{own['device_ms']:.1f}"])
    heading = ["Replies", "Code", "Host CPU ms a token (share)", "The same with the prefills", "Launches", "Syncs"]
    return table([*heading, "Device ms (modelled)"], rows)


def _guest_result(output: str) -> dict[str, float]:
    return json.loads(next(line for line in output.splitlines() if line.startswith('{"step_ms"')))


def _on_cpu(dtype: str, rounds: int) -> str:
    """Each way generates the same 32 greedy replies. They take turns, and each is given its best round."""
    import torch

    from finetune.api import Sampling, load

    chats = [[{"role": "user", "content": question.format(topic)}] for topic in _TOPICS for question in _QUESTIONS]
    with load(MODEL, device="cpu", dtype=dtype) as model:  # type: ignore[arg-type]
        sampling = Sampling(_MAX_NEW_TOKENS)
        ways: dict[str, Callable[[], list[list[int]]]] = {
            "transformers": _transformers(chats, torch.float32 if dtype == "fp32" else torch.bfloat16),
            "`generate`": lambda: [each.token_ids for each in model.generate(chats, sampling, batch_size=len(chats))],
            "Rollouts": partial(_rollouts, model, chats, sampling),
        }
        seconds, replies = dict.fromkeys(ways, float("inf")), {}
        for _ in range(rounds):
            for label, way in ways.items():
                began = time.perf_counter()
                replies[label] = way()
                seconds[label] = min(seconds[label], time.perf_counter() - began)
    tokens = {label: sum(map(len, own)) for label, own in replies.items()}
    speeds = {label: tokens[label] / seconds[label] for label in ways}
    same = {label: sum(map(list.__eq__, own, replies["transformers"])) for label, own in replies.items()}
    rows = [
        [label, f"{tokens[label]:,}", f"{speed:.0f}", f"{speed / speeds['transformers']:.2f}", same[label]]
        for label, speed in speeds.items()
    ]
    lengths = sorted(map(len, replies["transformers"]))
    note = f"{dtype}, {torch.get_num_threads()} threads. The replies have {lengths[0]} to {lengths[-1]} tokens."
    return f"{table(['Code', 'Tokens', 'Tokens/s', 'Over transformers', 'Equal replies'], rows)}\n\n{note}"


def _rollouts(model: Any, chats: list[Any], sampling: Any) -> list[list[int]]:
    from finetune.inference.generation import Generator

    requests = [model._request(number, chat) for number, chat in enumerate(chats)]
    generator = Generator(model.forward, model.spec, len(chats), independent=False)
    return [reply.token_ids for _, reply in generator.replies(requests, sampling)]


def _transformers(chats: list[Any], dtype: Any) -> Callable[[], list[list[int]]]:
    from transformers import AutoModelForCausalLM, AutoTokenizer

    tokenizer: Any = AutoTokenizer.from_pretrained(MODEL, padding_side="left")
    model: Any = AutoModelForCausalLM.from_pretrained(MODEL, dtype=dtype)

    def generate() -> list[list[int]]:
        inputs = tokenizer.apply_chat_template(chats, add_generation_prompt=True, padding=True, return_tensors="pt")
        padded = model.generate(**inputs, max_new_tokens=_MAX_NEW_TOKENS, do_sample=False)
        rows, stop = padded[:, inputs["input_ids"].shape[1] :].tolist(), tokenizer.eos_token_id
        return [ids[: ids.index(stop) + 1] if stop in ids else ids for ids in rows]

    return generate


def main() -> None:
    """Run the chosen parts, and print their tables."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", nargs="?", choices=["null", "cpu"], help="run only this part")
    parser.add_argument("--baseline", default="27a3fa9", metavar="REVISION", help="a commit to run in turn, or nothing")
    parser.add_argument("--dtype", default="fp32", choices=["fp32", "bf16"], help="on the CPU (default: fp32)")
    parser.add_argument("--rounds", type=int, default=_ROUNDS, help=f"on the CPU (default: {_ROUNDS})")
    options = parser.parse_args()
    if options.part != "cpu":
        print(_on_null_gpu(options.baseline), "\n")
    if options.part != "null":
        print(_on_cpu(options.dtype, options.rounds))


if __name__ == "__main__":
    main()
