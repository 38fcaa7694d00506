"""This module maps a function over a stream in worker processes, in order and in bounded memory."""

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
# One process reads the file, and cannot keep more workers busy than this.
_MAX_WORKERS = 16
_work: Callable[[Any], Any]


def parallel_map(work: Callable[[T], R], items: Iterable[T]) -> Iterator[R]:
    """Yield `work(item)` for each item, in order. With one core or one item, no worker is started.

    The workers are forked, so they inherit `work` with its tokenizer, and import nothing again. Unlike `Executor.map`,
    this reads only a few items ahead.
    """
    items = iter(items)
    first = list(islice(items, min(usable_cores(), _MAX_WORKERS)))
    if len(first) < 2:
        yield from map(work, chain(first, items))
        return
    pool = ProcessPoolExecutor(len(first), multiprocessing.get_context("fork"), _start_worker, (work, os.getpid()))
    try:
        # Python warns of forking beside other threads. The workers take none of those threads' locks.
        with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
            pending: deque[Future[R]] = deque(pool.submit(_run_in_worker, item) for item in first)
        for item in items:
            pending.append(pool.submit(_run_in_worker, item))
            if len(pending) > 2 * len(first):
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    except BrokenProcessPool as error:
        raise FinetuneError(
            "A tokenizing process was killed, most likely for lack of host memory. Free some, and repeat the command."
        ) from error
    finally:
        pool.shutdown(cancel_futures=True)


def _start_worker(work: Callable[[Any], Any], parent: int) -> None:
    global _work
    _work = work
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    end_with_parent(parent)


def _run_in_worker(item: Any) -> Any:
    return _work(item)
