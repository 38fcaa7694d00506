"""Mapping a function over a stream in worker processes, in order and in bounded memory."""

import multiprocessing
import os
import signal
import warnings
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from itertools import chain, islice
from typing import Any, TypeVar

from finetune.distributed.hardware import usable_cores
from finetune.distributed.signals import end_with_parent
from finetune.errors import FinetuneError

T = TypeVar("T")
R = TypeVar("R")
# One process reads the file, and cannot feed more.
_MOST_WORKERS = 16
_work: Callable[[Any], Any]


def parallel_map(work: Callable[[T], R], items: Iterable[T]) -> Iterator[R]:
    """The workers are forked, so they get `work` with its tokenizer as it is, and import nothing again."""
    items = iter(items)
    first = list(islice(items, min(usable_cores(), _MOST_WORKERS)))
    if len(first) < 2:
        yield from map(work, chain(first, items))
        return
    pool = ProcessPoolExecutor(len(first), multiprocessing.get_context("fork"), _start, (work, os.getpid()))
    try:
        with warnings.catch_warnings():
            # Python warns of forking beside other threads. The workers take none of those threads' locks.
            warnings.simplefilter("ignore", DeprecationWarning)
            pending: deque[Future[R]] = deque(pool.submit(_call, item) for item in first)
        for item in items:
            pending.append(pool.submit(_call, item))
            if len(pending) > 2 * len(first):
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    except BrokenProcessPool as error:
        raise FinetuneError(
            "A process that prepared the data was killed. The kernel does that when the host runs out of memory."
        ) from error
    finally:
        pool.shutdown(cancel_futures=True)


def _start(work: Callable[[Any], Any], parent: int) -> None:
    global _work
    _work = work
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    end_with_parent(parent)


def _call(item: Any) -> Any:
    return _work(item)
