"""Sending the metrics to TensorBoard, Weights & Biases or SwanLab.

Each tracker is a process of its own that follows `metrics.jsonl`, so it cannot fail, block or slow down a rank.
"""

import json
import os
import select
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import yaml

from finetune.checkpoint.run_folder import RunFolder
from finetune.config.schema import Tracker
from finetune.storage.digests import json_digest

CLOSING_SECONDS = 60
_PROJECT = "glm-finetune"
_NOT_INSTALLED = 3
_POLL_SECONDS = 1

Lines = Iterator[tuple[int, dict[str, float]]]


@contextmanager
def tracking(names: Sequence[Tracker], run: RunFolder, done: int, warn: Callable[[str], None]) -> Iterator[None]:
    """They get the steps after `done`."""

    def watch(name: str, process: subprocess.Popen[bytes]) -> None:
        if (status := process.wait()) == _NOT_INSTALLED:
            warn(f"The {name} tracker is not installed, so the run goes on without it. Run: pip install {name}")
        elif status:
            warn(f"The {name} tracker has failed, so the run goes on without it. See {run.logs / name}.log")

    watched = []
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, sys.path))}
    for name in dict.fromkeys(names):
        try:
            with (run.logs / f"{name}.log").open("ab") as log:
                # -P, because the working directory may have a `wandb` folder.
                command = [sys.executable, "-P", "-m", __name__, name, str(run.path), str(done)]
                process = subprocess.Popen(
                    command, stdin=subprocess.PIPE, stdout=log, stderr=log, env=environment, start_new_session=True
                )
        except OSError as error:
            warn(f"The {name} tracker did not start ({error}). The run goes on.")
            continue
        watched.append((process, threading.Thread(target=watch, args=(name, process), daemon=True)))
        watched[-1][1].start()
    try:
        yield
    finally:
        for process, _ in watched:
            assert process.stdin
            process.stdin.close()
        for process, thread in watched:
            thread.join(CLOSING_SECONDS)
            process.kill()
            thread.join()


def _follow(run: RunFolder, done: int) -> Lines:
    """Until the standard input closes, as it does however the rank ends."""
    with run.metrics.open("rb") as file:
        is_last, text = False, b""
        while not is_last:
            is_last = bool(select.select([sys.stdin], [], [], _POLL_SECONDS)[0])
            *lines, text = (text + file.read()).split(b"\n")
            for line in map(json.loads, lines):
                if (step := line.pop("step")) > done:
                    yield step, {_tag(key): float(value) for key, value in line.items() if value is not None}


def _tag(key: str) -> str:
    return key.replace("_", "/", 1) if key.startswith("eval_") else f"train/{key}"


def _tensorboard(run: RunFolder, done: int) -> None:
    # torch's writer would cost an import of torch.
    from tensorboard.compat.proto.event_pb2 import Event, SessionLog
    from tensorboard.compat.proto.summary_pb2 import Summary
    from tensorboard.summary.writer.event_file_writer import EventFileWriter

    writer = EventFileWriter(str(run.path / "tensorboard"), flush_secs=5)
    # This hides what an interrupted launch wrote of the steps that are run again.
    writer.add_event(Event(step=done + 1, session_log=SessionLog(status=SessionLog.START)))
    for step, values in _follow(run, done):
        summary = Summary(value=[Summary.Value(tag=tag, simple_value=value) for tag, value in values.items()])
        writer.add_event(Event(step=step, wall_time=time.time(), summary=summary))
    writer.close()


def _facts(run: RunFolder) -> dict[str, Any]:
    """A run that is continued keeps its id, and a new one in the same place gets another."""
    with run.metrics.open() as file:
        while not (first := file.readline()) and not select.select([sys.stdin], [], [], _POLL_SECONDS)[0]:
            pass
    return {"id": json_digest(first)[:21], "config": yaml.safe_load(run.recipe.read_bytes())}


def _wandb(run: RunFolder, done: int) -> None:
    import wandb

    project = os.environ.get("WANDB_PROJECT", _PROJECT)
    with wandb.init(project=project, name=run.path.resolve().name, dir=run.path, resume="allow", **_facts(run)) as sink:
        for step, values in _follow(run, done):
            sink.log(values, step=step, commit=True)


def _swanlab(run: RunFolder, done: int) -> None:
    import swanlab

    project, folder = os.environ.get("SWANLAB_PROJECT", _PROJECT), str(run.path / "swanlog")
    swanlab.init(project=project, experiment_name=run.path.resolve().name, logdir=folder, resume="allow", **_facts(run))
    for step, values in _follow(run, done):
        swanlab.log(values, step=step)
    swanlab.finish()


def _main(name: str, folder: str, done: str) -> int:
    if find_spec(name) is None:
        return _NOT_INSTALLED
    {"tensorboard": _tensorboard, "wandb": _wandb, "swanlab": _swanlab}[name](RunFolder(Path(folder)), int(done))
    return 0


if __name__ == "__main__":
    sys.exit(_main(*sys.argv[1:]))
