"""The cache of tokenized sources: where an entry is, whether it still holds, and who builds it."""

import hashlib
import json
import os
from collections import Counter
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

from finetune.data.findings import Findings, Problem, RowLocation
from finetune.data.table import map_table
from finetune.errors import UserError
from finetune.storage.digests import file_digest, json_digest, stamp_of
from finetune.storage.durable import explain_write_errors, staged_folder

TABLE, PROBLEMS, STAMPS, _SUMMARY = "sequences.arrow", "problems.jsonl", "images.jsonl", "summary.json"
_LIBRARIES = ("chardet", "jinja2", "pillow", "sentencepiece", "tiktoken", "tokenizers", "transformers")
_POLL_SECONDS = 0.25

Show = Callable[[float], None]


def cache_folder() -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "glm-finetune")
    return Path(os.environ.get("FINETUNE_CACHE") or default).expanduser().absolute()


@dataclass(frozen=True)
class Summary:
    findings: Findings
    max_length: int
    """`data.max_length`, or the model's context if that is shorter."""

    def write(self, folder: Path) -> None:
        (folder / _SUMMARY).write_text(json.dumps([vars(self.findings), self.max_length], default=sorted))

    @classmethod
    def read(cls, folder: Path) -> "Summary":
        stored, max_length = json.loads((folder / _SUMMARY).read_text())
        stored |= {key: Counter(stored[key]) for key in ("formats", "events")}
        stored |= {key: set(stored[key]) for key in ("unused", "mapped")}
        stored["examples"] = {
            event: [RowLocation(*each) for each in places] for event, places in stored["examples"].items()
        }
        return cls(Findings(**stored | {"problems": list(map(_problem, stored["problems"]))}), max_length)


@dataclass(frozen=True)
class Entry:
    folder: Path
    summary: Summary
    table: pa.Table

    def problems(self) -> Iterator[Problem]:
        """All of them. The summary has the first few."""
        with (self.folder / PROBLEMS).open() as file:
            yield from (_problem(json.loads(line)) for line in file)


def _problem(stored: list[Any]) -> Problem:
    return Problem(RowLocation(*stored[0]), *stored[1:])


def entry_key(paths: list[Path], settings: Any) -> str:
    """Of the files' bytes, the settings, and the code that reads and tokenizes."""
    # Images are looked for beside each file, and in the working directory.
    files = [[str(path.absolute()), _content_hash(path)] for path in paths]
    return json_digest([files, str(Path.cwd()), settings, _code_versions()])[:32]


@cache
def _code_versions() -> list[str]:
    return [*map(file_digest, sorted(Path(__file__).parent.parent.rglob("*.py"))), *map(version, _LIBRARIES)]


def _content_hash(path: Path) -> str:
    """Ten times as fast as SHA-256, which would be most of a start from the cache."""
    try:
        with path.open("rb") as file:
            return hashlib.file_digest(file, xxhash.xxh3_128).hexdigest()
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}.") from error


def open_entry(key: str, build: Callable[[Path, Show], None], show: Show, *, retry_fetches: bool) -> Entry:
    """One process builds the entry. The others wait on a file lock, which has no timeout, and show its progress."""
    folder = cache_folder() / "data" / key
    progress, lock = folder.with_suffix(".progress"), FileLock(folder.with_suffix(".lock"))

    def show_all(share: float) -> None:
        progress.write_text(str(share))
        show(share)

    with explain_write_errors(folder):
        folder.parent.mkdir(parents=True, exist_ok=True)
        while not _acquired(lock):
            with suppress(OSError, ValueError):
                show(float(progress.read_text()))
    try:
        entry = _if_current(folder)
        if entry and not (retry_fetches and entry.summary.findings.failed_fetch):
            return entry
        with staged_folder(folder) as staged:
            show_all(0)
            build(staged, show_all)
        return Entry(folder, Summary.read(folder), map_table(folder / TABLE))
    finally:
        progress.unlink(missing_ok=True)
        lock.release()


def _acquired(lock: FileLock) -> bool:
    try:
        lock.acquire(timeout=_POLL_SECONDS)
    except Timeout:
        return False
    return True


def _if_current(folder: Path) -> Entry | None:
    try:
        with (folder / STAMPS).open() as file:
            if any(stamp_of(image) != stamp for line in file for image, stamp in json.loads(line).items()):
                return None
        return Entry(folder, Summary.read(folder), map_table(folder / TABLE))
    except (OSError, ValueError, pa.ArrowException):
        return None
