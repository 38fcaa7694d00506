"""`finetune generate`: its input, its output, and going on after an interruption."""

import json
import shutil
import subprocess
import sys

import pytest

from tests.support.data import TEXT_MODEL, as_table, chat, write
from tests.support.inference import finetune, generate, ids_of, lines_of, reference_greedy, reference_rows
from tests.support.oracle import open_model
from tests.support.runs import REFERENCE, ROOT

DATA = REFERENCE / "glm-4/data.jsonl"
WITHOUT_DEEPSPEED = """
import sys
from finetune.cli import main
if __name__ == "__main__":
    assert main(sys.argv[1:]) == 0
    assert not {"deepspeed", "bitsandbytes"} & sys.modules.keys()
"""


@pytest.mark.slow
def test_the_real_command_starts_its_own_ranks_and_never_imports_deepspeed(tmp_path):
    folder, output = REFERENCE / "glm-4v", tmp_path / "out.jsonl"
    flags = ["--model", folder / "model", "--adapter", folder / "adapter", "--input", folder / "data.jsonl"]
    command = [sys.executable, "-c", WITHOUT_DEEPSPEED, "generate", *flags, "--max-new-tokens=8", "--output", output]
    ended = subprocess.run([*command, "--tensor-parallel=2"], capture_output=True, text=True, timeout=600, cwd=ROOT)
    assert (ended.returncode, ended.stdout) == (0, ""), ended.stderr
    alone = generate(tmp_path / "alone.jsonl", folder / "model", folder / "data.jsonl", "--adapter", folder / "adapter")
    assert lines_of(output) == alone
    assert ids_of(alone) != reference_greedy("glm-4v")


def test_a_line_has_the_reply_and_the_reference(tmp_path):
    lines, processor = generate(tmp_path / "out.jsonl", TEXT_MODEL, DATA), open_model(TEXT_MODEL).processor
    assert ids_of(lines) == reference_greedy("glm-4")
    assert [line["reference"] for line in lines] == [row["messages"][-1]["content"] for row in reference_rows("glm-4")]
    for number, line in enumerate(lines, 1):
        assert (line["row"], line["place"]) == (number, f"{DATA}:{number}")
        assert line["finish_reason"] == ("stop" if line["token_ids"][-1] in processor.stop_ids else "length")
        assert line["response"] == processor.tokenizer.decode(line["token_ids"]).strip()


def test_every_way_to_ask_gives_the_same_replies(tmp_path):
    asked = ["Hello", "你好, you"]
    files = {
        "answered.jsonl": [chat(text, "No.") for text in asked],
        "open.jsonl": [chat(text) for text in asked],
        "placeholder.jsonl": [chat(text, "") for text in asked],
        "alpaca.json": json.dumps([{"instruction": text, "input": ""} for text in asked]),
        "one-column.csv": as_table([{"question": text} for text in asked]),
        "two-columns.csv": as_table([{"prompt": text, "response": ""} for text in asked]),
    }
    found = {
        name: generate(tmp_path / f"{name}.out", TEXT_MODEL, write(tmp_path / name, rows))
        for name, rows in files.items()
    }
    text = write(tmp_path / "lines.txt", "\n".join(asked))
    found["text"] = generate(tmp_path / "text.out", TEXT_MODEL, text, "data.columns.prompt=text")
    for name, lines in found.items():
        assert ids_of(lines) == ids_of(found["answered.jsonl"]), name
        assert [line["reference"] for line in lines] == ["No." if name == "answered.jsonl" else None] * 2


@pytest.mark.parametrize("cut", [0, 3, 40])
def test_an_interrupted_job_ends_as_one_that_was_left_alone(tmp_path, capsys, cut):
    output, flags = tmp_path / "out.jsonl", ("--temperature", 1, "--batch-size", 2)
    generate(output, TEXT_MODEL, DATA, *flags)
    whole = output.read_bytes()
    output.write_bytes(whole[: sum(map(len, whole.splitlines(keepends=True)[:3])) + cut])
    generate(output, TEXT_MODEL, DATA, *flags)
    assert output.read_bytes() == whole
    assert "has 3 of the 6 rows already" in capsys.readouterr().err


