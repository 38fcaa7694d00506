"""The rank's side of a reward worker: starts the process, gives it tasks, and notices when it hangs or dies."""

import json
import os
import pickle
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from finetune.distributed.signals import STOP_SIGNALS
from finetune.scoring.protocol import Load, Score, TaskFailed

_POLL_SECONDS = 0.1
# Starting Python and importing a user's libraries may take far longer than any call of a reward.
_LOAD_SECONDS = 600.0
# A worker gets this long to run its `atexit` functions, and to flush the files that a reward has open.
_EXIT_SECONDS = 2.0
_MAIN = "import sys; sys.path[:] = sys.argv[2:]; from finetune.scoring.worker import main; main(int(sys.argv[1]))"


class WorkerProcess:
    """A process that runs reward functions. It leads a process group, which holds whatever they start."""

    def __init__(self) -> None:
        self._socket, theirs = socket.socketpair()
        self._received = b""
        # The worker inherits the mask, so a request to stop cannot kill it before it has its handlers.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
        try:
            with theirs:
                self._process = subprocess.Popen(
                    [sys.executable, "-u", "-c", _MAIN, str(theirs.fileno()), *map(str, sys.path)],
                    # Nothing is written to this pipe. Its end tells the worker's guard that the rank is gone.
                    stdin=subprocess.PIPE,
                    pass_fds=[theirs.fileno()],
                    start_new_session=True,
                    # The order of a set of strings must be the same on every rank, and after a resume.
                    env={"PYTHONHASHSEED": "0", **os.environ},
                )
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)

    def load(self, tasks: Sequence[Load], timeout: float) -> list[list[str]]:
        """Load reward functions, and return the required parameters of each."""
        return self.run(tasks, max(timeout, _LOAD_SECONDS))

    def run(self, tasks: Sequence[Load] | Sequence[Score], timeout: float) -> list[Any]:
        """Return the result of each task, or raise `TaskFailed`, after which the worker must be closed.

        Async calls share one thread and may queue for a server, so the time since a call began says little about it.
        The worker counts as hanging once no task has begun or finished for `timeout` seconds.
        """
        self._socket.settimeout(min(timeout, _LOAD_SECONDS))
        # If the worker is dead or stuck, the loop below says so.
        with suppress(OSError):
            self._socket.sendall(pickle.dumps(list(tasks)))
        results: dict[int, Any] = {}
        begun: set[int] = set()
        running, progressed = None, time.monotonic()
        while len(results) < len(tasks):
            status = self._process.poll()
            events = self._receive()
            for event, index, value in events:
                if event == "failed":
                    raise TaskFailed(index, value)
                if event == "done":
                    results[index] = value
                if event == "done" or index not in begun:
                    progressed = time.monotonic()
                begun.add(index)
                running = index if event == "running" else None
            has_died = status is not None and not events
            if len(results) < len(tasks) and (has_died or time.monotonic() - progressed > timeout):
                culprit = min(set(range(len(tasks))) - results.keys()) if running is None else running
                raise TaskFailed(culprit, _describe_hang(timeout) if status is None else _describe_exit(status))
        return [results[index] for index in range(len(tasks))]

    def close(self, *, wait: bool) -> None:
        """End the worker and all that it has started. With `wait`, an idle worker first gets a moment to exit."""
        with self._socket, suppress(OSError):
            # Unlike `close`, this reaches the worker even if a fork of the rank still holds the socket.
            self._socket.shutdown(socket.SHUT_RDWR)
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(_EXIT_SECONDS if wait else 0)
        with suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.communicate()

    def _receive(self) -> list[Any]:
        """Wait a moment for the worker, and return the events that have arrived."""
        self._socket.settimeout(_POLL_SECONDS)
        while b"\n" not in self._received:
            try:
                chunk = self._socket.recv(1 << 16)
            except (TimeoutError, ConnectionError):
                return []
            if not chunk:
                time.sleep(_POLL_SECONDS)
                return []
            self._received += chunk
        *lines, self._received = self._received.split(b"\n")
        return [json.loads(line) for line in lines]


def _describe_hang(timeout: float) -> str:
    return (
        f"did not return within {timeout:g} seconds. Give what it waits for a time limit, "
        "or raise rollout.reward_timeout if it is only slow."
    )


def _describe_exit(status: int) -> str:
    how = f"with exit status {status}" if status >= 0 else f"by signal {-status} ({signal.strsignal(-status)})"
    memory = " Linux also sends that signal when the host runs out of memory." if status == -signal.SIGKILL else ""
    return f"ended its process {how}.{memory} Run code that may crash or exit in a subprocess, and return a score."
