"""This reader takes one sheet of an `.xlsx` workbook. Every cell becomes the text that the sheet shows."""

import csv
import io
import re
import warnings
import zipfile
from collections.abc import Generator, Iterator
from contextlib import closing
from itertools import chain, islice
from typing import IO, Any

from finetune.config.schema import ReadOptions
from finetune.data.limits import ROW_CHARACTERS, ROW_TOO_LARGE, WORKBOOK_BYTES
from finetune.data.readers.headers import MAX_TITLE_LINES, find_header
from finetune.data.readers.number_formats import UnknownFormat, formatted, is_date_format, plain
from finetune.data.readers.pictures import PICTURE_FORMULA, cells_with_pictures, floating_pictures
from finetune.data.readers.records import Record, UnreadableFile
from finetune.data.readers.tables import TableRow, table_records
from finetune.errors import brief

ZIP = b"PK\x03\x04"
_MAX_ROWS = 1 << 20
_LAST_DAY = 2_958_465
# XML cannot hold most control characters, so a workbook writes them as `_x000D_` and the like.
_ESCAPED = re.compile(r"_x(00[01][0-9A-Fa-f])_")
# These two depend on the viewer's region, so the file does not say how they are shown.
_REGIONAL_DATES = {14: "yyyy-mm-dd", 22: "yyyy-mm-dd hh:mm"}
_REGIONAL_REMARK = (
    "a date has the default format, which follows the viewer's region, and is read as in 2026-03-05 "
    "(a CSV export may write it otherwise; to choose, give the cells a date format of their own)"
)
_BUILT_IN_FORMATS = {
    **_REGIONAL_DATES,
    # openpyxl's own table lacks the separators of these two.
    44: '"$"#,##0.00;"$"(#,##0.00);"$"-',
    47: "mm:ss.0",
    # These ids are the dates and times of East Asian editions, given here as the Chinese one shows them.
    **dict.fromkeys((27, 36, 50, 52, 57), 'yyyy"年"m"月"'),
    **dict.fromkeys((28, 29, 51, 53, 54, 58), 'm"月"d"日"'),
    **dict.fromkeys((34, 55), '上午/下午h"时"mm"分"'),
    **dict.fromkeys((35, 56), '上午/下午h"时"mm"分"ss"秒"'),
    30: "m-d-yy",
    31: 'yyyy"年"m"月"d"日"',
    32: 'h"时"mm"分"',
    33: 'h"时"mm"分"ss"秒"',
}


def read_workbook(raw: IO[bytes], read_options: ReadOptions) -> Iterator[Record]:
    """Yield a record for each row under the header of the sheet that `data.sheet` names, or of the only sheet."""
    _check_archive(raw)
    with closing(_sheet_rows(raw, read_options)) as rows:
        top = list(islice(rows, MAX_TITLE_LINES))
        head, width = io.StringIO(), max((len(row.cells) for row in top), default=0)
        # The header is found as in the sheet's CSV, of which only the start of each cell matters.
        lines = ([cell[:200].replace("\n", " ") for cell in row.cells] + [""] * (width - len(row.cells)) for row in top)
        csv.writer(head, lineterminator="\n").writerows(lines)
        options = read_options.model_copy(update={"delimiter": ","})
        if header := find_header(head.getvalue(), options, ".xlsx", required=True):
            below = chain(top[header.end :], rows)
            padded = (row._replace(cells=row.cells + [""] * (width - len(row.cells))) for row in below)
            yield from table_records(padded, header, read_options, "Excel")
        elif first := next((row for row in rows if row.cells), None):
            problem = f"the table starts below row {MAX_TITLE_LINES}. Remove the empty rows above it."
            raise UnreadableFile(problem, first.line)


def _check_archive(raw: IO[bytes]) -> None:
    """Refuse another kind of zip file, or one that is too large. `zipfile` never inflates past a declared size."""
    try:
        with zipfile.ZipFile(raw) as archive:
            members = archive.infolist()
    except (zipfile.BadZipFile, NotImplementedError) as error:
        raise UnreadableFile("it is a cut or damaged zip file. Save the sheet as CSV, or copy it again.") from error
    if not any(member.filename.endswith("workbook.xml") for member in members):
        raise UnreadableFile("it is a zip file, but no .xlsx workbook. Save the sheet as CSV or .xlsx, or unpack it.")
    if (size := sum(member.file_size for member in members)) > WORKBOOK_BYTES:
        raise UnreadableFile(
            f"the workbook inflates to {size:,} bytes, over the limit of {WORKBOOK_BYTES:,}. Save the sheet as CSV."
        )


