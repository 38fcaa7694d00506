"""What a reader gives for each row."""

from collections.abc import Iterator
from typing import IO, Any, NamedTuple

from finetune.data.limits import ROW_CHARACTERS


class Record(NamedTuple):
    container: str = ""
    """The kind of file, for the report."""
    line: int = 0
    row: int = 0
    """Counted where the line does not find the row. Both start at 1, and are 0 where they do not apply."""
    value: str | dict[str, Any] = ""
    """JSON text, whose parsing is left to the workers, or the row's columns."""
    size: int = 0
    remark: str = ""
    problem: str = ""
    fatal: bool = False
    """The rest of the file cannot be read, so skipping is no way on."""


class UnreadableFile(Exception):
    def __init__(self, problem: str, line: int = 0) -> None:
        super().__init__(problem)
        self.line = line


def bounded_lines(text: IO[str]) -> Iterator[tuple[int, str | None]]:
    """Each line with its number. One that is over the limit is None, and is never held whole."""
    for number, line in enumerate(iter(lambda: text.readline(ROW_CHARACTERS + 2), ""), 1):
        if len(line) <= ROW_CHARACTERS + 1:
            yield number, line
            continue
        while line and not line.endswith("\n"):
            line = text.readline(1 << 20)
        yield number, None
