"""These writes are atomic: after a kill or a power cut, a file or folder is either complete or absent."""

import errno
import os
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any

from filelock import lock_descriptor

from finetune.errors import FinetuneError, UserError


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
    """Lock an open file until it is closed, without waiting. Return False if another process holds the lock.

    The kernel releases the lock when our process ends, however it ends, so a lock is never stale.
    """
    try:
        return lock_descriptor(file.fileno(), blocking=False)
    except OSError as error:
        # Some cluster file systems are mounted without locks. The work goes on unguarded there.
        if error.errno not in (errno.ENOLCK, errno.ENOSYS, errno.ENOTSUP):
            raise
    return True


@contextmanager
def sole_writer(target: Path) -> Iterator[None]:
    """Keep other jobs from writing `target` during the block, or raise `UserError` if one is already doing so.

    The lock is on a hidden file beside `target`, because `target` itself is replaced. That file goes with the block.
    """
    lock = target.with_name(f".{target.name}.lock")
    with explain_write_errors(target):
        target.parent.mkdir(parents=True, exist_ok=True)
        file = lock.open("ab")
    with file:
        # A job that ended just now has deleted the file that we opened, and a lock on that keeps nobody out.
        if not (try_lock(file) and os.fstat(file.fileno()).st_nlink):
            raise UserError(f"Another job is writing {target}. Wait for it, or name another place.")
        try:
            yield
        finally:
            with suppress(OSError):
                lock.unlink()


def staging_path(target: Path) -> Path:
    """Return the hidden path at which `target` is written before it is renamed into place."""
    return target.with_name(f".{target.name}.partial")


def retired_path(target: Path) -> Path:
    """Return the hidden path to which `target` moves for deletion, so that no half-deleted folder has a real name."""
    return target.with_name(f".{target.name}.old")


def write_text(path: Path, text: str | Iterable[str]) -> None:
    """Write a UTF-8 file atomically, from one string or from a stream of them."""
    # A file name that is not UTF-8 holds surrogates. Their escapes mean the same in JSON and in quoted YAML.
    pieces = [text] if isinstance(text, str) else text
    write_bytes(path, (piece.encode(errors="backslashreplace") for piece in pieces))


def write_bytes(path: Path, content: bytes | Iterable[bytes]) -> None:
    """Write a file atomically: stage it under another name, sync it, and rename it to `path`."""
    staged = staging_path(path)
    with explain_write_errors(path):
        with staged.open("wb") as file:
            file.writelines([content] if isinstance(content, bytes) else content)
        sync(staged)
        staged.replace(path)
        sync(path.parent)


def publish(staged: Path, target: Path, *, overwrite: bool = True) -> None:
    """Sync the finished folder `staged` and rename it to `target`. An older `target` is deleted only afterwards.

    Without `overwrite`, a `target` that is not an empty folder raises `OSError`, and stays as it is.
    """
    for file in staged.rglob("*"):
        sync(file)
    sync(staged)
    if not overwrite:
        staged.rename(target)
        sync(target.parent)
        return
    old = retired_path(target)
    if target.is_symlink():
        # Only the link is replaced. The folder that it points to is the user's own copy.
        target.unlink()
    elif target.exists():
        _delete_retired(old, target)
        target.rename(old)
    staged.rename(target)
    sync(target.parent)
    _delete_retired(old, target)


def _delete_retired(old: Path, replacement: Path) -> None:
    """Delete `old`, but move to `replacement` each file that it lacks: the user put those there."""
    if old.exists():
        for entry in old.iterdir():
            if not (replacement / entry.name).exists():
                entry.rename(replacement / entry.name)
        shutil.rmtree(old)


@contextmanager
def staged_folder(target: Path, *, overwrite: bool = True) -> Iterator[Path]:
    """Yield an empty folder that becomes `target` if the block succeeds, and vanishes if it does not."""
    staged = staging_path(target)
    try:
        with explain_write_errors(target):
            shutil.rmtree(staged, ignore_errors=True)
            staged.mkdir(parents=True)
            yield staged
            publish(staged, target, overwrite=overwrite)
    finally:
        shutil.rmtree(staged, ignore_errors=True)


@contextmanager
def explain_write_errors(path: Path) -> Iterator[None]:
    """Turn an `OSError` in the block into a `FinetuneError` that names `path` and says what to do."""
    try:
        yield
    except OSError as error:
        full = error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
        cause = f"the disk is full ({error.strerror}). Free some space" if full else f"{error}. Fix that"
        raise FinetuneError(
            f"Cannot write {path}: {cause} and repeat the command. What was saved before is intact."
        ) from error
