"""Workbooks as Excel, WPS Office and LibreOffice write them."""

import csv
import io
import zipfile
from datetime import datetime

import openpyxl
import pytest
from openpyxl.drawing.image import Image

from finetune.config.schema import PromptReadOptions
from finetune.data.readers.number_formats import UnknownFormat, formatted
from finetune.data.report import notes
from tests.data.test_table_cases import CASES, rows_of, turns_of, workbook
from tests.support.data import prepared, refusal, write

NAMES = ["prompt", "response"]
ONE_ROW = [[("user", "q"), ("assistant", "a")]]


def rewritten(path, old=b"", new=b"", parts=()):
    """Replace some XML, and add empty parts, for what openpyxl cannot write."""
    with zipfile.ZipFile(path) as book:
        content = {name: book.read(name) for name in book.namelist()}
    assert any(old in text for text in content.values())
    with zipfile.ZipFile(path, "w") as book:
        for name, text in (content | dict.fromkeys(parts, b"")).items():
            book.writestr(name, text.replace(old, new))
    return path


def test_a_picture_on_the_sheet_that_is_read_is_refused(tmp_path):
    path = workbook(tmp_path / "a.xlsx", Cover=[], Plain=[NAMES, ["q", "a"]], Photos=[NAMES, ["q", "a"]])
    book = openpyxl.load_workbook(path)
    for name in ("Cover", "Photos"):
        book[name].add_image(Image(CASES / "imagefolder/set/red.png"), "C2")
    book.save(path)
    message = refusal(path, sheet="Photos", on_error="skip")
    assert "the sheet 'Photos' has a picture at C2" in message
    assert "data.columns.images=null" in message
    assert rows_of(path, "data.sheet=Plain") == ONE_ROW
    assert rows_of(path, "data.sheet=Photos", "data.columns.images=null") == ONE_ROW


@pytest.mark.parametrize("cell", ["#VALUE!", '=_xlfn.DISPIMG("ID_1",1)', '=DISPIMG("ID_1",1)', "=_xlfn.IMAGE(D2)"])
def test_a_picture_in_a_cell_is_refused(tmp_path, cell):
    path = workbook(
        tmp_path / "a.xlsx", Plain=[[*NAMES, "x"], ["q", "a", "#N/A"]], Photos=[[*NAMES, "x"], ["q", "a", cell]]
    )
    if cell == "#VALUE!":
        rewritten(path, b"><v>#VALUE!", b' vm="1"><v>#VALUE!', ["xl/richData/richValueRel.xml"])
    assert "the sheet 'Photos' has a picture in C2" in refusal(path, sheet="Photos")
    assert rows_of(path, "data.sheet=Plain") == ONE_ROW
    assert rows_of(path, "data.sheet=Photos", "data.columns.images=null", "data.template.prompt={prompt}{x}") == ONE_ROW


DAY = datetime(2026, 3, 5, 14, 7, 9)
PHONE = "[<=9999999]###\\-####;\\(###\\)\\ ###\\-####"
SHOWN = [
    (-5, "0.00;@", "-5.00"),
    (-5, "@", "-5"),
    (-0.2, '0" m2"', "0 m2"),
    (5551234, PHONE, "555-1234"),
    (2125551234, PHONE, "(212) 555-1234"),
    (0, '[=1]"yes";[=0]"no";General', "no"),
    (12345, '0", "', "12345,"),
    (1234567, "#,##0,.0", "1,234.6"),
    (12345.678, "0.0E+##", "1.2E+04"),
    (1.5, "G/通用格式", "1.5"),
    ("17", '"No. "@', "No. 17"),
    (" a ", '_(* #,##0_);_(* \\(#,##0\\);_(* "-"_);_(@_)', " a "),
    ("a", "0;0;0;General", "a"),
    ("a_x000D__x000A_b_x0009_c_x0041_", "General", "a\nb\tc_x0041_"),
    (46086, "[$-804]aaaa;@", "星期四"),
    (DAY, "[$-804]dddd", "星期四"),
    (DAY, '上午/下午h"时"mm"分"', "下午2时07分"),
    (DAY, "h:mm a/p", "2:07 p"),
    (DAY, "[$-407]dd\\.mm\\.yyyy", "05.03.2026"),
    (DAY, "[$-en-GB]d mmmm", "5 March"),
    (DAY, "[$-1010409]d mmm", "5 Mar"),
]


