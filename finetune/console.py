"""Printing to the user: progress, errors, and the redirection of library output to a log file."""

import io
import os
import re
import shlex
import shutil
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

from rich.console import Console

from finetune.errors import FinetuneError, UserError

_PATIENCE_SECONDS = 8
# As the user has it: a rank adds to its own.
_SHELL_PATH = os.environ.get("PATH", "")
_CONTROL = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


class _Screen(io.FileIO):
    """Output whose reader may go away, as `tee` does on Ctrl-C. That must not cost the run its save."""

    def write(self, content: Any) -> int:
        try:
            return super().write(content)
        except OSError:
            return len(content)


def plain_console(file: IO[str], *, quiet: bool = False) -> Console:
    """Prints users' text as it is, with no markup, emoji codes or wrapping, and in any locale."""
    if isinstance(file, io.TextIOWrapper):
        file.reconfigure(errors="backslashreplace")
    return Console(file=file, quiet=quiet, markup=False, emoji=False, highlight=False, soft_wrap=True)


@contextmanager
def redirect_output(log: Path, *, speaks: bool) -> Iterator[Console]:
    """Send standard output and error, C code's too, to `log`. Yields a console on the real output."""
    try:
        log.parent.mkdir(parents=True, exist_ok=True)
        log.touch()
    except OSError as error:
        raise UserError(f"output.dir: cannot write {log}: {error.strerror}. Name another folder.") from error
    _flush()
    real = {descriptor: os.dup(descriptor) for descriptor in (1, 2)}
    with log.open("ab") as file, io.TextIOWrapper(_Screen(os.dup(1), "w"), "utf-8", "replace") as screen:
        for descriptor in real:
            os.dup2(file.fileno(), descriptor)
        try:
            yield plain_console(screen, quiet=not speaks)
        finally:
            _flush()
            for descriptor, saved in real.items():
                os.dup2(saved, descriptor)
                os.close(saved)


@contextmanager
def message_if_slow(console: Console, message: str) -> Iterator[None]:
    """Say what is going on, but only if it takes long enough for the user to wonder."""
    timer = threading.Timer(_PATIENCE_SECONDS, console.print, [message])
    timer.start()
    try:
        yield
    finally:
        timer.cancel()


@contextmanager
def progress_bar(console: Console, doing: str) -> Iterator[Callable[[str, float], None]]:
    """Yields a function that shows how far the work on a name has got: a bar on a terminal, otherwise a few lines."""
    from rich.progress import BarColumn, Progress, TaskID, TaskProgressColumn, TextColumn, TimeRemainingColumn

    columns = (TextColumn("{task.description}", markup=False), BarColumn(), TaskProgressColumn(), TimeRemainingColumn())
    # Without a thread of its own, which could hold a lock at the moment that workers are forked.
    bar = Progress(
        *columns, console=console, auto_refresh=False, transient=True, redirect_stdout=False, redirect_stderr=False
    )
    tasks: dict[str, TaskID] = {}
    shown = time.monotonic()

    def show(name: str, share: float) -> None:
        nonlocal shown
        text = printable(f"{doing} {name}")
        if console.is_terminal and name not in tasks:
            bar.start()
            tasks[name] = bar.add_task(text, total=1)
        if time.monotonic() - shown > (0.1 if tasks else _PATIENCE_SECONDS):
            shown = time.monotonic()
            if tasks:
                bar.update(tasks[name], completed=share, refresh=True)
            elif share < 1:
                console.print(f"{text}: {share:.0%}")

    try:
        yield show
    finally:
        if tasks:
            bar.stop()


def _flush() -> None:
    for stream in (sys.stdout, sys.stderr):
        try:
            stream.flush()
        except OSError:
            # A full disk under the log must not hide the error that explains it.
            continue


def finetune_command(*arguments: str) -> str:
    """A `finetune` command that works as it is typed, also in an environment that is not activated."""
    script = Path(sys.executable).with_name("finetune")
    if not script.exists():
        return shlex.join([sys.executable, "-m", "finetune", *arguments])
    if shutil.which("finetune", path=_SHELL_PATH) == str(script):
        return shlex.join(["finetune", *arguments])
    return shlex.join(
        [str(script.relative_to(Path.cwd()) if script.is_relative_to(Path.cwd() / ".venv") else script), *arguments]
    )


def printable(text: str, *, one_line: bool = False) -> str:
    """Spell out the control characters in users' text, which a terminal would obey."""
    text = text.replace("\n", "\\n") if one_line else text
    return _CONTROL.sub(lambda match: match[0].encode("unicode_escape").decode(), text)


def report(error: Exception) -> int:
    """A message for what we foresaw, and a traceback for what we did not. Returns the exit status."""
    if isinstance(error, FinetuneError):
        print(f"error: {printable(str(error))}", file=sys.stderr, flush=True)
    else:
        traceback.print_exception(error)
    return exit_status(error)


def exit_status(error: Exception) -> int:
    return error.exit_status if isinstance(error, FinetuneError) else 1
