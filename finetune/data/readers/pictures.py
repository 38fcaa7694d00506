"""This module finds the pictures in a workbook's sheet, which openpyxl passes over when it reads the cells."""

import re
from collections.abc import Iterator
from typing import Any
from zipfile import ZipFile

PICTURE_FORMULA = re.compile(r"\A=(_xlfn\.)?(DISPIMG|IMAGE)\(|_xlfn\.(DISPIMG|IMAGE)\(", re.IGNORECASE)
"""This finds the functions by which WPS Office and Excel show a picture in a cell."""

# Excel lists the pictures that are placed in cells, on any sheet, in these parts.
_RICH_IMAGES = ("xl/richData/richValueRel.xml", "xl/richData/rdRichValueWebImage.xml")


def floating_pictures(archive: ZipFile, sheet: str) -> Iterator[str]:
    """Yield the place of each picture that lies over the cells, or in a note. `sheet` is the sheet's part."""
    from openpyxl.utils import get_column_letter
    from openpyxl.xml.functions import fromstring

    for part in _related(archive, sheet, "drawing"):
        for anchor in fromstring(archive.read(part)):
            if anchor.find(".//{*}blip") is not None:
                column, row = (int(anchor.findtext(f".//{{*}}from/{{*}}{axis}", "0")) + 1 for axis in ("col", "row"))
                yield f"at {get_column_letter(column)}{row}"
    for part in _related(archive, sheet, "vmlDrawing"):
        # The pictures of the printed page's header are in such a part too.
        if _related(archive, part, "image") and b'ObjectType="Note"' in archive.read(part):
            yield "in a cell's note"


def cells_with_pictures(archive: ZipFile, sheet: str) -> set[str]:
    """Return the cells, such as `B2`, into which Excel has placed a picture. Their stored value is `#VALUE!`."""
    from openpyxl.xml.functions import iterparse

    cells: set[str] = set()
    if any(name in _RICH_IMAGES for name in archive.namelist()):
        with archive.open(sheet) as part:
            for _, element in iterparse(part):
                if element.get("vm") and element.findtext("{*}v") == "#VALUE!":
                    cells.add(element.get("r"))
                elif element.tag.endswith("}row"):
                    element.clear()
    return cells


def _related(archive: ZipFile, part: str, kind: str) -> list[str]:
    """Return the parts of one kind that a part refers to."""
    from openpyxl.packaging.relationship import get_dependents, get_rels_path

    names = set(archive.namelist())
    links: Any = get_dependents(archive, path) if (path := get_rels_path(part)) in names else ()
    return [link.target for link in links if link.Type.endswith(f"/{kind}") and link.target in names]
