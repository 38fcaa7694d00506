"""Stopping well: on a signal, when the launcher is gone, and when another rank has died."""

import os
import signal
import threading
import time
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from types import FrameType
from typing import Any

import psutil

from finetune.errors import EXIT_UNFINISHED, FinetuneError

STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1)
_POLL_SECONDS = 0.5
# Time for this rank to notice a lost peer by itself, and to say why.
_GRACE_SECONDS = 3.0


class StopRequest:
    """Before the first step there is nothing to save, and a request ends the process. After `defer`, it waits."""

    def __init__(self) -> None:
        self.requested = False
        self._deferred = False

    def defer(self) -> None:
        self._deferred = True

    def request(self, _signal: int = 0, _frame: FrameType | None = None) -> None:
        self.requested = True
        if not self._deferred:
            os._exit(EXIT_UNFINISHED)


@contextmanager
def stop_requests() -> Iterator[StopRequest]:
    """Turn the stop signals, and the end of the launcher, into a `StopRequest`."""
    stop = StopRequest()
    previous = {number: signal.signal(number, stop.request) for number in STOP_SIGNALS}
    finished = threading.Event()

    def watch(launchers: list[psutil.Process] | None) -> None:
        if launchers is None or _wait_for_an_end(launchers, finished):
            stop.request()

    threading.Thread(target=watch, args=(_launchers(),), daemon=True).start()
    try:
        yield stop
    finally:
        finished.set()
        for number, handler in previous.items():
            signal.signal(number, handler)


@contextmanager
def on_ctrl_c(handler: Any) -> Iterator[None]:
    with ExitStack() as stack:
        # Only the main thread may set a handler, and only it is interrupted.
        with suppress(ValueError):
            stack.callback(signal.signal, signal.SIGINT, signal.signal(signal.SIGINT, handler))
        yield


@contextmanager
def ending_with(peer_ids: Iterable[int]) -> Iterator[None]:
    """End this process soon after any peer's does. NCCL would wait for the dead rank until its timeout."""
    peers = [psutil.Process(pid) for pid in peer_ids]
    finished = threading.Event()

    def watch() -> None:
        if _wait_for_an_end(peers, finished) and not finished.wait(_GRACE_SECONDS):
            with suppress(OSError):
                os.write(2, b"Another rank has ended, and this one would wait for it for ever. So it ends too.\n")
            os._exit(1)

    threading.Thread(target=watch, daemon=True).start()
    try:
        yield
    except RuntimeError as error:
        # A collective fails in many ways when a rank is gone, and its traceback says nothing of use.
        time.sleep(_POLL_SECONDS)
        if any(map(_has_ended, peers)):
            raise FinetuneError(
                "Another rank has ended, so this one stops. Repeat the command to continue from the last checkpoint."
            ) from error
        raise
    finally:
        finished.set()


def end_with_parent(parent: int) -> None:
    """A helper that outlived a killed parent would keep its memory, and its locks on the cache and the run folder."""

    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(_POLL_SECONDS / 2)
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()


def _launchers() -> list[psutil.Process] | None:
    """Our parent and, above DeepSpeed's inner launcher, the `deepspeed` command, which passes no signal on.

    None if that command has already ended.
    """
    if "LOCAL_RANK" not in os.environ:
        return []
    launchers = psutil.Process().parents()[:2]
    with suppress(psutil.Error, OSError, IndexError):
        words = launchers[0].cmdline()
        # The command passes this flag to a launcher that is its own child, and not to one that it starts over ssh.
        if "deepspeed.launcher.launch" in words and any(word.startswith("--log_level=") for word in words):
            # Whoever adopts an orphan is in another process group.
            return launchers if os.getpgid(launchers[1].pid) == os.getpgid(launchers[0].pid) else None
    return launchers[:1]


def _wait_for_an_end(processes: list[psutil.Process], finished: threading.Event) -> bool:
    """True once one of the processes has ended, or false if `finished` comes first."""
    while not finished.wait(_POLL_SECONDS):
        if any(map(_has_ended, processes)):
            return True
    return False


def _has_ended(process: psutil.Process) -> bool:
    try:
        return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True