def test_nothing_is_overwritten_unasked(tmp_path, capsys):
    output, data = tmp_path / "out.jsonl", shutil.copy(DATA, tmp_path)
    generate(output, TEXT_MODEL, data)
    before, command = output.read_bytes(), ("generate", "--model", TEXT_MODEL, "--input", data, "--max-new-tokens", 8)
    for flags in (("--temperature", 1), ("--adapter", REFERENCE / "glm-4/adapter"), ("--limit", 2)):
        finetune(*command, "--output", output, *flags, status=2)
        assert "is from another job" in capsys.readouterr().err
    assert output.read_bytes() == before
    finetune(*command, "--output", notes := write(tmp_path / "notes.txt", "mine"), status=2)
    finetune(*command, "--output", data, "--overwrite", status=2)
    assert (notes.read_text(), lines_of(tmp_path / "data.jsonl")) == ("mine", lines_of(DATA))
    assert len(generate(output, TEXT_MODEL, data, "--limit", 2, "--overwrite")) == 2


def test_the_output_is_never_part_of_the_input(tmp_path, capsys):
    data = write(tmp_path / "in/a.jsonl", [chat("Hello")])
    for given in (data.parent, data.parent / "*.jsonl"):
        for output in (data, data.with_name("out.jsonl")):
            finetune("generate", "--model", TEXT_MODEL, "--input", given, "--output", output, "--overwrite", status=2)
            assert "part of" in capsys.readouterr().err
    assert [lines_of(file) for file in data.parent.iterdir()] == [[chat("Hello")]]


def test_an_empty_row_keeps_its_line_and_a_stray_key_makes_no_pair(tmp_path):
    data = write(tmp_path / "in.json", json.dumps([{}, chat("Hello", "Hi.") | {"chosen": True}, {"prompt": ""}]))
    lines = generate(tmp_path / "out.jsonl", TEXT_MODEL, data)
    assert [(line.get("error"), line["reference"]) for line in lines] == [
        ("it is empty.", None),
        (None, "Hi."),
        ("it is empty.", None),
    ]


def test_bad_rows_are_named_or_keep_their_lines(tmp_path, capsys):
    rows = [chat("Hello"), {"messages": [{"role": "usr", "content": "Hi"}]}, chat("word " * 9000), chat("Hello")]
    data, output = write(tmp_path / "in.jsonl", rows), tmp_path / "out.jsonl"
    finetune("generate", "--model", TEXT_MODEL, "--input", data, "--output", output, status=2)
    said = capsys.readouterr().err
    assert "in.jsonl:2: message 1 has the role 'usr'" in said
    assert "in.jsonl:3: its prompt has" in said
    assert not output.exists()
    lines = generate(output, TEXT_MODEL, data, "data.on_error=skip")
    assert [line["finish_reason"] == "error" for line in lines] == [False, True, True, False]
    assert lines[0]["token_ids"] == lines[3]["token_ids"]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (("--model", "/no/such"), "--model: there is no folder /no/such"),
        (("--adapter", REFERENCE / "glm-4"), "has no adapter_config.json"),
        (("--adapter", REFERENCE / "chatglm3/model"), "has no adapter_config.json"),
        (("--input", "nothing.jsonl"), "--input: there is no file nothing.jsonl"),
        (("--device", "tpu"), "What works here is cpu"),
        (("--temperature", "-1"), "temperature is -1.0"),
        (("--top-p", "nan"), "top-p is nan"),
        (("--tensor-parallel", 8), "The counts that work are 1, 2, 4."),
        (("train.steps=3",), "train.steps cannot be set here"),
        (("model.quantize=nf4",), "Use --quantize."),
        (("model.thinking=maybe",), "model.thinking is 'maybe'"),
    ],
)
def test_a_mistake_is_named(tmp_path, capsys, flags, message):
    finetune("generate", "--model", TEXT_MODEL, "--input", DATA, "--output", tmp_path / "out.jsonl", *flags, status=2)
    assert message in capsys.readouterr().err
