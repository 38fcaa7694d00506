"""Stops a rank cleanly: on a signal, when its launcher is gone, and when another rank has died."""

import os
import signal
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from typing import Any

import psutil

from finetune.errors import EXIT_UNFINISHED, FinetuneError

STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1)
_POLL_SECONDS = 0.5
# This rank gets this long to notice a dead peer by itself, and to print a better message.
_GRACE_SECONDS = 3.0


class StopRequest:
    """A flag that the trainer reads between steps. Until `defer` is called, a request ends the process at once."""

    requested = False
    _deferred = False

    def defer(self) -> None:
        """Let later requests wait for the end of the step. Call this as soon as there is progress to save."""
        self._deferred = True

    def request(self, *_signal_arguments: Any) -> None:
        """Ask the rank to stop. This method also serves as a signal handler."""
        self.requested = True
        if not self._deferred:
            os._exit(EXIT_UNFINISHED)


@contextmanager
def stop_requests() -> Iterator[StopRequest]:
    """Yield a `StopRequest` that is set by any of `STOP_SIGNALS`, and by the end of the launcher."""
    stop = StopRequest()
    with handling(STOP_SIGNALS, stop.request):
        if (launchers := _launchers()) is None:
            stop.request()
        with _watching(launchers or [], stop.request):
            yield stop


@contextmanager
def handling(signals: Iterable[int], handler: Any) -> Iterator[None]:
    """Handle the signals with `handler` inside the block. Outside the main thread this does nothing."""
    with ExitStack() as stack:
        # Only the main thread may set a handler, and only it is interrupted.
        with suppress(ValueError):
            for number in signals:
                stack.callback(signal.signal, number, signal.signal(number, handler))
        yield


def on_ctrl_c(handler: Any) -> AbstractContextManager[None]:
    """Return a context inside which Ctrl-C goes to `handler`."""
    return handling([signal.SIGINT], handler)


@contextmanager
def ending_with(peer_ids: Iterable[int]) -> Iterator[None]:
    """End this process soon after any of these processes ends. NCCL would wait for a dead rank until its timeout."""
    peers = [psutil.Process(pid) for pid in peer_ids]

    def give_up() -> None:
        with suppress(OSError):
            os.write(2, b"Another rank has ended. This one exits too, because it would wait for that rank for ever.\n")
        os._exit(1)

    with _watching(peers, give_up, _GRACE_SECONDS):
        try:
            yield
        except RuntimeError as error:
            # A collective fails in many ways when a rank is gone, and its traceback says nothing of use.
            time.sleep(_POLL_SECONDS)
            if any(map(_has_ended, peers)):
                raise FinetuneError(
                    "Another rank has ended, so this one stops. "
                    "Repeat the command to continue from the last checkpoint."
                ) from error
            raise


def end_with_parent(parent: int) -> None:
    """End this worker process when its parent ends. An orphan would keep its memory, and its file locks."""

    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(_POLL_SECONDS / 2)
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()


def _launchers() -> list[psutil.Process] | None:
    """Return the launcher processes whose end should stop this rank, or None if one of them has already ended.

    One is the parent. If that is DeepSpeed's inner launcher, the other is the `deepspeed` command above it, which
    forwards no signals.
    """
    if "LOCAL_RANK" not in os.environ:
        return []
    launchers = psutil.Process().parents()[:2]
    with suppress(psutil.Error, OSError, IndexError):
        argv = launchers[0].cmdline()
        # The command passes this flag to a launcher that is its own child, and not to one that it starts over ssh.
        if "deepspeed.launcher.launch" in argv and any(word.startswith("--log_level=") for word in argv):
            # If the command has ended, the process that adopted the launcher is in another process group.
            return launchers if os.getpgid(launchers[1].pid) == os.getpgid(launchers[0].pid) else None
    return launchers[:1]


@contextmanager
def _watching(processes: list[psutil.Process], react: Callable[[], None], delay: float = 0) -> Iterator[None]:
    """Call `react` from a thread, `delay` seconds after any of the processes ends, unless the block is over by then."""
    finished = threading.Event()

    def watch() -> None:
        while not finished.wait(_POLL_SECONDS):
            if any(map(_has_ended, processes)) and not finished.wait(delay):
                react()
                return

    threading.Thread(target=watch, daemon=True).start()
    try:
        yield
    finally:
        finished.set()


def _has_ended(process: psutil.Process) -> bool:
    """Tell whether a process has exited, even if its parent has not yet collected its status."""
    try:
        return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True
