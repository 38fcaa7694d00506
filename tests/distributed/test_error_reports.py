"""Which of a job's ranks prints an error that they share."""

import tempfile
from functools import partial

from finetune.distributed.launcher import free_port
from tests.support.ranks import CONTEXT, Ranks

MISSING = ["--recipe", "missing.yaml"]


def test_each_job_prints_its_error_once_when_a_launcher_reuses_its_port():
    port = {"MASTER_PORT": str(free_port())}
    for _ in range(3):
        all_started = CONTEXT.Barrier(3)
        ended = Ranks(MISSING, 3, prepare=all_started.wait, env=port).wait()
        assert ended.statuses == [2, 2, 2]
        assert ended.output.count("there is no file missing.yaml") == 1


def _keep_temporary_files_in(folder):
    tempfile.tempdir = str(folder)


def test_every_rank_prints_its_error_when_they_cannot_agree_on_one(tmp_path):
    ended = Ranks(MISSING, 2, prepare=partial(_keep_temporary_files_in, tmp_path / "gone")).wait()
    assert ended.statuses == [2, 2]
    assert ended.output.count("there is no file missing.yaml") == 2
