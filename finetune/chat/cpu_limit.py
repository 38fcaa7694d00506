"""Stops a computation that does not end, such as a chat template that loops for ever."""

import signal
import threading
from collections.abc import Callable
from functools import cache
from types import FrameType
from typing import TypeVar

T = TypeVar("T")


class OutOfTime(BaseException):
    """The computation has used up its time. Like `KeyboardInterrupt`, this passes through `except Exception`."""


def within_cpu_time(seconds: float, work: Callable[[], T]) -> T:
    """Return `work()`, or raise `OutOfTime` after `seconds` of CPU time, which a busy machine does not use up sooner.

    Python interrupts only its main thread, so in any other thread there is no limit.
    """
    if threading.current_thread() is not threading.main_thread():
        return work()
    _install_handler()
    signal.setitimer(signal.ITIMER_VIRTUAL, seconds)
    try:
        return work()
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)


@cache
def _install_handler() -> None:
    def interrupt(_signal: int, _frame: FrameType | None) -> None:
        raise OutOfTime

    signal.signal(signal.SIGVTALRM, interrupt)
