"""A terminal obeys control characters, so those in a path or a row are printed as escapes."""

import io
import subprocess
import sys
import unicodedata

import pytest
from hypothesis import given
from hypothesis import strategies as st

from finetune.cli import main
from finetune.console import plain_console, report
from tests.support.data import TEXT_MODEL, chat, write
from tests.support.runs import ROOT

RAW, SHOWN = "a\x1b]0;title\x07\x9b2J\u202eb", r"a\x1b]0;title\x07\x9b2J\u202eb"
DIAGNOSTICS = """
import logging, sys, warnings
from finetune.cli import doctor, main

def run(_):
    warnings.warn(sys.argv[1])
    logging.getLogger("library").warning("%s", sys.argv[1])
    raise RuntimeError(sys.argv[1])

doctor.run = run
main(["doctor"])
"""


def controls_in(text):
    return {character for character in text if unicodedata.category(character) == "Cc"} - {"\n"}


@given(st.text(st.characters(max_codepoint=0xFF)))
def test_a_console_prints_no_control_character(text):
    plain_console(screen := io.StringIO()).print(text)
    assert not controls_in(screen.getvalue())


@pytest.mark.parametrize("command", ["data", "plan", "generate", "eval"])
@pytest.mark.parametrize("is_bad", [False, True])
def test_a_files_name_and_its_rows_are_escaped(tmp_path, capfd, command, is_bad):
    row = {"messages": [{"role": RAW, "content": RAW}]} if is_bad else chat(RAW, RAW) | {RAW: RAW}
    data = write(tmp_path / f"in/{RAW}.jsonl", [row])
    recipe = ["--recipe", "glm4_lora.yaml", f"model.path={TEXT_MODEL}", f"data.train={data.parent}"]
    model = ["--model", TEXT_MODEL, "--max-new-tokens", 2]
    flags = {
        "data": [*recipe, "--show", 1],
        "plan": recipe,
        "generate": [*model, "--input", data, "--output", tmp_path / RAW],
        "eval": [*model, "--data", data],
    }
    assert main([command, *map(str, flags[command])]) == 2 * is_bad
    said = "".join(capfd.readouterr())
    assert not controls_in(said)
    assert SHOWN in said or not is_bad


@pytest.mark.parametrize("command", ["data", "generate"])
@pytest.mark.parametrize("rows", [None, [{"messages": 1}], [chat("a", "b")]], ids=["missing", "bad", "good"])
def test_a_line_break_or_a_tab_in_a_path_is_escaped(tmp_path, capfd, command, rows):
    data = tmp_path / "a\nforged\tline.jsonl"
    if rows:
        write(data, rows)
    flags = {
        "data": ["--recipe", "glm4_lora.yaml", f"model.path={TEXT_MODEL}", f"data.train={data}", "--show", 1],
        "generate": ["--model", TEXT_MODEL, "--max-new-tokens", 1, "--input", data, "--output", f"{data}.out"],
    }
    main([command, *map(str, flags[command])])
    said = "".join(capfd.readouterr())
    assert said.count("forged") == said.count(r"a\nforged\tline") > 0


@pytest.mark.parametrize("arguments", [["doctor", RAW], ["export", "run", "--out", "out", f"--{RAW}"]])
def test_an_unknown_argument_is_escaped(capsys, arguments):
    with pytest.raises(SystemExit):
        main(arguments)
    assert SHOWN in capsys.readouterr().err


def test_a_ranks_traceback_is_escaped(capsys):
    assert report(RuntimeError(RAW)) == 1
    assert capsys.readouterr().err == f"RuntimeError: {SHOWN}\n"


def test_what_libraries_say_and_raise_is_escaped():
    ended = subprocess.run([sys.executable, "-c", DIAGNOSTICS, RAW], capture_output=True, text=True, cwd=ROOT)
    assert (ended.returncode, ended.stderr.count(SHOWN), controls_in(ended.stderr)) == (1, 3, set())
