"""This reader takes CSV and TSV files. Every cell stays text, exactly as it was written."""

import csv
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import IO, Any

from finetune.config.schema import PromptReadOptions, ReadOptions
from finetune.data.formats.columns import column_advice, is_known_column, is_known_format, normalize_name
from finetune.data.limits import ROW_CHARACTERS, ROW_TOO_LARGE, VALUES
from finetune.data.readers.records import Record, UnreadableFile, bounded_lines
from finetune.errors import brief, counted

_DELIMITERS = ",\t;|"
_MAX_TITLE_LINES = 50


@dataclass(frozen=True)
class Header:
    """Describes a table's header line, and how its lines are split into cells."""

    line: int
    """This is 0 for a table without a header, whose columns are named by their numbers."""
    names: list[str]
    delimiter: str
    padded: bool = False
    """Whether a space follows each delimiter, and so is not part of the cell."""


def find_header(head: str, read_options: ReadOptions, suffix: str, *, required: bool) -> Header | None:
    """Find the delimiter, and the first line whose names make up a row format. Lines above it are a title.

    `head` is the file's start. If there is no such line, return None, or raise `UnreadableFile` if one is `required`.
    """
    delimiters = read_options.delimiter or ("\t" if suffix == ".tsv" else "") + _DELIMITERS
    lines = enumerate(head.split("\n", _MAX_TITLE_LINES)[:_MAX_TITLE_LINES], 1)
    splits = [
        Header(number, names, delimiter, padded=0 < line.count(delimiter) == line.count(f"{delimiter} "))
        for number, line in lines
        for delimiter in delimiters
        if any(names := next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), []))
    ]
    if not splits:
        return None
    # Of the ways to split the lines, the one that most of them agree on.
    votes = Counter((split.delimiter, len(split.names)) for split in splits)
    widest = max(splits, key=lambda way: (len(way.names) > 1, votes[way.delimiter, len(way.names)], -way.line))
    if read_options.columns and all(name.isdecimal() for name in read_options.columns.values()):
        return replace(widest, line=0, names=[str(number) for number in range(1, len(widest.names) + 1)], padded=False)
    # One word on a line is a header only in a file that is known to be a table.
    headers = [way for way in splits if is_known_format(way.names, read_options) and (required or len(way.names) > 1)]
    if headers:
        return max(headers, key=lambda header: _likelihood(header, read_options))
    if required and read_options.needs_reply and is_known_format(widest.names, PromptReadOptions(**dict(read_options))):
        raise UnreadableFile(
            f"no header was found that names a reply, only {brief(widest.names, 200)}. Training and evaluation need "
            "one: add that column, or name it with data.columns.response.",
            widest.line,
        )
    if required:
        raise UnreadableFile(
            f"no header was found: the columns seem to be {brief(widest.names, 200)}. {column_advice(widest.names)} "
            "For a table without a header, give column numbers: data.columns.prompt=1 data.columns.response=2. "
            "If the cells were split wrongly, set data.delimiter. If the names are garbled, set data.encoding.",
            widest.line,
        )
    return None


def _likelihood(header: Header, read_options: ReadOptions) -> tuple[bool, bool]:
    """Rank the candidates for the header. A title may be the one word "Text" or "Messages", and must lose."""
    names = [name for name in header.names if name.strip()]
    return len(names) > 1, is_known_format(names, read_options, or_text=False)


