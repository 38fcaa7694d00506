"""This is the disk cache of tokenized sources, which lets each source be tokenized only once.

An entry is a folder with the Arrow table of sequences, the bad rows, the stamps of the images, a summary, and the
checksums of those. Its name is a hash of all that decides the tokens, so a stale entry is never found. The checksums
and the images are checked when it is opened. `eviction.py` keeps the cache within its size.
"""

import hashlib
import json
import os
import weakref
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import cache
from importlib.metadata import version
from pathlib import Path
from typing import Any

import pyarrow as pa
import xxhash
from filelock import FileLock, Timeout
from pydantic import TypeAdapter

from finetune.data.eviction import STAMPS, SUMMARY, image_stamps, lease, leased_images
from finetune.data.findings import Findings, Problem
from finetune.data.table import map_table
from finetune.errors import FinetuneError, UserError
from finetune.storage.digests import file_digest, json_digest, stamp_of
from finetune.storage.durable import staged_folder

TABLE, PROBLEMS, _CHECKSUMS = "sequences.arrow", "problems.jsonl", "checksums.json"
_LIBRARIES = ("chardet", "jinja2", "pillow", "sentencepiece", "tiktoken", "tokenizers", "transformers")
_POLL_SECONDS = 0.25
_BUILD_ATTEMPTS = 3

OnProgress = Callable[[float], None]
"""This callback gets the fraction of the work that is done, from 0 to 1."""
Build = Callable[[Path, OnProgress], None]
"""This function tokenizes a source into the folder that it is given."""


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
        (folder / SUMMARY).write_text(json.dumps(vars(self) | {"findings": vars(self.findings)}, default=sorted))


@dataclass(frozen=True)
class Entry:
    """Represents one tokenized source in the cache, with its table memory-mapped."""

    folder: Path
    summary: Summary
    table: pa.Table

    @classmethod
    def open(cls, folder: Path, *, is_new: bool = False) -> "Entry | None":
        """Open and lease an entry. Return None if it is missing or damaged, or if one of its images has changed.

        An entry that `is_new` was checked as this process stored it, and is not checked again.
        """
        try:
            with ExitStack() as stack:
                summary = stack.enter_context(lease(folder / SUMMARY))
                if not (is_new or _is_intact(folder)):
                    return None
                entry = cls(folder, TypeAdapter(Summary).validate_python(json.load(summary)), map_table(folder / TABLE))
                weakref.finalize(entry, stack.pop_all().close)
        except (OSError, ValueError, UserError, pa.ArrowException):
            return None
        # Eviction goes by this time. A read-only cache is never evicted from.
        with suppress(OSError):
            os.utime(folder)
        return entry

    def invalidate(self) -> None:
        """Have the next launch tokenize the source again."""
        with suppress(OSError):
            (self.folder / _CHECKSUMS).unlink()

    def problems(self) -> Iterator[Problem]:
        """Yield the problem of every bad row. The summary holds only the first few."""
        with (self.folder / PROBLEMS).open() as file:
            yield from map(TypeAdapter(Problem).validate_python, map(json.loads, file))


def _checksums(folder: Path) -> dict[str, str]:
    return {name: _content_hash(folder / name) for name in (TABLE, PROBLEMS, STAMPS, SUMMARY)}


def _changed_image(folder: Path) -> str | None:
    return next((image for image, stamp in image_stamps(folder) if stamp_of(image) != stamp), None)


def _is_intact(folder: Path) -> bool:
    return json.loads((folder / _CHECKSUMS).read_text()) == _checksums(folder) and not _changed_image(folder)


def _entry_key(hashes: dict[Path, str], settings: Any) -> str:
    """Return a hash of the files' bytes, the settings, and the code that reads and tokenizes them.

    The code is part of it so that an upgrade never reuses what an older version made, and perhaps misread.
    """
    # Images are looked for beside each file, and in the working directory.
    files = [[str(path.absolute()), content] for path, content in hashes.items()]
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


class _ChangedWhileRead(Exception):
    """A data file or an image was edited during tokenizing, so the entry must not be stored."""


def open_entry(paths: list[Path], settings: Any, build: Build, show: OnProgress, *, retry_fetches: bool) -> Entry:
    """Return the entry for these files and settings. If it is missing, stale or damaged, have `build` write it first.

    With `retry_fetches`, an entry in which the download of an image failed counts as stale.
    """

    def usable(folder: Path) -> Entry | None:
        entry = Entry.open(folder)
        return None if entry and retry_fetches and entry.summary.findings.failed_fetch else entry

    for _ in range(_BUILD_ATTEMPTS):
        stamps = {path: stamp_of(path) for path in paths}
        hashes = {path: _content_hash(path) for path in paths}
        folder = cache_folder() / "data" / _entry_key(hashes, settings)
        checked = stamp_of(folder / _CHECKSUMS)
        # Nothing is written before this, so a warm cache may be read-only.
        if entry := usable(folder):
            return entry
        with _build_lock(folder, show) as show_all, leased_images(cache_folder()):
            # Another process may have built the entry while this one waited.
            if stamp_of(folder / _CHECKSUMS) != checked and (entry := usable(folder)):
                return entry
            try:
                with staged_folder(folder) as staged:
                    show_all(0)
                    build(staged, show_all)
                    edited = (p for p in paths if (stamp_of(p), _content_hash(p)) != (stamps[p], hashes[p]))
                    if changed := next(edited, None) or _changed_image(staged):
                        raise _ChangedWhileRead
                    (staged / _CHECKSUMS).write_text(json.dumps(_checksums(staged)))
            except _ChangedWhileRead:
                continue
            if entry := Entry.open(folder, is_new=True):
                return entry
            changed = folder
    raise UserError(
        f"{changed} changed each of the {_BUILD_ATTEMPTS} times that it was tokenized. Wait until whatever writes it "
        "has finished, or train on a copy."
    )


@contextmanager
def _build_lock(folder: Path, show: OnProgress) -> Iterator[OnProgress]:
    """Let one process build an entry. The others wait with no timeout, and show the progress that it reports."""
    progress, lock = folder.with_suffix(".progress"), FileLock(folder.with_suffix(".lock"))

    def show_all(fraction: float) -> None:
        progress.write_text(str(fraction))
        show(fraction)

    try:
        while not lock.is_locked:
            try:
                lock.acquire(timeout=_POLL_SECONDS)
            except Timeout:
                with suppress(OSError, ValueError):
                    show(float(progress.read_text()))
    except OSError as error:
        raise FinetuneError(
            f"This data is not in the cache yet, and {folder.parent} cannot be written: {error.strerror}. Set "
            "FINETUNE_CACHE to a folder that can."
        ) from error
    try:
        yield show_all
    finally:
        progress.unlink(missing_ok=True)
        lock.release()
