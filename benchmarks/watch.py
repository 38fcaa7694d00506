"""Runs a toolkit's own command and measures it from outside, in the same way for every toolkit."""

import json
import os
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, redirect_stdout, suppress
from dataclasses import dataclass
from io import StringIO
from pathlib import Path
from typing import Any, NoReturn

import psutil

from finetune.cli import main
from finetune.distributed.launcher import rank_environments

ROOT = Path(__file__).resolve().parent.parent
MIB, GIB = 1 << 20, 1 << 30
CPU_RANKS = {"DS_ACCELERATOR": "cpu", "CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1"}
_POLL_SECONDS = 0.05
# This recipe sets every key to its default.
_RECIPE = "glm4_lora.yaml"


@dataclass(frozen=True)
class Moment:
    """The time and the resource use at which a step's line appeared in the log."""

    seconds: float
    cpu_seconds: float
    """This is the CPU time of the command and all its descendants, since the launch."""
    peak_bytes: int
    """The highest resident memory that any one of those processes has had."""


def memory_status(field: str, process: int | str = "self") -> int:
    """Read a field of a process's `/proc/PID/status`, in bytes."""
    found = re.search(rf"{field}:\s+(\d+) kB", Path(f"/proc/{process}/status").read_text())
    return int(found[1]) * 1024 if found else 0


def watch(command: Sequence[Any], environment: Mapping[str, str], step_log: Path, steps: Iterable[int]) -> list[Moment]:
    """Run a command, and return a `Moment` for each of `steps`. It must write a line per step to `step_log`."""
    wanted, output = sorted(steps), step_log.parent.with_suffix(".log")
    moments: list[Moment] = []
    began = time.perf_counter()
    with output.open("w") as file:
        child = psutil.Popen(list(map(str, command)), env=os.environ | environment, stdout=file, stderr=file)
        while len(moments) < len(wanted) and child.poll() is None:
            time.sleep(_POLL_SECONDS)
            if step_log.exists() and step_log.read_bytes().count(b"\n") >= wanted[len(moments)]:
                moments.append(_moment(child, time.perf_counter() - began))
        if child.wait() or len(moments) < len(wanted):
            raise SystemExit(f"{command[0]} failed:\n{output.read_text()[-4000:]}")
    return moments


def _moment(command: psutil.Process, seconds: float) -> Moment:
    cpu, peak = 0.0, 0
    for process in (command, *command.children(recursive=True)):
        with suppress(psutil.Error, OSError):
            cpu += sum(process.cpu_times()[:4])
            peak = max(peak, memory_status("VmHWM", process.pid))
    return Moment(seconds, cpu, peak)


def our_arguments(settings: Mapping[str, Any], recipe: str = _RECIPE) -> list[str]:
    """Turn a recipe and settings into command-line arguments."""
    return ["--recipe", recipe, *(f"{key}={value}" for key, value in settings.items())]


def our_command(verb: str, settings: Mapping[str, Any], *flags: Any) -> list[str]:
    """Return the command line of `finetune VERB` with these settings and flags."""
    return [sys.executable, "-m", "finetune", verb, *map(str, flags), *our_arguments(settings)]


def our_plan(settings: Mapping[str, Any], *flags: Any, recipe: str = _RECIPE) -> dict[str, Any]:
    """Run `finetune plan --json` in this process, and return the plan."""
    with redirect_stdout(StringIO()) as output:
        if main(["plan", "--json", *map(str, flags), *our_arguments(settings, recipe)]):
            raise SystemExit("finetune plan failed")
    return json.loads(output.getvalue())


def run_ranks(module: str, arguments: Sequence[Any], ranks: int, timeout: float | None = None) -> list[Any]:
    """Run a benchmark's module as each rank of a job, and return the JSON value that each printed last."""
    command = [sys.executable, "-m", module, *map(str, arguments)]
    started = [
        subprocess.Popen(command, env=os.environ | place, stdout=subprocess.PIPE, text=True)
        for place in rank_environments(ranks)
    ]
    try:
        outputs = [process.communicate(timeout=timeout)[0] for process in started]
    finally:
        for process in started:
            process.kill()
    if any(process.returncode for process in started):
        raise SystemExit(f"{module} failed:\n{outputs[0][-4000:]}")
    return [json.loads(output.splitlines()[-1]) for output in outputs]


def finish(result: Any) -> NoReturn:
    """Print a rank's result for `run_ranks`, and end the process."""
    print(json.dumps(result), flush=True)
    os._exit(0)


@contextmanager
def scratch_folder(environment: Mapping[str, str] = CPU_RANKS) -> Iterator[Path]:
    """Yield a folder in TMPDIR for models, data, runs and our cache, and apply `environment` to this process."""
    with tempfile.TemporaryDirectory() as name:
        os.environ.update(environment, FINETUNE_CACHE=f"{name}/cache")
        yield Path(name)


def our_metrics(run: Path) -> list[dict[str, Any]]:
    """Read a run's `metrics.jsonl`."""
    return [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()]


def table(heading: Sequence[str], rows: Iterable[Sequence[Any]]) -> str:
    """Format a Markdown table, ready for the docs."""
    lines = [f"| {' | '.join(map(str, row))} |" for row in (heading, *rows)]
    return "\n".join([lines[0], "|---" * len(heading) + "|", *lines[1:]])
