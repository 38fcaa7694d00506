"""Every file reader yields `Record`s, and reads its lines in bounded memory."""

from collections.abc import Iterator, Mapping, Sequence
from typing import IO, Any, NamedTuple

from finetune.data.formats.image_rows import Surroundings
from finetune.data.limits import ROW_CHARACTERS


class Record(NamedTuple):
    """Holds one row of a file before it is interpreted, or the reason why it cannot be read."""

    container: str = ""
    """The type of file, such as `CSV`, for the report."""
    line: int = 0
    row: int = 0
    """The row's number, where the line is not enough. Both count from 1, and are 0 where they do not apply."""
    value: str | dict[str, Any] = ""
    """This is JSON text, which the worker processes parse, or a table's cells by their column."""
    size: int = 0
    """The row's approximate size in characters."""
    remarks: tuple[str, ...] = ()
    """What is doubtful about the row, for the report."""
    problem: str = ""
    fatal: bool = False
    """Whether the problem makes the rest of the file unreadable, so that skipping the row would not help."""
    surroundings: Surroundings = Surroundings()
    typed: Mapping[str, Any] | None = None
    """For generation, the numbers and dates of a Parquet or Arrow row as stored, each in an Arrow array of one."""
    stored: Mapping[str, Any] | None = None
    """For rewards, a Parquet or Arrow row with the numbers and the nulls that `value` has rewritten or dropped."""


class UnreadableFile(Exception):
    """Signals that a file cannot be read from `line` on, or at all if `line` is 0.

    If the fault is that a table lacks a column, `columns` are those that it has.
    """

    def __init__(self, problem: str, line: int = 0, columns: Sequence[str] = ()) -> None:
        super().__init__(problem)
        self.line, self.columns = line, columns


def bounded_lines(text: IO[str]) -> Iterator[tuple[int, str | None]]:
    """Yield each line with its number. A line over the size limit comes as None, and is never held whole."""
    for number, line in enumerate(iter(lambda: text.readline(ROW_CHARACTERS + 2), ""), 1):
        if len(line) <= ROW_CHARACTERS + 1:
            yield number, line
            continue
        while line and not line.endswith("\n"):
            line = text.readline(1 << 20)
        yield number, None
