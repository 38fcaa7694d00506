"""Workbooks as Excel, WPS Office and LibreOffice write them."""

import zipfile

import openpyxl
import pytest
from openpyxl.drawing.image import Image

from tests.data.test_table_cases import CASES, rows_of, workbook
from tests.support.data import refusal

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
