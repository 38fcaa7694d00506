"""Saying which rank the others are waiting for, long before a collective's timeout does.

A thread on each rank writes the number of collectives that the rank has begun into a file, every few seconds. The files
are in the run folder and not in torch's store, which stops answering when rank 0 does.
"""

import json
import os
import socket
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch.distributed as dist

from finetune.distributed.group import Group

_BEAT_SECONDS = 5.0
_PATIENCE_SECONDS = 120.0

_has_progressed = threading.Event()


def note_progress() -> None:
    """Say that this rank is at work, in a long stretch without collectives. It is then not blamed for a stall."""
    _has_progressed.set()


class _Watchdog:
    def __init__(self, group: Group, folder: Path, say: Callable[[str], None]) -> None:
        self._rank, self._say = group.rank, say
        self.files = [folder / f".rank-{rank}.beat" for rank in range(group.size)]
        self._beats: dict[int, tuple[list[Any], float]] = {}
        """Each rank's latest beat, and when it was first seen. Only this machine's clock is used."""
        self._collectives, self._since, self._patience = -1, 0.0, _PATIENCE_SECONDS
        self._worked = float("-inf")

    def beat(self) -> None:
        """Publish this rank's progress, and speak if it has made none for long and another rank is to blame."""
        now = time.monotonic()
        groups: list[Any] = list(dist.distributed_c10d._world.pg_map)
        if (collectives := sum(each._get_sequence_number_for_group() for each in groups)) != self._collectives:
            self._collectives, self._since, self._patience = collectives, now, _PATIENCE_SECONDS
        if _has_progressed.is_set():
            _has_progressed.clear()
            self._worked = now
        is_working = now - self._worked < _PATIENCE_SECONDS / 2
        self.files[self._rank].write_text(json.dumps([collectives, socket.gethostname(), os.getpid(), now, is_working]))
        # While this rank makes progress, it waits for nobody and need not read the others' files.
        if now > self._since:
            self._read_beats(now)
        if now - self._since >= self._patience and (awaited := self._awaited(now)):
            self._patience *= 2
            if self._rank == min(self._beats.keys() - awaited, default=self._rank):
                self._report(awaited, now - self._since)

    def _read_beats(self, now: float) -> None:
        for rank, file in enumerate(self.files):
            with suppress(OSError, ValueError):
                beat = json.loads(file.read_text())
                if rank not in self._beats or beat != self._beats[rank][0]:
                    self._beats[rank] = beat, now

    def _awaited(self, now: float) -> list[int]:
        """List the ranks that have stopped beating, or else those that are behind the others and not at work."""
        if frozen := [rank for rank, (_, seen) in self._beats.items() if now - seen > _PATIENCE_SECONDS / 2]:
            return frozen
        counts = {rank: beat[0] for rank, (beat, _) in self._beats.items()}
        behind = [rank for rank, count in counts.items() if count == min(counts.values())]
        return [rank for rank in behind if not self._beats[rank][0][4]] if len(behind) < len(counts) else []

    def _report(self, awaited: list[int], seconds: float) -> None:
        ranks = ", ".join(f"rank {r} (process {self._beats[r][0][2]} on {self._beats[r][0][1]})" for r in awaited)
        self._say(
            f"For {timedelta(seconds=round(seconds))} the other ranks have been waiting for {ranks}. Its log is in "
            f"{self.files[0].parent}, and `py-spy dump --pid PID` shows where it is. If it is stuck, kill it, and "
            "repeat the command to continue from the last checkpoint."
        )


@contextmanager
def watching_for_stalls(group: Group, folder: Path, say: Callable[[str], None]) -> Iterator[None]:
    """Inside the block, have one rank call `say` when the job has waited for another for minutes. It ends nothing."""
    watchdog, finished = _Watchdog(group, folder, say), threading.Event()

    def watch() -> None:
        while not finished.wait(_BEAT_SECONDS):
            # A full disk is for the run itself to report.
            with suppress(OSError):
                watchdog.beat()

    if group.size > 1:
        threading.Thread(target=watch, daemon=True).start()
    try:
        yield
    finally:
        finished.set()
        with suppress(OSError):
            watchdog.files[group.rank].unlink()
