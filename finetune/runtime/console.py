"""One rank speaks to the user; whatever the libraries print goes to a log file."""

import io
import os
import re
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from rich.console import Console

from finetune.errors import UserError

_PATIENCE_SECONDS = 8
_CONTROL = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")


class _Screen(io.FileIO):
    """Output whose reader may go away, as `tee` does on Ctrl-C. That must not cost the run its save."""

    def write(self, content: Any) -> int:
        try:
            return super().write(content)
        except OSError:
            return len(content)


@contextmanager
def chatter_to(log: Path, *, speaks: bool) -> Iterator[Console]:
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
            # Users' text is printed as it is, with no markup, emoji codes or wrapping.
            yield Console(file=screen, quiet=not speaks, markup=False, emoji=False, highlight=False, soft_wrap=True)
        finally:
            _flush()
            for descriptor, saved in real.items():
                os.dup2(saved, descriptor)
                os.close(saved)


@contextmanager
def if_slow(console: Console, message: str) -> Iterator[None]:
    """Say what is going on, but only if it takes long enough for the user to wonder."""
    timer = threading.Timer(_PATIENCE_SECONDS, console.print, [message])
    timer.start()
    try:
        yield
    finally:
        timer.cancel()


def _flush() -> None:
    for stream in (sys.stdout, sys.stderr):
        try:
            stream.flush()
        except OSError:
            # A full disk under the log must not hide the error that explains it.
            continue


def printable(text: str) -> str:
    """Spell out the control characters in users' text, which a terminal would obey."""
    return _CONTROL.sub(lambda match: match[0].encode("unicode_escape").decode(), text)
