"""These helpers tell whether a file or a value has changed, by its SHA-256 or by a cheaper stamp."""

import hashlib
import json
import os
from pathlib import Path

Stamp = list[int] | None
"""A stamp is `[size in bytes, modification time in nanoseconds]`, or None for a file that does not exist."""


def file_digest(path: Path) -> str:
    """Return the SHA-256 of a file's bytes, in hexadecimal."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def json_digest(value: object) -> str:
    """Return the SHA-256 of a JSON value, in hexadecimal. The order of an object's keys makes no difference."""
    return hashlib.sha256(json.dumps(value, sort_keys=True, separators=(",", ":")).encode()).hexdigest()


def stamp_of(path: str | Path) -> Stamp:
    """Return a file's size and modification time, or None if there is no such file."""
    try:
        status = os.stat(path)  # noqa: PTH116
    except (OSError, ValueError):
        return None
    return [status.st_size, status.st_mtime_ns]
