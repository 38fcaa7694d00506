"""A run remembers its template and its system prompt, and every command asks as it was taught."""

import io
import json
import shutil
import sys

import pytest
import yaml

from finetune.api import Sampling, load
from finetune.inference.requests import Request
from tests.support.data import TEXT_MODEL, chat, write
from tests.support.inference import evaluate, finetune, generate
from tests.support.runs import ROOT

KEYS = {"template": {"prompt": "Sort: {Subject}", "response": "{Category}"}, "system": "Be brief."}


@pytest.mark.parametrize("data", [KEYS, {"train": {"path": "tickets.csv", **KEYS}}], ids=["section", "source"])
def test_every_command_asks_as_the_run_was_taught(tmp_path, capsys, monkeypatch, data):
    run = shutil.copytree(ROOT / "tests/formats/v1", tmp_path / "run")
    recipe = yaml.safe_load((run / "recipe.yaml").read_text())
    write(run / "recipe.yaml", json.dumps(recipe | {"data": recipe["data"] | data}))
    asked, real_of = [], Request.of

    def spy(row, processor):
        asked.append([message.content for message in row.messages[:2]])
        return real_of(row, processor)

    monkeypatch.setattr(Request, "of", spy)
    flags = ("--adapter", run / "adapter", "--max-new-tokens", 1)
    generate(tmp_path / "out.jsonl", TEXT_MODEL, write(tmp_path / "new.csv", "Subject\nHi\n"), *flags)
    evaluate(capsys, TEXT_MODEL, write(tmp_path / "held.csv", "Subject,Category\nHi,bug\n"), *flags)
    with load(TEXT_MODEL, run / "adapter") as model:
        model.generate(["Hi", {"Subject": "Hi"}], Sampling(1))
    for own in ((), ("--system", "")):
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(b"Hi\n")))
        finetune("chat", "--model", TEXT_MODEL, *flags, *own)
    assert asked == [["Be brief.", "Sort: Hi"]] * 5 + [["Sort: Hi"]]


@pytest.mark.parametrize(
    ("name", "content", "overrides", "asked"),
    [
        ("a.csv", "No.,Question\n1,{Hi}\n", [], ["Sort: {Hi}"]),
        ("a.txt", "Hi\n", ["data.columns.prompt=text"], ["Sort: Hi"]),
        (
            "a.jsonl",
            [{"prompt": "A"}, {"input": "B"}, {"prompt": "C", "Subject": "D"}],
            [],
            ["Sort: A", "Sort: B", "Sort: D"],
        ),
        ("a.jsonl", [{"prompt": "A", "response": "a"}, chat("B", "b"), {"text": "C"}], [], ["A", "B", "C"]),
        ("a.jsonl", [{"prompt": "A"}], ["data.template.prompt=Sort: {Subject} {Body}"], ["A"]),
    ],
)
def test_generate_puts_a_bare_question_into_a_template_of_one_column(tmp_path, name, content, overrides, asked):
    overrides = {"data.template.prompt": "Sort: {Subject}", "data.template.response": "{Category}"} | dict(
        each.split("=") for each in overrides
    )
    lines = generate(
        tmp_path / "out.jsonl", TEXT_MODEL, write(tmp_path / name, content), *map("=".join, overrides.items())
    )
    assert [line["question"] for line in lines] == asked
