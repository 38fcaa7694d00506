"""Measures what SmolLM2-135M learns with GRPO and with distillation, and a step's time beside TRL's: `make bench-grpo`.

The model is asked which of three people in a short note did something. A reply is right if it names that person and
neither of the others. Held-out notes have names that training never sees.
"""

import argparse
import json
import random
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from benchmarks.grpo_reward import is_right
from benchmarks.watch import ROOT, our_command, our_metrics, scratch_folder, table
from finetune.config.schema import Precision
from finetune.distributed.hardware import is_slow_on_cpu
from finetune.distributed.precision import DTYPES
from finetune.models.quantization import bitsandbytes

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPTS, SAMPLES, MAX_NEW_TOKENS, RANK, ALPHA, RATE = 4, 8, 64, 8, 32, 3e-4
_TRAIN_NAMES = "Anna Ben Carla David Emma Frank Grace Henry Iris Jack Karen Leo Maria Nick Olga Paul"
_HELD_OUT_NAMES = "Rosa Sam Tina Victor Wendy Adam Julia Mark"
_DEEDS = ("baked a cake", "fixed the car", "wrote a letter", "sang a song", "painted the door", "fed the cat")
_TRAIN_ROWS, _HELD_OUT_ROWS = 512, 128
_ENVIRONMENT = {"DS_ACCELERATOR": "cpu", "CUDA_VISIBLE_DEVICES": ""}


def _rows(names: str, count: int) -> Iterator[dict[str, Any]]:
    chance = random.Random(names)
    for _ in range(count):
        people, deeds, asked = chance.sample(names.split(), 3), chance.sample(_DEEDS, 3), chance.randrange(3)
        note = " ".join(f"{person} {deed}." for person, deed in zip(people, deeds, strict=True))
        messages = [
            {"role": "system", "content": "You are helpful."},
            {"role": "user", "content": f"{note} Who {deeds[asked]}?"},
        ]
        yield {"prompt": messages, "person": people.pop(asked), "others": people}


