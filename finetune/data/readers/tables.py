"""This reader takes CSV and TSV files. Every cell stays text, exactly as it was written."""

import csv
import re
from collections.abc import Iterable, Iterator
from typing import IO, Any, NamedTuple

from finetune.config.schema import ReadOptions
from finetune.data.formats.columns import known_columns, normalize_name, usual_names, wanted_columns
from finetune.data.limits import ROW_CHARACTERS, ROW_TOO_LARGE, VALUES
from finetune.data.readers.headers import Header
from finetune.data.readers.records import Record, UnreadableFile, bounded_lines
from finetune.errors import brief, counted

_MARKDOWN_RULE = re.compile(r"\|? *:?-+:? *(?:\| *:?-+:? *)+\|?")


class TableRow(NamedTuple):
    """Holds the cells of one row of a text table or a sheet. The other fields are those of its `Record`."""

    line: int
    cells: list[str]
    problem: str = ""
    fatal: bool = False
    remark: str = ""


def read_table(text: IO[str], header: Header, read_options: ReadOptions) -> Iterator[Record]:
    """Yield a record for each row under the header, with its cells by column name."""
    rows = (
        TableRow(line, [], _quote_problem(cells, line, last_line), fatal=last_line > line)
        if isinstance(cells, csv.Error)
        else TableRow(line, cells)
        for line, last_line, cells in _rows(text, header, read_options)
    )
    return table_records(rows, header, read_options, "TSV" if header.delimiter == "\t" else "CSV")


def table_records(
    rows: Iterable[TableRow], header: Header, read_options: ReadOptions, container: str
) -> Iterator[Record]:
    """Name the cells of the rows under a header. `container` is the type of file, for the report."""
    names = _column_names(header, read_options)
    system, remark = _overriding_system(names, read_options), ""
    system_remark = (
        f"the column {brief(system)} is the system prompt, in place of data.system "
        "(if it means something else, set data.columns.system=null)"
    )
    if header.line > 1:
        remark = f"the table begins, under a header on line {header.line}; the lines above that are not read"
    elif header.end and not header.line:
        remark = f"the table begins; the lines up to line {header.end} are taken for its title, and are not read"
    for line, cells, problem, fatal, own_remark in rows:
        if problem:
            yield Record(line=line, problem=problem, fatal=fatal)
        elif any(cell.strip() for cell in cells[len(names) :]):
            quote = f"Put quotes around a cell that holds {header.delimiter!r}, or set data.delimiter."
            fix = "Give each column a name." if container == "Excel" else quote
            problem = f"it has {len(cells)} cells under {counted(len(names), 'column')}: {brief(cells, 100)}. {fix}"
            yield Record(line=line, problem=problem)
        elif header.delimiter == "|" and line == header.end + 1 and _MARKDOWN_RULE.fullmatch("|".join(cells)):
            problem = "it is a Markdown table, whose cells are padded and escaped. Save it as CSV or .xlsx."
            raise UnreadableFile(problem, line)
        # Joining tables leaves their headers in the middle.
        elif any(cell.strip() for cell in cells) and [cell.lstrip("\ufeff") for cell in cells] != header.names:
            row: dict[str, Any] = dict.fromkeys(names) | dict(zip(names, cells, strict=False))
            remarks = tuple(filter(None, (remark, own_remark, _remark(cells, header))))
            if system and row[system] and row[system].strip():
                remarks += (system_remark,)
            yield Record(container, line, 0, row, sum(map(len, cells)), remarks)
            remark = ""


def _overriding_system(names: list[str], read_options: ReadOptions) -> str | None:
    """Return the column that only its name makes the system prompt, although the recipe gives one of its own."""
    if not read_options.system or "system" in read_options.columns or "system" in read_options.template:
        return None
    wanted = {*map(normalize_name, wanted_columns(read_options))}
    return next((name for name in names if normalize_name(name) in {*usual_names("system")} - wanted), None)


def _column_names(header: Header, read_options: ReadOptions) -> list[str]:
    """Return a name for each column. One that has none, or repeats a name that is not read, is called by its number."""
    names, seen, known = [], set(), known_columns(read_options)
    for number, name in enumerate(map(str.strip, header.names), 1):
        normalized = normalize_name(name)
        if normalized in seen and normalized in known:
            raise UnreadableFile(f"two columns are named {brief(normalized)}. Rename or remove one.", header.line)
        names.append(f"column {number}" if normalized in seen or not name else name)
        seen.add(normalized)
    return names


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
    first, last, size, delimiters = header.end + 1, header.end, 0, 0

    def lines() -> Iterator[str]:
        nonlocal last, size, delimiters
        for last, line in bounded_lines(text):
            if last > header.end:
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
