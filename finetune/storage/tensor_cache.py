"""This is a size-limited disk cache for tensors that are expensive to compute, such as image features."""

import os
import shutil
from contextlib import suppress
from pathlib import Path

import torch
import xxhash
from filelock import FileLock
from safetensors.torch import load, save

_CHECKSUM_BYTES = 16
_SPARE_DISK_BYTES = 2 << 30


class TensorCache:
    """Stores tensors by key in a folder that several processes may share, up to `max_bytes` in all.

    Disk errors are ignored, because a miss only costs computing the tensor again. When the cache is full, it evicts
    only entries that have not been used since it was opened. With plain LRU eviction, a dataset larger than the cache
    would lose each entry just before the next epoch asks for it.
    """

    def __init__(self, folder: Path, max_bytes: int) -> None:
        self._folder, self._max_bytes = folder, max_bytes
        self._total_file = folder / "total"
        self._unused: list[tuple[int, Path]] = []
        if max_bytes:
            with suppress(OSError), FileLock(self._folder / "lock"):
                found = {path: path.stat() for path in folder.glob("*.tensor")}
                self._unused = sorted(((status.st_mtime_ns, path) for path, status in found.items()), reverse=True)
                self._total_file.write_text(str(sum(status.st_size for status in found.values())))

    def get(self, key: str) -> torch.Tensor | None:
        """Return the tensor stored under `key`, or None if it is missing or fails its checksum."""
        path = self._folder / f"{key}.tensor"
        with suppress(OSError):
            content = path.read_bytes() if self._max_bytes else b""
            if xxhash.xxh3_128_digest(body := content[_CHECKSUM_BYTES:]) == content[:_CHECKSUM_BYTES]:
                # A read-only cache still serves what it has.
                with suppress(OSError):
                    os.utime(path)
                return load(body)["values"]
        return None

    def put(self, key: str, values: torch.Tensor) -> None:
        """Store a tensor under `key`, if there is room for it in the cache and on the disk."""
        if values.nbytes >= self._max_bytes:
            return
        path, body = self._folder / f"{key}.tensor", save({"values": values.contiguous()})
        with suppress(OSError, ValueError), FileLock(self._folder / "lock"):
            size, total = _CHECKSUM_BYTES + len(body), int(self._total_file.read_text()) - _remove(path)
            while total + size > self._max_bytes and self._unused:
                last_used, oldest = self._unused.pop()
                if oldest.exists() and oldest.stat().st_mtime_ns == last_used:
                    total -= _remove(oldest)
            fits = total + size <= self._max_bytes and shutil.disk_usage(self._folder).free > size + _SPARE_DISK_BYTES
            self._total_file.write_text(str(total + size if fits else total))
            if fits:
                path.write_bytes(xxhash.xxh3_128_digest(body) + body)


def _remove(path: Path) -> int:
    """Delete a file if it exists, and return the number of bytes freed."""
    size = path.stat().st_size if path.exists() else 0
    path.unlink(missing_ok=True)
    return size
