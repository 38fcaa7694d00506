"""`finetune data`, and training on what it reads."""

import json
import os
import shutil
import subprocess
import sys
import time
from datetime import timedelta

import pytest
import torch

from finetune.cli import main
from tests.support.data import TEXT_MODEL, VISION_MODEL, chat, write
from tests.support.results import metrics
from tests.support.runs import CASES, REFERENCE, expected, train


def command(data, *words, model=TEXT_MODEL):
    return ["data", "--recipe", "glm4_lora.yaml", f"model.path={model}", f"data.train={data}", *words]


@pytest.mark.parametrize("case", CASES)
def test_json_has_the_reference_ids_and_needs_no_weights(tmp_path, capfd, case):
    model = shutil.copytree(REFERENCE / case / "model", tmp_path / case, ignore=shutil.ignore_patterns("*-0000*"))
    assert main(command(REFERENCE / case / "data.jsonl", "--json", "--show", "99", model=model)) == 0
    report, rows = json.loads(capfd.readouterr().out), expected(case)["rows"]
    assert [(each["input_ids"], each["labels"]) for each in report["examples"]] == [
        (row["input_ids"], row["labels"]) for row in rows
    ]
    assert (report["rows"], report["dropped"]) == (len(rows), 0)
    assert report["tokens"] == sum(len(row["input_ids"]) for row in rows) + 3 * report["images"]
    assert report["supervised_tokens"] == sum(label != -100 for row in rows for label in row["labels"])
    assert sum(each["sequences"] for each in report["histogram"]) == len(rows)


def test_the_report(tmp_path, capfd):
    rows = [chat("a", "b"), chat("c", "d") | {"lang": "en"}, {"prompt": "a", "response": "b"}, chat("e" * 99, "f"), 7]
    path, held = write(tmp_path / "a.jsonl", rows), write(tmp_path / "b.csv", "prompt,response\nx,y\nc,d\n")
    assert main(command(path, f"data.eval={held}", "data.max_length=20", "data.on_error=skip")) == 0
    shown = capfd.readouterr().out.replace(f"{tmp_path}/", "")
    wanted = [
        "JSON Lines: messages (3); JSON Lines: prompt and response (1)",
        "3, 1 dropped, 0 cut",
        "up to      16          3  ####",
        "a.jsonl:3 repeats a.jsonl:1",
        "1 evaluation row also in the training data: b.csv:3 = a.jsonl:2",
        "1 row over 20 tokens (data.max_length) dropped: a.jsonl:4",
        "keys that are not used: lang",
        "a.jsonl:5: the row is 7",
    ]
    assert [line for line in wanted if line not in shown] == [], shown


def test_previews_and_errors_obey_no_markup(tmp_path, capfd):
    text = "[bold]:smile: {{ 1 }} \x1b[2J\r\u202e\n  loss | <|user|>"
    path = write(tmp_path / "a.jsonl", [chat(text, "Yes") | {"\x1b]0;x\n": 1}])
    assert main(command(path, "--show", "1")) == 0
    shown = capfd.readouterr().out
    assert shown.splitlines()[1:6] == [
        "       | [gMASK]<sop><|user|>\\n",
        "       | [bold]:smile: {{ 1 }} \\x1b[2J\\r\\u202e\\n",
        r"       |   loss | <\|user|><|assistant|>",
        "  loss | \\n",
        "  loss | Yes<|user|>",
    ]
    assert main(command(write(path, [{"messages": [{"role": "\x1b[2J"}]}]))) == 2
    assert "\x1b" not in shown + capfd.readouterr().err


def test_a_start_from_the_cache_imports_no_torch(tmp_path, capfd):
    words = command(write(tmp_path / "a.jsonl", [chat("a", "b")]), "--json", "--show", "1")
    assert main(words) == 0
    again = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "finetune", *words], capture_output=True, text=True, timeout=120
    )
    assert again.stdout == capfd.readouterr().out
    imported = {line.rpartition("|")[2].strip() for line in again.stderr.splitlines()}
    assert imported & {"pyarrow", "torch", "pandas"} == {"pyarrow"}


