"""Reading text and JSON files as editors really save them."""

import codecs
import json
from pathlib import Path
from typing import Any

from finetune.errors import UserError

_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
    (codecs.BOM_UTF8, "utf-8-sig"),
)
_BLOCK = 1 << 20


def detect_encoding(path: Path) -> str:
    """Go by the byte-order mark; without one, try UTF-16, UTF-8 and GB18030 (Chinese Windows' default)."""
    with path.open("rb") as file:
        head = file.read(4)
    for mark, encoding in _MARKS:
        if head.startswith(mark):
            return encoding
    if head[:2].count(0) == 1:
        return "utf-16-le" if head[0] else "utf-16-be"
    # A file that neither can decode is most likely damaged UTF-8, and its reader names the line.
    return next((encoding for encoding in ("utf-8", "gb18030") if _decodes(path, encoding)), "utf-8")


def _decodes(path: Path, encoding: str) -> bool:
    try:
        with path.open(encoding=encoding) as file:
            while file.read(_BLOCK):
                pass
    except UnicodeError:
        return False
    return True


def read_text(path: Path) -> str:
    try:
        return path.read_text(encoding=detect_encoding(path))
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}.") from error
    except UnicodeError as error:
        raise UserError(f"{path} is not readable text ({error}). Save it as UTF-8.") from error


def read_json(path: Path, *, optional: bool = False) -> dict[str, Any]:
    """The JSON object in a file. An optional file that is absent reads as an empty object."""
    if optional and not path.exists():
        return {}

    def refuse_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        merged = dict(pairs)
        for key, value in pairs:
            if value is not merged[key] and value != merged[key]:
                raise UserError(f"{path}: the key {key!r} is given twice, with different values. Keep one.")
        return merged

    try:
        content = json.loads(read_text(path), object_pairs_hook=refuse_repeats)
    except json.JSONDecodeError as error:
        raise UserError(f"{path}:{error.lineno}: not valid JSON: {error.msg} (column {error.colno}).") from error
    if not isinstance(content, dict):
        raise UserError(f"{path} should hold one JSON object, but holds a {type(content).__name__}.")
    return content
