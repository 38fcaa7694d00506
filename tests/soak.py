"""Kill a run again and again, and check that it ends as if nobody had: `python -m tests.soak --kills 50`."""

import argparse
import os
import random
import signal
import tempfile
import time
from collections import Counter
from functools import partial
from pathlib import Path

from tests.support.hooks import wait_for
from tests.support.ranks import Ranks
from tests.support.results import fingerprint
from tests.support.runs import REFERENCE, arguments, train

CASE = REFERENCE / "glm-4v"
RANKS, STEPS = 2, 10
COMMON = {
    "model.path": CASE / "model",
    "data.train": CASE / "data.jsonl",
    "tune.projector": "full",
    "lora.dropout": 0.1,
}
COMMON |= {"train.batch_size": 4, "train.steps": STEPS, "train.learning_rate": 3e-3, "output.save_every": 1}
VARIANTS = [
    COMMON | {"model.dtype": "bf16"},
    COMMON | {"model.dtype": "fp32", "deepspeed": "zero2.json"},
    COMMON | {"model.dtype": "fp32", "tune.language": "full", "deepspeed": "zero3.json"},
]
_DISK_CALLS = ("fsync", "rename", "replace", "unlink", "rmdir", "mkdir")


def _halt_in(phase, rank, calls_to_pass, marker):
    """Make `rank` halt, to be killed, before one of its disk calls in a save or in writing the result."""
    from finetune.checkpoint.store import CheckpointStore
    from finetune.training import run as training_run

    if int(os.environ["RANK"]) != rank:
        return
    state = {"inside": False, "left": calls_to_pass}

    def within(function):
        def wrapper(*args, **kwargs):
            state["inside"] = True
            function(*args, **kwargs)
            state["inside"] = False

        return wrapper

    def counted(function, *args, **kwargs):
        state["left"] -= state["inside"]
        if state["left"] < 0:
            marker.touch()
            time.sleep(600)
        return function(*args, **kwargs)

    if phase == "save":
        CheckpointStore.save = within(CheckpointStore.save)
    else:
        training_run.write_result = within(training_run.write_result)
    for name in _DISK_CALLS:
        setattr(os, name, partial(counted, getattr(os, name)))


def _steps_logged(run):
    return (run / "metrics.jsonl").read_text().count("\n") if (run / "metrics.jsonl").exists() else 0


def launch_and_kill(run, settings, phase, chance):
    """Returns who was killed, or None if the run finished first."""
    marker = run.with_name("halted")
    marker.unlink(missing_ok=True)
    if phase == "step":
        goal, job = _steps_logged(run) + chance.randint(0, 2), Ranks(arguments(run, settings), RANKS)
        wait_for(lambda: _steps_logged(run) >= goal or not job.running())
        time.sleep(chance.uniform(0, 0.3))
    else:
        rank = chance.choice([0, 0, 0, 1]) if phase == "save" else 0
        # Rank 1 touches the disk once in a save, and rank 0 about fifteen times.
        calls = chance.randint(0, 2 if rank else 35 if phase == "save" else 7)
        job = Ranks(arguments(run, settings), RANKS, partial(_halt_in, phase, rank, calls, marker))
        wait_for(lambda: marker.exists() or not job.running())
    victims = chance.choice([[0], [1], [0, 1]]) if phase != "result" else [0]
    for rank in victims:
        job.processes[rank].kill()
    for rank in victims:
        job.processes[rank].join()
    # As a launcher does. A rank that has begun to train takes this only as a request, and has to end by itself.
    for process in job.processes:
        process.terminate()
    statuses = job.wait(timeout=60).statuses
    return ("all ranks" if len(victims) == RANKS else "one rank") if -signal.SIGKILL in statuses else None


def soak(folder, kills, seed, variants=VARIANTS, report=print):
    """Returns how many kills landed in each phase."""
    chance, landed, wanted = random.Random(seed), Counter(), {}
    for number in range(kills):
        if landed.total() >= kills:
            break
        variant, run = number % len(variants), folder / f"run-{number}"
        if variant not in wanted:
            train(folder / f"whole-{variant}", variants[variant], RANKS)
            wanted[variant] = fingerprint(folder / f"whole-{variant}")
        phases = ["save", "step", chance.choice(["save", "result"])][: kills - landed.total()]
        story = []
        for phase in phases:
            if victims := launch_and_kill(run, variants[variant], phase, chance):
                landed[phase] += 1
                story.append(f"{victims} in a {phase}")
        train(run, variants[variant], RANKS)
        assert fingerprint(run) == wanted[variant], f"{run} differs after killing {story}"
        assert sorted(entry.name for entry in (run / "checkpoints").iterdir()) == [f"step-{STEPS}", f"step-{STEPS - 1}"]
        report(f"run {number}: bit-identical after killing {', '.join(story)}")
    assert landed.total() == kills
    return landed


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=50)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        os.environ.update(DS_ACCELERATOR="cpu", OMP_NUM_THREADS="1", FINETUNE_CACHE=scratch)
        counts = soak(Path(scratch), options.kills, options.seed)
    print(f"{counts.total()} kills: {counts['save']} inside a save, {counts['result']} while the result was written.")
