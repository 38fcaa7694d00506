"""Reading text and JSON files as editors really save them."""

import json
from pathlib import Path
from typing import Any

from finetune.errors import UserError
from finetune.storage.encodings import detect_encoding


def read_text(path: Path) -> str:
    try:
        with path.open("rb") as file:
            return path.read_text(encoding=detect_encoding(file))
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


def refuse_lfs_pointer(path: Path) -> None:
    with path.open("rb") as file:
        if file.read(24) == b"version https://git-lfs.":
            raise UserError(f"{path} is a Git LFS pointer, not the file itself. Run `git lfs pull` in {path.parent}.")
