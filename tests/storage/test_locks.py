"""A lock keeps a second writer out, leaves its file's content alone, and is optional where there are no locks."""

import errno
import fcntl
import os

import pytest

from finetune.errors import UserError
from finetune.inference.output_file import OutputFile
from finetune.storage.durable import try_lock


def test_a_second_job_cannot_open_the_output_until_the_first_ends(tmp_path):
    (path := tmp_path / "out.jsonl").write_text("kept\n")
    with OutputFile.opened(path, []), pytest.raises(UserError, match="another job"), OutputFile.opened(path, []):
        pass
    with OutputFile.opened(path, []):
        assert list(tmp_path.iterdir()) == [path]
    assert path.read_text() == "kept\n"


@pytest.mark.parametrize("code", [errno.ENOLCK, errno.ENOSYS, errno.ENOTSUP])
def test_work_goes_on_where_the_file_system_has_no_locks(tmp_path, monkeypatch, code):
    def refuse(*_):
        raise OSError(code, os.strerror(code))

    monkeypatch.setattr(fcntl, "flock", refuse)
    with (tmp_path / "lock").open("a") as file:
        assert try_lock(file)
