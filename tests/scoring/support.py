"""Recipes, rows and replies for the tests of rewards. They need the `workspace` fixture."""

from pathlib import Path
from textwrap import dedent

from finetune.chat.replies import Reply, _split_reasoning
from finetune.config.recipe import load_recipe
from finetune.data.prompts import PromptRow
from finetune.scoring.rewards import Rewards

MINIMAL = "model: {path: model}\ndata: {train: data.jsonl}\noutput: {dir: run}\ntrain: {objective: grpo}\n"
CHAT = [{"role": "user", "content": "What is it?"}]


def recipe(text="", *overrides):
    Path("mine.yaml").write_text(MINIMAL + text)
    return load_recipe("mine.yaml", overrides)


def own_rewards(code, functions, *overrides):
    Path("mine.py").write_text(dedent(code).lstrip("\n"))
    return Rewards(recipe("", "rewards=" + ",".join(f"mine.py:{name}" for name in functions.split()), *overrides))


def row(line=1, prompt=CHAT, reference=None, tools=(), **columns):
    return PromptRow(prompt, reference, columns, tools, f"data.jsonl:{line}")


def reply(text, calls=(), opening=""):
    """The ids are the text's bytes, and then a stop id. `opening` is the end of the prompt."""
    reasoning, content = _split_reasoning(opening + text)
    return Reply(text, [*text.encode(), 0], "stop", content.strip(), reasoning, list(calls))


def replies(*texts, opening=""):
    return [reply(text, opening=opening) for text in texts]
