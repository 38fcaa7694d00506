"""Sends a run's metrics to TensorBoard, Weights & Biases or SwanLab.

Each tracker is a separate process that reads `metrics.jsonl` as it grows, so it cannot crash, block or slow down a
rank. `tracking` starts these processes, and the rest of this module runs inside them.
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
"""When training ends, a tracker gets this long to finish before it is killed."""
_PROJECT = "glm-finetune"
_POLL_SECONDS = 1


@contextmanager
def tracking(names: Sequence[Tracker], run: RunFolder, done: int, warn: Callable[[str], None]) -> Iterator[None]:
    """Run the named trackers during the block. They log the steps after step `done`, and a failure only warns."""

    def watch(name: str, process: subprocess.Popen[bytes]) -> None:
        if process.wait():
            warn(f"The {name} tracker has failed, so the run goes on without it. See {run.logs / name}.log")

    watchers: dict[Any, threading.Thread] = {}
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, sys.path))}
    for name in dict.fromkeys(names):
        if find_spec(name) is None:
            warn(f"The {name} tracker is not installed, so the run goes on without it. Run: pip install {name}")
            continue
        # -P keeps the working directory off the import path, because it may have a `wandb` folder.
        command = [sys.executable, "-P", "-m", __name__, name, str(run.path), str(done)]
        try:
            with (run.logs / f"{name}.log").open("ab") as log:
                process = subprocess.Popen(
                    command, stdin=subprocess.PIPE, stdout=log, stderr=log, env=environment, start_new_session=True
                )
        except OSError as error:
            warn(f"The {name} tracker did not start ({error}), so the run goes on without it.")
            continue
        watchers[process] = threading.Thread(target=watch, args=(name, process), daemon=True)
        watchers[process].start()
    try:
        yield
    finally:
        for tracker in watchers:
            tracker.stdin.close()
        for tracker, watcher in watchers.items():
            watcher.join(CLOSING_SECONDS)
            tracker.kill()
            watcher.join()


def _training_has_ended() -> bool:
    """Wait a moment, and tell whether the standard input has closed, which it does however the rank ends."""
    return bool(select.select([sys.stdin], [], [], _POLL_SECONDS)[0])


def _follow(run: RunFolder, done: int) -> Iterator[tuple[int, dict[str, float]]]:
    """Yield each step after step `done` with its metrics, as they are written, until training ends."""
    with run.metrics.open("rb") as file:
        is_last, text = False, b""
        while not is_last:
            is_last = _training_has_ended()
            *lines, text = (text + file.read()).split(b"\n")
            for line in map(json.loads, lines):
                if (step := line.pop("step")) > done:
                    yield step, {_tag(key): float(value) for key, value in line.items() if value is not None}


def _tag(key: str) -> str:
    """Name a metric as the trackers group them: `loss` becomes `train/loss`, and `eval_loss` becomes `eval/loss`."""
    return key.replace("_", "/", 1) if key.startswith("eval_") else f"train/{key}"


def _tensorboard(run: RunFolder, done: int) -> None:
    """Write TensorBoard's event file. torch's `SummaryWriter` would cost an import of torch."""
    from tensorboard.compat.proto.event_pb2 import Event, SessionLog
    from tensorboard.summary.writer.event_file_writer import EventFileWriter

    writer = EventFileWriter(str(run.path / "tensorboard"), flush_secs=5)
    # This event hides what an interrupted launch logged for the steps that are now run again.
    writer.add_event(Event(step=done + 1, session_log={"status": SessionLog.START}))
    for step, values in _follow(run, done):
        scalars = [{"tag": tag, "simple_value": value} for tag, value in values.items()]
        writer.add_event(Event(step=step, wall_time=time.time(), summary={"value": scalars}))
    writer.close()


def _init_options(run: RunFolder) -> dict[str, Any]:
    """Return the arguments that `wandb.init` and `swanlab.init` share.

    The id is a hash of the first line of metrics. So a resumed run keeps its id, and a new run in the same folder gets
    another.
    """
    with run.metrics.open() as file:
        while not (first := file.readline()) and not _training_has_ended():
            pass
    return {"id": json_digest(first)[:21], "resume": "allow", "config": yaml.safe_load(run.recipe.read_bytes())}


def _wandb(run: RunFolder, done: int) -> None:
    """Log to the Weights & Biases project that `WANDB_PROJECT` names."""
    import wandb

    project = os.environ.get("WANDB_PROJECT", _PROJECT)
    with wandb.init(project=project, name=run.path.resolve().name, dir=run.path, **_init_options(run)) as sink:
        for step, values in _follow(run, done):
            sink.log(values, step=step, commit=True)


def _swanlab(run: RunFolder, done: int) -> None:
    """Log to the SwanLab project that `SWANLAB_PROJECT` names."""
    # swanlab parses this variable as JSON, and crashes on a plain name. So it is removed before the import.
    project, folder = os.environ.pop("SWANLAB_PROJECT", "") or _PROJECT, str(run.path / "swanlog")
    import swanlab

    swanlab.init(project=project, experiment_name=run.path.resolve().name, logdir=folder, **_init_options(run))
    for step, values in _follow(run, done):
        swanlab.log(values, step=step)
    swanlab.finish()


if __name__ == "__main__":
    log_metrics = {"tensorboard": _tensorboard, "wandb": _wandb, "swanlab": _swanlab}[sys.argv[1]]
    log_metrics(RunFolder(Path(sys.argv[2])), int(sys.argv[3]))