def _settings(folder: Path, dtype: Precision) -> dict[str, Any]:
    for name, rows in (("train", _rows(_TRAIN_NAMES, _TRAIN_ROWS)), ("test", _rows(_HELD_OUT_NAMES, _HELD_OUT_ROWS))):
        (folder / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    settings = {"model.path": MODEL, "model.dtype": dtype, "data.train": folder / "train.jsonl"}
    settings |= {"lora.rank": RANK, "lora.alpha": ALPHA, "train.learning_rate": RATE, "train.schedule": "constant"}
    settings |= {"train.batch_size": PROMPTS, "rollout.samples": SAMPLES, "rollout.max_new_tokens": MAX_NEW_TOKENS}
    return settings | {"train.objective": "grpo", "rewards": f"{ROOT}/benchmarks/grpo_reward.py:is_right"}


def _ours(run: Path, settings: dict[str, Any]) -> list[dict[str, Any]]:
    subprocess.run(our_command("train", settings | {"output.dir": run}, "--ranks", 1), check=True, stdout=sys.stderr)
    return our_metrics(run)


def _trl(folder: Path, dtype: Precision, steps: int, tokens: int) -> list[dict[str, float]]:
    """Train with TRL's `GRPOTrainer`, without activation checkpointing, which our plan does not use here either."""
    # peft imports bitsandbytes, which would try to fetch a kernel.
    bitsandbytes()
    from datasets import load_dataset
    from peft import LoraConfig
    from transformers import TrainerCallback
    from trl import GRPOConfig, GRPOTrainer

    lines: list[dict[str, float]] = []

    class Clock(TrainerCallback):
        def on_step_begin(self, *_state: Any, **_more: Any) -> None:
            self.began = time.perf_counter()

        def on_log(self, *_state: Any, logs: Any, **_more: Any) -> None:
            if "loss" in logs:
                lines.append(
                    {"seconds": time.perf_counter() - self.began, "reply_length": logs["completions/mean_length"]}
                )

    config = GRPOConfig(
        output_dir=str(folder / "trl"),
        max_steps=steps,
        per_device_train_batch_size=PROMPTS * SAMPLES,
        num_generations=SAMPLES,
        max_completion_length=tokens,
        learning_rate=0.0,
        lr_scheduler_type="constant",
        epsilon_high=0.28,
        gradient_checkpointing=False,
        model_init_kwargs={"dtype": DTYPES[dtype]},
        bf16=dtype == "bf16",
        use_cpu=True,
        logging_steps=1,
        save_strategy="no",
        report_to=[],
        disable_tqdm=True,
    )
    rows = load_dataset("json", data_files=str(folder / "train.jsonl"), split="train", cache_dir=str(folder / "rows"))
    adapter = LoraConfig(r=RANK, lora_alpha=ALPHA, target_modules="all-linear", task_type="CAUSAL_LM")
    GRPOTrainer(MODEL, is_right, config, rows, peft_config=adapter, callbacks=[Clock()]).train()
    return lines


def speed(folder: Path, dtype: Precision, steps: int, tokens: int) -> None:
    """Time both toolkits in turn. The rate is 0, so that both sample from the same model and do as much work."""
    changes = {"train.steps": steps + 1, "train.learning_rate": 0, "rollout.max_new_tokens": tokens}
    ours = _ours(folder / "timed", _settings(folder, dtype) | changes)
    found = {"glm-finetune": ours[1:], "TRL": _trl(folder, dtype, steps + 1, tokens)[1:]}
    means = {
        name: [statistics.mean(line[key] for line in lines) for key in ("seconds", "reply_length")]
        for name, lines in found.items()
    }
    rows = [
        [name, f"{seconds:.2f}", f"{length:.1f}", f"{seconds / means['TRL'][0]:.2f}"]
        for name, (seconds, length) in means.items()
    ]
    print(table(["", "Seconds a step", "Tokens a reply", "Share of TRL's time"], rows), flush=True)


def learning(folder: Path, dtype: Precision, steps: int, distill_steps: int) -> None:
    """Train with GRPO, and then distil the result into a fresh student. Evaluate each before and after."""
    grpo = _settings(folder, dtype) | {"data.eval": folder / "test.jsonl"}
    distill = grpo | {"train.objective": "distill", "teacher.adapter": folder / "grpo", "train.seed": 1}
    distill |= {"train.batch_size": PROMPTS * SAMPLES // 2, "rollout.samples": 1}
    rows = []
    for name, settings, count in (("grpo", grpo, steps), ("distill", distill, distill_steps)):
        after = _ours(folder / name, settings | {"train.steps": count})[-1]
        before = _ours(folder / f"{name}-0", settings | {"train.steps": 1, "train.learning_rate": 0})[-1]
        kl = [f"{line['eval_kl']:.3f}" if "eval_kl" in line else "" for line in (before, after)]
        rows.append([name, count, *(f"{line['eval_reward']:.1%}" for line in (before, after)), *kl])
    print(table(["", "Steps", "Held-out score before", "After", "KL before", "After"], rows), flush=True)


def main() -> None:
    """Run the parts that the command line names, or else both."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=["speed", "learning"])
    parser.add_argument("--dtype", choices=["bf16", "fp32"], default="fp32" if is_slow_on_cpu("bf16") else "bf16")
    parser.add_argument("--timed-steps", type=int, default=4)
    parser.add_argument("--timed-tokens", type=int, default=MAX_NEW_TOKENS, help="the longest timed reply")
    parser.add_argument("--steps", type=int, default=40)
    parser.add_argument("--distill-steps", type=int, default=10)
    arguments = parser.parse_args()
    with scratch_folder(_ENVIRONMENT) as folder:
        if arguments.only != "learning":
            speed(folder, arguments.dtype, arguments.timed_steps, arguments.timed_tokens)
        if arguments.only != "speed":
            learning(folder, arguments.dtype, arguments.steps, arguments.distill_steps)


if __name__ == "__main__":
    main()
