"""The process that runs reward functions for a rank, so that one which hangs or crashes can be named and killed.

Plain functions run one at a time in the main thread, where they may use `signal.alarm` and `asyncio.run`. The
coroutines of async ones then run together, on an event loop that lasts as long as the process.
"""

import asyncio
import faulthandler
import inspect
import json
import os
import pickle
import random
import signal
import socket
import sys
import threading
import types
from collections.abc import Awaitable, Coroutine, Generator, Iterator
from contextlib import contextmanager
from contextvars import Context, ContextVar, copy_context
from pathlib import Path
from typing import Any

import numpy as np

from finetune.distributed.signals import STOP_SIGNALS
from finetune.scoring.functions import RewardFunction, checked_scores, describe_failure
from finetune.scoring.protocol import Event, Load, Score

_CURRENT: ContextVar["_Call | None"] = ContextVar("call", default=None)


def main(descriptor: int) -> None:
    """Do the tasks that arrive on the socket with this file descriptor, until the rank closes it."""
    _start_guard(descriptor)
    _survive_stop_signals()
    faulthandler.enable()
    del sys.argv[1:]
    os.set_inheritable(descriptor, False)
    with socket.socket(fileno=descriptor) as connection, connection.makefile("rb") as requests:
        worker = _Worker(connection)
        while requests.peek(1):
            worker.run(pickle.load(requests))


def _start_guard(descriptor: int) -> None:
    """Fork a process that kills this process group when standard input ends, which it does when the rank does.

    A thread could not do that while a reward holds the GIL. The guard keeps the stop signals blocked.
    """
    if os.fork() == 0:
        try:
            os.close(descriptor)
            os.read(0, 1)
        finally:
            os.killpg(0, signal.SIGKILL)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)


def _survive_stop_signals() -> None:
    """Ignore the signals that ask a run to save and stop, which schedulers send to every process of a job.

    A reward's own processes must still die of `terminate()`. `SIG_IGN` would be inherited, but a handler is dropped by
    `exec`, and is taken back here after a `fork`. The signals are blocked meanwhile, so that an early one is not lost.
    """

    def ignore(_signal: int, _frame: object) -> None:
        pass

    def unblock() -> None:
        signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)

    def restore() -> None:
        for number in STOP_SIGNALS:
            if signal.getsignal(number) is ignore:
                signal.signal(number, signal.SIG_DFL)
        unblock()

    for number in STOP_SIGNALS:
        signal.signal(number, ignore)
    os.register_at_fork(
        before=lambda: signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS),
        after_in_parent=unblock,
        after_in_child=restore,
    )
    unblock()


class _Call:
    """One task in progress, with random generators of its own, which other calls cannot advance during an `await`."""

    def __init__(self, connection: socket.socket, index: int, seed: int, file: Path | None) -> None:
        self._connection, self._index, self._file = connection, index, file
        self._process, self._is_over = os.getpid(), False
        random.seed(seed)
        np.random.seed(seed)
        if torch := sys.modules.get("torch"):
            torch.manual_seed(seed)
        self._random, self._numpy = random.getstate(), np.random.get_state()

    def report(self, event: Event, value: Any = None) -> None:
        """Tell the rank of an event. A fork, or a background task that outlives its call, reports nothing."""
        if event == "done":
            self._end_if_forked(0)
        if not self._is_over and os.getpid() == self._process:
            self._connection.sendall(json.dumps([event, self._index, value]).encode() + b"\n")
        self._is_over |= event == "done"

    @contextmanager
    def failing_on(self, kind: type[BaseException]) -> Iterator[None]:
        """Report such an error in the block as the call's failure, and then wait for the rank to kill this process."""
        try:
            yield
        except kind as error:
            status = (error.code or 0) if isinstance(error, SystemExit) else 1
            self._end_if_forked(status if isinstance(status, int) else 1)
            self.report("failed", describe_failure(error, self._file))
            threading.Event().wait()

    def _end_if_forked(self, status: int) -> None:
        """End a reward's own fork that has come back here, with the status that its parent expects of it."""
        if os.getpid() != self._process:
            os._exit(status)

    @contextmanager
    def running(self) -> Iterator[None]:
        """Run a block as this call: with its random state, and with the blame if the process hangs or dies."""
        self.report("running")
        random.setstate(self._random)
        np.random.set_state(self._numpy)
        try:
            # In a task of its own, `sys.exit` would end the event loop, and never reach whoever awaits that task.
            with self.failing_on(SystemExit):
                yield
        finally:
            self._random, self._numpy = random.getstate(), np.random.get_state()
            self.report("waiting")

    @types.coroutine
    def drive(self, coroutine: Coroutine[Any, Any, Any]) -> Generator[Any, None, Any]:
        """Await a coroutine, and run each stretch between its `await`s as this call."""
        thrown = None
        while True:
            try:
                with self.running():
                    awaited = coroutine.send(None) if thrown is None else coroutine.throw(thrown)
            except StopIteration as finished:
                return finished.value
            try:
                thrown = None
                yield awaited
            except BaseException as error:
                thrown = error


class _Worker:
    """The loaded functions and their event loop."""

    def __init__(self, connection: socket.socket) -> None:
        self._connection = connection
        self._functions: dict[str, RewardFunction] = {}
        self._loop = asyncio.new_event_loop()
        self._loop.set_task_factory(_make_task)

    def run(self, tasks: list[Load | Score]) -> None:
        """Do the tasks, and report each one's result. The rank kills this process at the first failure."""
        pending = []
        for index, task in enumerate(tasks):
            # A reward's own `asyncio.run` leaves the thread without a loop.
            asyncio.set_event_loop(self._loop)
            file = task.file if isinstance(task, Load) else self._functions[task.name].file
            call = _Call(self._connection, index, task.seed, file)
            if isinstance(task, Load):
                self._load(call, task)
            elif finishing := self._score(call, task):
                pending.append(finishing)
        for each in pending:
            self._loop.run_until_complete(each)

    def _load(self, call: _Call, task: Load) -> None:
        with call.failing_on(BaseException), call.running():
            self._functions[task.name] = function = RewardFunction(task)
            call.report("done", function.required)

    def _score(self, call: _Call, task: Score) -> "asyncio.Task[None] | None":
        """Call a reward. For an async one, return the task that will finish the call once the loop runs."""
        function, keywords = self._functions[task.name], pickle.loads(task.keywords)
        count = len(keywords["completions"])

        async def finish(result: Awaitable[Any]) -> None:
            with call.failing_on(BaseException):
                call.report("done", checked_scores(await result, count))

        with call.failing_on(BaseException), call.running():
            if inspect.isawaitable(result := function(keywords)):
                (context := copy_context()).run(_CURRENT.set, call)
                return self._loop.create_task(finish(result), context=context)
            call.report("done", checked_scores(result, count))
        return None


def _make_task(loop: asyncio.AbstractEventLoop, coroutine: Any, **options: Any) -> "asyncio.Task[Any]":
    """Make a task that runs as a part of the call that started it, as do those of a reward's own `asyncio.gather`."""
    context: Context | None = options.get("context")
    call = _CURRENT.get() if context is None else context.get(_CURRENT)

    async def as_call(owner: _Call) -> Any:
        return await owner.drive(coroutine)

    return asyncio.Task(as_call(call) if call else coroutine, loop=loop, **options)
