"""Reads text and JSON files in whichever encoding an editor saved them."""

import json
import re
from pathlib import Path
from typing import IO, Any

import chardet

from finetune.errors import UserError

ENCODING_LABELS = {"big5hkscs": "Big5", "cp932": "Shift-JIS", "cp949": "EUC-KR", "euc_jis_2004": "EUC-JP"}
"""The name that users know for each Python codec that reads a superset of that encoding."""
_READABLE = ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "gb18030", *ENCODING_LABELS)
# Single-byte code pages decode any bytes, damaged UTF-8 included, so no file is read in one unless the user says so.
# They are still candidates: without them, chardet takes a short French or Russian file for Chinese or Korean.
_SINGLE_BYTE = (*(f"cp{page}" for page in (437, 866, 874, *range(1250, 1259))), "iso8859-7", "mac-roman")
_LONG_ASCII_RUN = re.compile(rb"([\x00-\x7f]{16})[\x00-\x7f]+")
_BLOCK_BYTES = 1 << 16


def detect_encoding(file: IO[bytes]) -> str:
    """Return the name of the Python codec that reads the file, and leave the file at its start.

    A file in none of the readable encodings counts as damaged UTF-8, so that decoding it fails at the bad line.
    """
    sample = bytearray()
    while len(sample) <= chardet.DEFAULT_MAX_BYTES and (block := file.read(_BLOCK_BYTES)):
        # chardet must see the text that tells encodings apart, which may come after megabytes of ASCII. So ASCII
        # is left out or shortened, except among zero bytes: chardet knows UTF-16 by their positions.
        if b"\0" in block:
            sample += block
        elif sample or not block.isascii():
            sample += _LONG_ASCII_RUN.sub(rb"\1", block)
    file.seek(0)
    found = chardet.detect(
        sample, include_encodings=_READABLE + _SINGLE_BYTE, no_match_encoding=None, compat_names=False
    )["encoding"]
    return found if found in _READABLE else "utf-8"


def read_text(path: Path) -> str:
    """Return the whole text of a file, such as a recipe or a chat template."""
    try:
        with path.open("rb") as file:
            return path.read_text(encoding=detect_encoding(file))
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}.") from error
    except UnicodeDecodeError as error:
        line = error.object[: error.start].decode(error.encoding, "replace").count("\n") + 1
        raise UserError(f"{path}:{line}: this line is not readable text ({error}). Save the file as UTF-8.") from error


def read_json(path: Path, *, optional: bool = False) -> dict[str, Any]:
    """Return the JSON object in a file. An `optional` file that does not exist reads as an empty object."""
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


def refuse_lfs_pointer(path: Path) -> None:
    """Raise `UserError` if the file is only the placeholder that a clone without Git LFS leaves."""
    with path.open("rb") as file:
        if file.read(24) == b"version https://git-lfs.":
            raise UserError(f"{path} is a Git LFS pointer, not the file itself. Run `git lfs pull` in {path.parent}.")