def _sheet_rows(raw: IO[bytes], read_options: ReadOptions) -> Generator[TableRow, None, None]:
    """Yield every row of the sheet. It is read twice in step: for the stored values, and for the formulas."""
    from openpyxl import load_workbook

    try:
        # openpyxl warns of what it would lose on saving, such as styles.
        with warnings.catch_warnings(action="ignore"):
            values = load_workbook(raw, read_only=True, data_only=True, keep_links=False)
            formulas = load_workbook(raw, read_only=True, keep_links=False)
        for sheet in (*values.worksheets, *formulas.worksheets):
            # Some programs declare a wrong size, which would cut the sheet.
            sheet.reset_dimensions()
        sheet = _choose_sheet(values.worksheets, read_options.sheet)
        wants_images = read_options.columns.get("images", "") is not None
        with zipfile.ZipFile(raw) as archive:
            if wants_images and (place := next(floating_pictures(archive, sheet._worksheet_path), None)):
                raise _picture_error(sheet.title, place)
            placed = cells_with_pictures(archive, sheet._worksheet_path)
        for number, (cells, sources) in enumerate(zip(sheet.rows, formulas[sheet.title].rows, strict=True), 1):
            if number > _MAX_ROWS:
                raise UnreadableFile(f"the sheet has over {_MAX_ROWS:,} rows, which no workbook may. Save it again.")
            pictures = [source.coordinate for source in sources if _is_picture(source, placed)]
            if pictures and wants_images:
                raise _picture_error(sheet.title, f"in {pictures[0]}", number)
            yield _row(number, cells, sources, pictures)
    except UnreadableFile:
        raise
    except Exception as error:
        # A damaged workbook fails in openpyxl, in its XML parser or in zipfile, with errors of any type.
        reason = brief(str(error), 200)
        raise UnreadableFile(f"it cannot be read as a workbook ({reason}). Save it again, or as CSV.") from error


def _choose_sheet(sheets: list[Any], name: str | None) -> Any:
    """Return the sheet of that name or number, or else the only visible one that holds anything."""
    if not sheets:
        raise UnreadableFile(
            "it has no sheet of cells, or is Strict Open XML. Save it as an ordinary .xlsx, or as CSV."
        )
    if name is None:
        visible = [sheet for sheet in sheets if sheet.sheet_state == "visible"]
        found = [sheet for sheet in visible if any(map(any, islice(sheet.values, _MAX_ROWS)))] or visible[:1]
    else:
        found = [sheet for sheet in sheets if sheet.title.strip().casefold() == name.strip().casefold()]
        found = found or [sheet for number, sheet in enumerate(sheets, 1) if str(number) == name]
    if len(found) == 1:
        return found[0]
    problem = "it has several sheets" if name is None else f"it has no sheet {brief(name)}"
    raise UnreadableFile(f"{problem}. Set data.sheet to one of {brief([sheet.title for sheet in sheets], 400)}.")


def _is_picture(source: Any, placed: set[str]) -> bool:
    """Return whether a cell, read for its formula, shows a picture. `placed` are the cells that hold one."""
    if source.data_type == "f" and PICTURE_FORMULA.search(str(getattr(source.value, "text", source.value))):
        return True
    return bool(placed) and source.value is not None and source.coordinate in placed


def _picture_error(sheet: str, place: str, line: int = 0) -> UnreadableFile:
    return UnreadableFile(
        f"the sheet {brief(sheet)} has a picture {place}, and pictures inside a workbook are not read. Save them as "
        'files, and put their paths into a column "image" instead. If it is only a logo, delete it, or set '
        "data.columns.images=null to go on without any image.",
        line,
    )


def _row(number: int, cells: tuple[Any, ...], sources: tuple[Any, ...], pictures: list[str]) -> TableRow:
    """Return the texts of a row's cells. Those with `pictures` have none."""
    texts, remark, problem = [], "", ""
    for cell, source in zip(cells, sources, strict=True):
        if pictures and source.value is not None and source.coordinate in pictures:
            texts.append("")
            continue
        if cell.value is None and cell.data_type == "n" and source.data_type == "f":
            problem = f"the formula in {source.coordinate} has no stored result. Open the workbook, and save it again."
        elif cell.data_type == "e":
            remark = "a cell shows an error such as #N/A, which is kept as text"
        elif cell.data_type == "d" and cell.style_array.numFmtId in _REGIONAL_DATES:
            remark = remark or _REGIONAL_REMARK
        try:
            texts.append(_shown(cell))
        except UnknownFormat:
            texts.append(plain(cell.value))
            remark = f"the number format {brief(cell.number_format)} is not applied (saving as CSV would apply it)"
    while texts and not texts[-1]:
        texts.pop()
    if sum(map(len, texts)) > ROW_CHARACTERS:
        return TableRow(number, [], ROW_TOO_LARGE)
    return TableRow(number, texts, problem, remark=remark)


def _shown(cell: Any) -> str:
    """Return the text that a cell shows."""
    from openpyxl.utils.datetime import from_excel

    if (value := cell.value) is None:
        return ""
    if isinstance(value, bool):
        return str(value).upper()
    number_format = _BUILT_IN_FORMATS.get(cell.style_array.numFmtId) or cell.number_format
    if isinstance(value, str):
        # Line ends become what they are in a text file.
        text = _ESCAPED.sub(lambda found: chr(int(found[1], 16)), value).replace("\r\n", "\n").replace("\r", "\n")
        return text if cell.data_type == "e" else formatted(text, number_format)
    if isinstance(value, int | float) and is_date_format(number_format):
        # openpyxl has converted the dates whose formats it knows.
        if not 0 <= value <= _LAST_DAY:
            raise UnknownFormat
        value = from_excel(value, cell.parent.parent.epoch)
    return formatted(value, number_format)