def test_cells_are_read_as_the_sheet_shows_them(tmp_path):
    path = workbook(tmp_path / "a.xlsx", One=[NAMES, *(["q", (value, code)] for value, code, _ in SHOWN)])
    assert [row[1][1] for row in rows_of(path)] == [shown for _, _, shown in SHOWN]


@pytest.mark.parametrize(
    ("value", "number_format"),
    [
        (1.5, "# #/#"),
        (1.5, "0/00"),
        (-5, PHONE),
        (DAY, "[$-407]d. mmmm"),
        (DAY, "[$-fr-FR]dddd"),
        (DAY, "[$-107041E]d/m/yyyy"),
        (DAY, "[$-2010000]d/m/yyyy"),
        (5, "[NatNum1]0"),
    ],
)
def test_a_format_that_is_not_implemented_is_not_guessed(value, number_format):
    with pytest.raises(UnknownFormat):
        formatted(value, number_format)


def test_a_value_is_never_lost_to_its_format():
    assert (formatted(1.5, ""), formatted(DAY, "General")) == ("1.5", "2026-03-05 14:07:09")


def test_the_report_names_a_date_that_follows_the_region(tmp_path):
    path = workbook(tmp_path / "a.xlsx", One=[["Title"], NAMES, ["q", (DAY, "mm-dd-yy")]])
    title, date = notes(prepared(path))
    assert "under a header on line 2" in title
    assert "follows the viewer's region" in date


def test_a_sheet_is_never_passed_over(tmp_path):
    write(tmp_path / "set/a.xlsx", workbook(tmp_path / "a.xlsx", One=[NAMES, ["q", "a"]]).read_bytes())
    workbook(tmp_path / "set/b.xlsx", One=[*[[]] * 60, NAMES, ["q", "a"]])
    assert "b.xlsx:61: the table starts below row 50" in refusal(tmp_path / "set")
    usual, strict = b"schemas.openxmlformats.org/officeDocument/2006", b"purl.oclc.org/ooxml/officeDocument"
    assert "Strict Open XML" in refusal(rewritten(tmp_path / "a.xlsx", usual, strict))


@pytest.mark.parametrize(
    "title", [[], [["", "Text"], []], [["", "Tickets,\nby month"]], [["", "Subject", "March"], ["", '"Draft']]]
)
def test_one_table_with_wrapped_names_however_it_is_saved(tmp_path, title):
    table = [["", "Ticket\nID", "Subject", "Right\nanswer", "Notes\n(optional)"]]
    table += [["", "1", "q", "a", ""], ["", "2", "r\nSubject,Right answer", "b", ""], ["", "3", "s", "c", "x"]]
    rows = [[*row, "", "", "", "", ""][:5] for row in (*title, *table)]
    paths = [workbook(tmp_path / "a.xlsx", One=rows)]
    for name, delimiter, encoding in (("a.csv", ",", "utf-8-sig"), ("b.csv", ";", "utf-8"), ("a.txt", "\t", "utf-16")):
        csv.writer(text := io.StringIO(), delimiter=delimiter).writerows(rows)
        paths.append(write(tmp_path / name, text.getvalue().encode(encoding)))
    wanted = [[("user", row[2]), ("assistant", row[3])] for row in table[1:]]
    for path in paths:
        assert rows_of(path, 'data.template={prompt: "{Subject}", response: "{Right answer}"}') == wanted
        assert turns_of([path], PromptReadOptions(template={"prompt": "{Subject}"})) == [row[:1] for row in wanted]


def test_a_title_does_not_turn_a_table_into_documents(tmp_path):
    assert rows_of(write(tmp_path / "a.txt", "Tickets\t\nprompt\tresponse\nq\ta\n")) == ONE_ROW
    assert "may be a table" in refusal(write(tmp_path / "b.txt", "Tickets\t\nSubject\tKind\nq\ta\n"))
    path = workbook(tmp_path / "a.xlsx", One=[["", "Text"], ["", "Subject", "Kind"], ["", "Hi", "bug"]])
    assert "the columns seem to be ['Subject', 'Kind']" in refusal(path)
