"""The reference cases, and starting runs."""

import json
from pathlib import Path

import pytest

from tests.support.ranks import Ranks

ROOT = Path(__file__).resolve().parents[2]
REFERENCE = ROOT / "tests" / "reference"
CASES = ("glm-4v", "glm-4", "chatglm3", "chatglm2")
needs_libaio = pytest.mark.skipif(not Path("/usr/include/libaio.h").exists(), reason="libaio-dev is not installed")


def expected(case):
    return json.loads((REFERENCE / case / "expected.json").read_text())


def reference_settings(case, mode):
    """The settings of a reference curve."""
    folder = REFERENCE / case
    settings = {"model.path": folder / "model", "model.dtype": "fp32", "data.train": folder / "data.jsonl"}
    settings |= {"train.steps": 8, "train.schedule": "constant"}
    if mode == "lora":
        return settings | {"lora.init_from": folder / "adapter", "train.learning_rate": 5e-3}
    parts = ("language", "projector", "vision") if case == "glm-4v" else ("language",)
    return settings | {f"tune.{part}": "full" for part in parts} | {"train.learning_rate": 1e-3}


def arguments(run, settings, recipe="glm4_lora.yaml", *, by_block=False):
    """`deepspeed` is a shipped file's name or a config.

    A tiny model's weights stay gathered, as the shipped files have it. `by_block` partitions every one of them, so that
    ranks which call different modules hang or fail.
    """
    config = settings.get("deepspeed", "zero3_offload.json")
    if isinstance(config, str):
        config = json.loads((ROOT / "ds_configs" / config).read_text())
    if config["zero_optimization"]["stage"] == 3 and by_block:
        config["zero_optimization"]["stage3_model_persistence_threshold"] = 0
    file = run.parent / f"{run.name}.json"
    file.write_text(json.dumps(config))
    overrides = settings | {"deepspeed": file, "output.dir": run}
    return ["--recipe", recipe, *(f"{key}={value}" for key, value in overrides.items())]


def train(run, settings, ranks=2, *, status=0, recipe="glm4_lora.yaml", by_block=False, **options):
    """Returns what the user saw."""
    ended = Ranks(arguments(run, settings, recipe, by_block=by_block), ranks, **options).wait()
    assert ended.statuses == [status] * ranks, ended.output
    return ended.output


def write_conversations(path, conversations):
    """Each conversation is a list of texts, the user's first."""
    rows = [
        {"messages": [{"role": ("user", "assistant")[index % 2], "content": text} for index, text in enumerate(texts)]}
        for texts in conversations
    ]
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path
