"""Tensors that are dear to compute, on the disk and within a bound. A fault here costs only the computing."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import torch
import xxhash
from filelock import FileLock
from safetensors.torch import load, save

_CHECKSUM_BYTES = 16
_SPARE_DISK_BYTES = 2 << 30


class TensorCache:
    """Several processes may share a folder.

    When it is full, only entries that have not been used since it was opened make room. Evicting the least recently
    used would, on data that is larger than the bound, drop each entry before the next epoch asks for it.
    """

    def __init__(self, folder: Path, most_bytes: int) -> None:
        self._folder, self._most_bytes = folder, most_bytes
        self._total = folder / "total"
        self._unused: list[tuple[int, Path]] = []
        if most_bytes:
            with suppress(OSError), self._locked():
                found = {path: path.stat() for path in folder.glob("*.tensor")}
                self._unused = sorted(((status.st_mtime_ns, path) for path, status in found.items()), reverse=True)
                self._total.write_text(str(sum(status.st_size for status in found.values())))

    def get(self, key: str) -> torch.Tensor | None:
        path = self._folder / f"{key}.tensor"
        with suppress(OSError):
            content = path.read_bytes() if self._most_bytes else b""
            if xxhash.xxh3_128_digest(body := content[_CHECKSUM_BYTES:]) == content[:_CHECKSUM_BYTES]:
                os.utime(path)
                return load(body)["values"]
        return None

    def put(self, key: str, values: torch.Tensor) -> None:
        if values.nbytes >= self._most_bytes:
            return
        path, body = self._folder / f"{key}.tensor", save({"values": values.contiguous()})
        with suppress(OSError, ValueError), self._locked():
            size, total = _CHECKSUM_BYTES + len(body), int(self._total.read_text()) - _remove(path)
            while total + size > self._most_bytes and self._unused:
                last_used, oldest = self._unused.pop()
                if oldest.exists() and oldest.stat().st_mtime_ns == last_used:
                    total -= _remove(oldest)
            fits = total + size <= self._most_bytes and shutil.disk_usage(self._folder).free > size + _SPARE_DISK_BYTES
            self._total.write_text(str(total + size * fits))
            if fits:
                path.write_bytes(xxhash.xxh3_128_digest(body) + body)

    @contextmanager
    def _locked(self) -> Iterator[None]:
        self._folder.mkdir(parents=True, exist_ok=True)
        with FileLock(self._folder / "lock"):
            yield


def _remove(path: Path) -> int:
    """Returns the bytes that it freed."""
    size = path.stat().st_size if path.exists() else 0
    path.unlink(missing_ok=True)
    return size
