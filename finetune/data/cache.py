"""This is the disk cache of tokenized sources, which lets each source be tokenized only once.

An entry is a folder with the Arrow table of sequences, the bad rows, the stamps of the images and a summary. Its name
is a hash of all that decides the tokens, so a stale entry is never found. Only images are checked when it is opened.
"""

import hashlib
import json
import os
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from importlib.metadata import version
from pathlib import Path
from typing import Any

import pyarrow as pa
import xxhash
from filelock import FileLock, Timeout
from pydantic import TypeAdapter

from finetune.data.findings import Findings, Problem
from finetune.data.table import map_table
from finetune.errors import UserError
from finetune.storage.digests import file_digest, json_digest, stamp_of
from finetune.storage.durable import explain_write_errors, staged_folder

TABLE, PROBLEMS, STAMPS, _SUMMARY = "sequences.arrow", "problems.jsonl", "images.jsonl", "summary.json"
_LIBRARIES = ("chardet", "jinja2", "pillow", "sentencepiece", "tiktoken", "tokenizers", "transformers")
_POLL_SECONDS = 0.25

OnProgress = Callable[[float], None]
"""This callback gets the fraction of the work that is done, from 0 to 1."""


def cache_folder() -> Path:
    """Return the root of all our caches: `$FINETUNE_CACHE`, or by default `~/.cache/glm-finetune`."""
    default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "glm-finetune")
    return Path(os.environ.get("FINETUNE_CACHE") or default).expanduser().absolute()


@dataclass(frozen=True)
class Summary:
    """Holds what the report needs to know of a tokenized source, besides its table."""

    findings: Findings
    max_length: int
    """This is `data.max_length`, or the model's context if that is shorter."""

    def write(self, folder: Path) -> None:
        """Store the summary in an entry's folder."""
        # pydantic's own JSON refuses the surrogates of a file name that is not UTF-8. `sorted` makes lists of sets.
        (folder / _SUMMARY).write_text(json.dumps(vars(self) | {"findings": vars(self.findings)}, default=sorted))


@dataclass(frozen=True)
class Entry:
    """Represents one tokenized source in the cache, with its table memory-mapped."""

    folder: Path
    summary: Summary
    table: pa.Table

    @classmethod
    def open(cls, folder: Path) -> "Entry":
        """Open the entry that is stored in `folder`."""
        summary = TypeAdapter(Summary).validate_python(json.loads((folder / _SUMMARY).read_text()))
        return cls(folder, summary, map_table(folder / TABLE))

    def problems(self) -> Iterator[Problem]:
        """Yield the problem of every bad row. The summary holds only the first few."""
        with (self.folder / PROBLEMS).open() as file:
            yield from map(TypeAdapter(Problem).validate_python, map(json.loads, file))


def entry_key(paths: list[Path], settings: Any) -> str:
    """Return a hash of the files' bytes, the settings, and the code that reads and tokenizes them.

    The code is part of it so that an upgrade never reuses what an older version made, and perhaps misread.
    """
    # Images are looked for beside each file, and in the working directory.
    files = [[str(path.absolute()), _content_hash(path)] for path in paths]
    return json_digest([files, str(Path.cwd()), settings, _code_versions()])[:32]


@cache
def _code_versions() -> list[str]:
    return [*map(file_digest, sorted(Path(__file__).parent.parent.rglob("*.py"))), *map(version, _LIBRARIES)]


def _content_hash(path: Path) -> str:
    """Hash a file with xxHash. SHA-256 is ten times slower, and would take most of a start from the cache."""
    try:
        with path.open("rb") as file:
            return hashlib.file_digest(file, xxhash.xxh3_128).hexdigest()
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}.") from error


def open_entry(key: str, build: Callable[[Path, OnProgress], None], show: OnProgress, *, retry_fetches: bool) -> Entry:
    """Return the entry for `key`. If it is missing or stale, call `build(folder, show)` to write it first.

    One process builds it. The others wait on a file lock, with no timeout, and show the builder's progress. With
    `retry_fetches`, an entry in which the download of an image failed counts as stale.
    """
    folder = cache_folder() / "data" / key
    progress, lock = folder.with_suffix(".progress"), FileLock(folder.with_suffix(".lock"))

    def show_all(fraction: float) -> None:
        progress.write_text(str(fraction))
        show(fraction)

    with explain_write_errors(folder):
        while not lock.is_locked:
            try:
                lock.acquire(timeout=_POLL_SECONDS)
            except Timeout:
                with suppress(OSError, ValueError):
                    show(float(progress.read_text()))
    try:
        entry = _open_if_current(folder)
        if entry and not (retry_fetches and entry.summary.findings.failed_fetch):
            return entry
        with staged_folder(folder) as staged:
            show_all(0)
            build(staged, show_all)
        return Entry.open(folder)
    finally:
        progress.unlink(missing_ok=True)
        lock.release()


def _open_if_current(folder: Path) -> Entry | None:
    """Return the stored entry, or None if it is missing or damaged, or if one of its images has changed."""
    try:
        with (folder / STAMPS).open() as file:
            if any(stamp_of(image) != stamp for line in file for image, stamp in json.loads(line).items()):
                return None
        return Entry.open(folder)
    except (OSError, ValueError, pa.ArrowException):
        return None
