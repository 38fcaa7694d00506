"""Writes that are either complete or absent after a kill or a power cut."""

import errno
import fcntl
import os
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

from finetune.errors import FinetuneError


def sync(path: Path) -> None:
    """Flush a file, or a folder's list of names, to the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        # Some network and FUSE file systems cannot sync a folder.
        if not (path.is_dir() and error.errno in (errno.EINVAL, errno.ENOTSUP)):
            raise
    finally:
        os.close(descriptor)


def try_lock(file: IO[Any]) -> bool:
    """False if another process holds it. The kernel lets go when ours ends, however it ends."""
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    except OSError as error:
        # Some cluster file systems are mounted without locks. The work goes on unguarded there.
        if error.errno not in (errno.ENOLCK, errno.ENOSYS, errno.ENOTSUP):
            raise
    return True


def staging_path(target: Path) -> Path:
    """Where `target` is put together before it gets its name."""
    return target.with_name(f".{target.name}.partial")


def retired_path(target: Path) -> Path:
    """Where `target` goes before it is deleted, so that no half-deleted folder bears a real name."""
    return target.with_name(f".{target.name}.old")


def write_text(path: Path, text: str | Iterable[str]) -> None:
    # A file name that is not UTF-8 holds surrogates. Their escapes mean the same in JSON and in quoted YAML.
    write_bytes(
        path, (piece.encode(errors="backslashreplace") for piece in ([text] if isinstance(text, str) else text))
    )


def write_bytes(path: Path, content: bytes | Iterable[bytes]) -> None:
    staged = staging_path(path)
    with explain_write_errors(path):
        with staged.open("wb") as file:
            file.writelines([content] if isinstance(content, bytes) else content)
        sync(staged)
        staged.replace(path)
        sync(path.parent)


def publish(staged: Path, target: Path) -> None:
    """Give a finished folder its name. A folder that had the name is removed only afterwards."""
    for file in staged.rglob("*"):
        sync(file)
    sync(staged)
    old = retired_path(target)
    if target.is_symlink():
        # What it points to is somebody's own copy.
        target.unlink()
    elif target.exists():
        _delete_retired(old, heir=target)
        target.rename(old)
    staged.rename(target)
    sync(target.parent)
    _delete_retired(old, heir=target)


def _delete_retired(old: Path, heir: Path) -> None:
    """Whatever the new folder has no file for was put there by somebody else, so it moves along."""
    if old.exists():
        for entry in old.iterdir():
            if not (heir / entry.name).exists():
                entry.rename(heir / entry.name)
        shutil.rmtree(old)


@contextmanager
def staged_folder(target: Path) -> Iterator[Path]:
    """Yield an empty folder that becomes `target` if the block succeeds, and vanishes if it does not."""
    staged = staging_path(target)
    try:
        with explain_write_errors(target):
            shutil.rmtree(staged, ignore_errors=True)
            staged.mkdir(parents=True)
            yield staged
            publish(staged, target)
    finally:
        shutil.rmtree(staged, ignore_errors=True)


@contextmanager
def explain_write_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        full = error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
        cause = f"the disk is full ({error.strerror}). Free some space" if full else f"{error}. Fix that"
        raise FinetuneError(
            f"Cannot write {path}: {cause} and repeat the command. What was saved before is intact."
        ) from error
