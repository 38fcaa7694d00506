"""A folder that cannot be read, a file that holds something else, and a full disk each give a message."""

import errno
import multiprocessing
import os
import shutil
import sys
import tempfile
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from finetune.cli import main
from finetune.errors import UserError
from finetune.models.adapter import SavedAdapter
from tests.support.data import TEXT_MODEL, chat, write
from tests.support.inference import finetune, generate
from tests.support.runs import REFERENCE

NOBODY = 65534


@pytest.fixture(scope="module")
def open_folder():
    """A folder that every user may read and write, unlike `tmp_path`, with a model, an adapter and a recipe."""
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        for part in ("model", "adapter"):
            shutil.copytree(REFERENCE / "glm-4" / part, folder / "above" / part)
        data = write(folder / "in.jsonl", [chat("Hello", "Hi.")])
        recipe = f"model: {{path: {folder}/above/model}}\ndata: {{train: {data}}}\noutput: {{dir: {folder}/run}}\n"
        (folder / "recipe.yaml").write_text(recipe)
        # This imports all that the commands need, because the other user may not be able to read Python's own files.
        generate(folder / "first.jsonl", folder / "above/model", data, "--adapter", folder / "above/adapter")
        finetune("data", "--recipe", folder / "recipe.yaml")
        for path in (folder, *folder.rglob("*")):
            path.chmod(0o777)
        yield folder


def as_ordinary_user(arguments):
    if os.geteuid() == 0:
        try:
            os.setuid(NOBODY)
        except OSError:
            sys.exit(errno.ENOTSUP)
    sys.exit(main(list(map(str, arguments))))


@pytest.mark.parametrize(
    ("command", "closed", "mode"),
    [
        *((command, "above", 0) for command in ("generate", "data", "export")),
        *((command, "above/model", mode) for command in ("generate", "data") for mode in (0, 0o111, 0o444)),
        *(("generate", f"above/model/{name}", 0) for name in ("config.json", "tokenizer.model", "*.safetensors")),
        *(("generate", f"above/adapter/{name}", 0) for name in ("../adapter", "*.json", "*.safetensors")),
    ],
)
def test_a_model_that_cannot_be_read_is_named(open_folder, capfd, command, closed, mode):
    model, output = open_folder / "above/model", open_folder / "out"
    flags = ["--adapter", model.with_name("adapter"), "--input", open_folder / "in.jsonl", "--output", output]
    arguments = {
        "generate": ["--model", model, *flags],
        "data": ["--recipe", open_folder / "recipe.yaml"],
        "export": [model, "--out", output],
    }[command]
    path = next(open_folder.glob(closed)).resolve()
    child = multiprocessing.get_context("fork").Process(target=as_ordinary_user, args=([command, *arguments],))
    path.chmod(mode)
    try:
        child.start()
        child.join()
    finally:
        path.chmod(0o777)
    if child.exitcode == errno.ENOTSUP:
        pytest.skip("root can read anything, and cannot become another user here")
    said = capfd.readouterr().err
    assert child.exitcode == 2, said
    assert f"Cannot read {path}" in said
    assert "Get read access" in said


@pytest.fixture(scope="module")
def pickled_adapter(tmp_path_factory):
    folder = tmp_path_factory.mktemp("adapter")
    shutil.copy(REFERENCE / "glm-4/adapter/adapter_config.json", folder)
    return folder / "adapter_model.bin"


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ([torch.ones(2)], "type list"),
        (torch.ones(2), "type Tensor"),
        (None, "type NoneType"),
        ({"state_dict": {"a": torch.ones(2)}, "epoch": 3}, "type dict under 'state_dict'"),
        ({1: torch.ones(2)}, "the key 1"),
        ({"a": torch.ones(2).to_sparse()}, "tensor under 'a'"),
        ({"a": torch.ones(2, device="meta")}, "tensor under 'a'"),
        ({"a": Path()}, "Python objects"),
        ({"a": torch.ones(2)}, ""),
    ],
)
def test_an_adapter_file_that_holds_something_else_is_named(pickled_adapter, tmp_path, capsys, content, message):
    torch.save(content, pickled_adapter)
    flags = ["--input", REFERENCE / "glm-4/data.jsonl", "--output", tmp_path / "out.jsonl"]
    finetune("generate", "--model", TEXT_MODEL, "--adapter", pickled_adapter.parent, *flags, status=2)
    said = capsys.readouterr().err
    assert str(pickled_adapter.parent) in said
    assert message in said


@pytest.mark.filterwarnings("ignore:Detected pickle protocol")
@given(content=st.binary(max_size=30) | st.text(max_size=30).map(str.encode))
def test_any_bytes_in_an_adapter_file_give_a_message(pickled_adapter, content):
    pickled_adapter.write_bytes(content)
    with pytest.raises(UserError, match=r"adapter_model\.bin"):
        SavedAdapter.open(pickled_adapter.parent)


@pytest.mark.parametrize("rows", [0, 1, 200], ids=["no folder", "full at the end", "full at once"])
def test_no_room_for_the_temporary_file_is_explained(tmp_path, capsys, monkeypatch, rows):
    data, output = write(tmp_path / "in.jsonl", [chat("Hello")] * max(rows, 1)), tmp_path / "out.jsonl"
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "scratch"))
    if rows:
        if not Path("/dev/full").exists():
            pytest.skip("this system has no /dev/full")
        monkeypatch.setattr(tempfile, "TemporaryFile", lambda: Path("/dev/full").open("r+b"))  # noqa: SIM115
    finetune("generate", "--model", TEXT_MODEL, "--input", data, "--output", output, status=1)
    said = capsys.readouterr().err
    assert f"temporary file in {tmp_path / 'scratch'}" in said
    assert "TMPDIR" in said
    assert not output.exists()