def _prepare_slowly_on_rank_one():
    from finetune.distributed.zero import startup
    from finetune.training import run as training_run

    open_run, join_group = training_run.RunSpec.open, training_run.join_group

    def join_and_hurry():
        group = join_group()
        torch.distributed.distributed_c10d._set_pg_timeout(timedelta(seconds=3))
        return group

    def plan_slowly(*arguments):
        time.sleep(6 * int(os.environ["RANK"]))
        return open_run(*arguments)

    def train_at_leisure(*arguments):
        torch.distributed.distributed_c10d._set_pg_timeout(startup.COLLECTIVE_TIMEOUT)
        return train_on(*arguments)

    train_on = training_run._train_on
    training_run.join_group, training_run.RunSpec.open, training_run._train_on = (
        join_and_hurry,
        plan_slowly,
        train_at_leisure,
    )


def test_a_run_refuses_bad_rows_then_skips_them_and_outwaits_a_slow_rank(tmp_path):
    rows = [chat(f"q{number}", "a") for number in range(600)]
    path, run = write(tmp_path / "a.jsonl", [*rows, {"prompt": "a"}, {"text": "words " * 40}]), tmp_path / "run"
    settings = {"model.path": VISION_MODEL, "data.train": path, "data.eval_fraction": 0.01, "data.max_length": 32}
    settings |= {"train.steps": 2}
    assert train(run, settings, status=2).count("a.jsonl:601: it has no response") == 1
    shown = train(run, settings | {"data.on_error": "skip"}, prepare=_prepare_slowly_on_rank_one)
    assert f"1 bad row skipped: {path}:601" in shown
    assert json.loads((run / "skipped.jsonl").read_text()) == {
        "file": str(path),
        "line": 601,
        "row": None,
        "problem": "it has no response, only {'prompt': 'a'}. Fill it in, or remove the row.",
    }
    assert "eval_loss" in metrics(run)[-1]


def _with_real_tokenizer(folder, published, vision):
    from demo.tiny_model import DECODER, ENCODER, write_model

    fields = DECODER | {"hidden_size": 16, "padded_vocab_size": 151552, "seq_length": 8192}
    write_model(folder, fields | ({"vision_config": ENCODER} if vision else {}))
    config = json.loads((folder / "config.json").read_text()) | {"eos_token_id": [151329, 151336, 151338]}
    (folder / "config.json").write_text(json.dumps(config))
    for name in ("tokenizer.model", "tokenizer_config.json"):
        shutil.copyfile(published / ("glm-4v-9b" if vision else "glm-4-9b-chat") / name, folder / name)
    return folder


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "rows"),
    [
        ("alpaca_en_demo.json", 999),
        ("glaive_toolcall_en_demo.json", 300),
        ("reason_tool_use_demo_50.jsonl", 50),
        ("c4_demo.jsonl", 305),
        ("mllm_demo.json", 4),
    ],
)
def test_each_sample_trains_unedited(tmp_path, published, samples, name, rows):
    model = _with_real_tokenizer(tmp_path / "model", published, vision=name.startswith("mllm"))
    settings = {"model.path": model, "data.train": samples / name, "train.steps": 3, "train.batch_size": 2}
    if name.startswith("mllm"):
        refused = train(tmp_path / "run", settings, status=2)
        assert [line.split(": ")[0][-7:] for line in refused.splitlines() if "2 images" in line] == [
            "(row 1)",
            "(row 4)",
        ]
        settings["data.on_error"] = "skip"
    assert f": {rows} conversations" in train(tmp_path / "run", settings)
    assert [line["loss"] > 0 and line["grad_norm"] > 0 for line in metrics(tmp_path / "run")] == [True] * 3
