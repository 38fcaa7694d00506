"""Text and JSON files are read here, in whichever encoding an editor saved them."""

import json
import re
from pathlib import Path
from typing import IO, Any

import chardet

from finetune.errors import UserError, explain_read_errors, read_error

ENCODING_LABELS = {"big5hkscs": "Big5", "cp932": "Shift-JIS", "cp949": "EUC-KR", "euc_jis_2004": "EUC-JP"}
"""The name that users know for each Python codec that reads a superset of that encoding."""
_USUAL = ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "gb18030")
# Single-byte code pages decode any bytes, damaged UTF-8 included, so no file is read in one unless the user says so.
# They are still candidates: without them, chardet takes a short French or Russian file for Chinese or Korean.
_SINGLE_BYTE = tuple(f"cp{page}" for page in range(1250, 1259))
# A few bytes of damaged UTF-8 can also be valid in a CJK encoding. They score up to 0.01, and a real word 0.02 or more.
_MIN_CONFIDENCE = 0.015
_LONG_ASCII_RUN = re.compile(rb"([\x00-\x7f]{16})[\x00-\x7f]+")
_BLOCK_BYTES = 1 << 16


def detect_encoding(file: IO[bytes], readable: tuple[str, ...] = (*_USUAL, *ENCODING_LABELS)) -> str:
    """Return the name of the Python codec that reads the file, and leave the file at its start.

    A file in none of the `readable` encodings counts as UTF-8, so that decoding it fails at the bad line.
    """
    found = chardet.detect(
        _sample(file), include_encodings=readable + _SINGLE_BYTE, no_match_encoding="utf-8", compat_names=False
    )
    return found["encoding"] if found["encoding"] in readable and found["confidence"] >= _MIN_CONFIDENCE else "utf-8"


def _sample(file: IO[bytes]) -> bytearray:
    """Return the file's start without its long runs of ASCII: the text that matters may follow megabytes of them."""
    sample = bytearray()
    while len(sample) <= chardet.DEFAULT_MAX_BYTES and (block := file.read(_BLOCK_BYTES)):
        # Zero bytes must keep their positions, by which chardet knows UTF-16.
        if b"\0" in block:
            sample += block
        elif sample or not block.isascii():
            sample += _LONG_ASCII_RUN.sub(rb"\1", block)
    file.seek(0)
    return sample


def read_text(path: Path) -> str:
    """Return the whole text of a file, such as a recipe or a chat template, in Unicode or in GB18030.

    Such a file may have a single Chinese word, which is too little to tell GB18030 from the other CJK encodings.
    """
    try:
        with path.open("rb") as file:
            return path.read_text(encoding=detect_encoding(file, _USUAL))
    except OSError as error:
        raise read_error(error, path) from error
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
    with explain_read_errors(path), path.open("rb") as file:
        if file.read(24) == b"version https://git-lfs.":
            raise UserError(f"{path} is a Git LFS pointer, not the file itself. Run `git lfs pull` in {path.parent}.")
