"""The limit on the size of the token cache, and the leases that keep a live run's files from being evicted.

A lease is a shared `flock` on an open file. It needs no write access, and the kernel ends it with its process. Eviction
takes the same lock exclusively, without waiting. `filelock` has no shared lock that works on a read-only disk.
"""

import fcntl
import json
import os
import shutil
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO

from filelock import FileLock, Timeout

from finetune.errors import UserError, brief
from finetune.storage.digests import Stamp

SUMMARY, STAMPS = "summary.json", "images.jsonl"
"""The file of an entry that is leased, and the one that lists its images."""
_DEFAULT_GIB = 50


def max_cache_bytes() -> float:
    """Return the limit that `FINETUNE_CACHE_GIB` sets for the tokenized sources and the stored images together."""
    text = os.environ.get("FINETUNE_CACHE_GIB") or str(_DEFAULT_GIB)
    with suppress(ValueError):
        if (size := float(text)) >= 0:
            return size * 2**30
    raise UserError(f"FINETUNE_CACHE_GIB is {brief(text)}. Set it to a number of GiB, such as 50.")


def lease(path: Path) -> IO[bytes]:
    """Open a file, and keep it from being evicted until it is closed. This waits for an eviction that has begun."""
    file = path.open("rb")
    # On a file system without locks, eviction cannot take its lock either, and so removes nothing.
    with suppress(OSError):
        fcntl.flock(file, fcntl.LOCK_SH)
    return file


@contextmanager
def leased_images(root: Path) -> Iterator[None]:
    """Keep all stored images inside the block, for code that uses some which no cache entry lists."""
    with suppress(OSError):
        root.mkdir(parents=True, exist_ok=True)
        (root / "images.lock").touch()
    with lease(root / "images.lock" if os.access(root / "images.lock", os.R_OK) else Path(os.devnull)):
        yield


def evict(root: Path, limit: float) -> None:
    """Remove the least recently used entries that no process has leased, and their images, until the cache fits."""
    store = root / "images"
    with (
        suppress(Timeout, OSError),
        FileLock(root / "evict.lock", timeout=0),
        _unleased(root / "images.lock") as is_free,
    ):
        _remove_abandoned_builds(root / "data")
        entries = sorted((each for each in root.glob("data/[!.]*") if each.is_dir()), key=os.path.getmtime)
        sizes = {entry: sum(file.stat().st_size for file in entry.iterdir()) for entry in entries}
        images = {file.name: file.stat().st_size for file in store.glob("[!.]*")}
        if (total := sum(sizes.values()) + sum(images.values())) <= limit:
            return
        listed = {entry: _images_of(entry) & images.keys() for entry in entries}
        users = Counter(image for own in listed.values() for image in own)
        unused = [image for image in images if not users[image]]
        while total > limit and (entries or unused):
            if unused:
                # An image that must stay for now counts as gone, or entries would be removed in its place.
                total -= images[image := unused.pop()]
                if is_free:
                    (store / image).unlink(missing_ok=True)
            elif _remove_entry(entry := entries.pop(0)):
                total -= sizes[entry]
                users.subtract(listed[entry])
                unused += [image for image in listed[entry] if not users[image]]


@contextmanager
def _unleased(path: Path) -> Iterator[bool]:
    """Tell whether no process has a lease on the file, and if so let none take one until the block ends."""
    with path.open("ab") as file:
        is_free = False
        with suppress(OSError):
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            is_free = True
        yield is_free


def _remove_entry(entry: Path) -> bool:
    """Remove an entry, unless it is leased or is being built again. Return whether it is gone."""
    building = FileLock(entry.with_suffix(".lock"), timeout=0)
    with suppress(Timeout, OSError), building, _unleased(entry / SUMMARY) as is_free:
        if is_free:
            shutil.rmtree(entry)
            return True
    return False


def _remove_abandoned_builds(folder: Path) -> None:
    """Remove what killed processes left half written. A process that is still building holds its entry's lock."""
    for staged in (*folder.glob(".*.partial"), *folder.glob(".*.old")):
        with suppress(Timeout, OSError), FileLock(folder / f"{staged.name.split('.')[1]}.lock", timeout=0):
            shutil.rmtree(staged)


def image_stamps(entry: Path) -> Iterator[tuple[str, Stamp]]:
    """Yield the path of each image that an entry's rows looked for, with the stamp that it had then."""
    with (entry / STAMPS).open() as file:
        for line in file:
            yield from json.loads(line).items()


def _images_of(entry: Path) -> set[str]:
    """Return the names of an entry's images. Their paths would depend on the link or mount that led to the cache."""
    with suppress(OSError, ValueError, AttributeError):
        return {Path(image).name for image, _ in image_stamps(entry)}
    return set()