def read_table(text: IO[str], header: Header, read_options: ReadOptions) -> Iterator[Record]:
    """Yield a record for each row under the header, with its cells by column name."""
    names: list[str] = []
    for number, name in enumerate(map(str.strip, header.names), 1):
        normalized = normalize_name(name)
        if (is_repeat := normalized in map(normalize_name, names)) and is_known_column(name, read_options):
            raise UnreadableFile(f"two columns are named {brief(normalized)}. Rename or remove one.", header.line)
        names.append(f"column {number}" if is_repeat or not name else name)
    title = f"the table begins, under a header on line {header.line}; the lines above that are not read"
    remark = title if header.line > 1 else ""
    container = "TSV" if header.delimiter == "\t" else "CSV"
    for line, last_line, cells in _rows(text, header, read_options):
        if isinstance(cells, csv.Error):
            yield Record(line=line, problem=_quote_problem(cells, line, last_line), fatal=last_line > line)
        elif any(cell.strip() for cell in cells[len(names) :]):
            problem = (
                f"it has {len(cells)} cells under {counted(len(names), 'column')}: {brief(cells, 100)}. "
                f"Put quotes around a cell that holds {header.delimiter!r}, or set data.delimiter."
            )
            yield Record(line=line, problem=problem)
        # Joining tables leaves their headers in the middle.
        elif any(cell.strip() for cell in cells) and [cell.lstrip("\ufeff") for cell in cells] != header.names:
            row: dict[str, Any] = dict.fromkeys(names) | dict(zip(names, cells, strict=False))
            remark = _remark(cells, header) or remark
            yield Record(container, line, 0, row, sum(map(len, cells)), remark)
            remark = ""


def is_regular(head: str, header: Header) -> bool:
    """Return whether the header opens the text, and most rows below it have the same number of cells."""
    lines = head.split("\n")[: -1 if head.count("\n") > _MAX_TITLE_LINES else None]
    rows = [row for row in csv.reader(lines, delimiter=header.delimiter) if row]
    fitting = sum(len(row) == len(header.names) for row in rows[1:])
    return not any(map(str.strip, lines[: max(header.line - 1, 0)])) and fitting > 0.8 * len(rows[1:])


def _remark(cells: list[str], header: Header) -> str:
    """Return what is doubtful about a row's cells, for the report, or nothing."""
    if len(cells) < len([name for name in header.names if name.strip()]):
        return "there are fewer cells than columns (a cell with a line break needs quotes)"
    if header.delimiter == "\t" and any("\t" in cell and "\n" in cell for cell in cells):
        return "a quoted cell holds lines with tabs (if those are rows, set data.quotes=false)"
    is_padded = any(cell.strip() and cell != cell.strip(" ") for cell in cells)
    return "a cell begins or ends with a space, which is kept" if is_padded else ""


def _rows(text: IO[str], header: Header, read_options: ReadOptions) -> Iterator[tuple[int, int, list[str] | csv.Error]]:
    """Yield each row's first line number, its last line number, and its cells or the parser's error."""
    first, last, size, delimiters = header.line + 1, header.line, 0, 0

    def lines() -> Iterator[str]:
        nonlocal last, size, delimiters
        for last, line in bounded_lines(text):
            if last > header.line:
                if line is None or (size := size + len(line)) > ROW_CHARACTERS:
                    raise UnreadableFile(f"{ROW_TOO_LARGE} Or is a quote left open?", first)
                if (delimiters := delimiters + line.count(header.delimiter)) > VALUES:
                    raise UnreadableFile(f"the row has over {VALUES:,} cells. Check the file's line ends.", first)
                yield line

    quoting: Any = csv.QUOTE_MINIMAL if read_options.quotes else csv.QUOTE_NONE
    reader = csv.reader(
        lines(), delimiter=header.delimiter, quoting=quoting, skipinitialspace=header.padded, strict=True
    )
    previous_limit = csv.field_size_limit(ROW_CHARACTERS)
    try:
        while True:
            try:
                cells: list[str] | csv.Error = next(reader)
            except StopIteration:
                return
            except csv.Error as error:
                cells = error
            yield first, last, cells
            first, size, delimiters = last + 1, 0, 0
    finally:
        csv.field_size_limit(previous_limit)


def _quote_problem(error: csv.Error, line: int, last_line: int) -> str:
    reach = f", and the cell runs on to line {last_line}" if last_line > line else ""
    return (
        f"a quote is out of place ({brief(str(error))}){reach}. Double each quote inside a quoted cell, "
        "or set data.quotes=false if this file does not quote its cells."
    )
