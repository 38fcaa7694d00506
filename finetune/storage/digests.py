"""Telling whether something has changed: SHA-256 of files and of JSON values, and cheaper stamps."""

import hashlib
import json
import os
from pathlib import Path

Stamp = list[int] | None
"""A file's size and time of change, or None where there is no file."""


def file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def json_digest(value: object) -> str:
    """The same for equal values, whatever the order of their keys."""
    return hashlib.sha256(json.dumps(value, sort_keys=True, separators=(",", ":")).encode()).hexdigest()


def stamp_of(path: str | Path) -> Stamp:
    try:
        status = os.stat(path)  # noqa: PTH116
    except (OSError, ValueError):
        return None
    return [status.st_size, status.st_mtime_ns]
