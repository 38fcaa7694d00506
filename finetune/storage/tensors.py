"""Tensor files, read by range and written one tensor at a time.

The safetensors library reads whole rows through a mapping and writes a whole file from memory. A ZeRO slice is
an arbitrary flat range, and an export must not hold a whole shard, so the library only validates here.
"""

import hashlib
import json
import math
import mmap
import os
import pickle
import warnings
import weakref
import zipfile
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Protocol

import torch
from safetensors import SafetensorError, safe_open

from finetune.errors import UserError
from finetune.storage.text import refuse_lfs_pointer

_DTYPES = {
    "F64": torch.float64,
    "F32": torch.float32,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "I64": torch.int64,
    "I32": torch.int32,
    "I16": torch.int16,
    "I8": torch.int8,
    "U8": torch.uint8,
    "BOOL": torch.bool,
}
_SMALL_BYTES = 1 << 16
_DTYPE_NAMES = {dtype: name for name, dtype in _DTYPES.items()}


@dataclass(frozen=True)
class TensorSpec:
    shape: tuple[int, ...]
    dtype: torch.dtype

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.numel * self.dtype.itemsize


class TensorSource(Protocol):
    """Named tensors, of which any flat range can be read without touching the rest."""

    @property
    def specs(self) -> Mapping[str, TensorSpec]: ...

    def read(self, name: str, start: int, stop: int) -> torch.Tensor:
        """Elements `start` to `stop` of the flattened tensor, on the CPU, in the stored dtype."""


def read_whole(source: TensorSource, name: str) -> torch.Tensor:
    spec = source.specs[name]
    return source.read(name, 0, spec.numel).view(spec.shape)


def scratch_tensor(shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
    """A short-lived host tensor. Only the pages that are written take memory, and freeing it gives them back.

    The C allocator keeps the holes that such tensors leave between lasting ones, which doubled a rank's memory.
    """
    size = math.prod(shape) * dtype.itemsize
    if size < _SMALL_BYTES:
        return torch.empty(shape, dtype=dtype)
    pages = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
    # Faulting small pages in takes several times as long as filling them. Not every system has huge ones.
    with suppress(AttributeError, OSError):
        pages.madvise(mmap.MADV_HUGEPAGE)
    return torch.frombuffer(pages, dtype=dtype).view(shape)


def raw_bytes(tensor: torch.Tensor) -> memoryview:
    return tensor.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy().data


class SafetensorsFile:
    def __init__(self, path: Path) -> None:
        self.path = path
        try:
            # For "pt" the library makes a writable mapping, which the kernel refuses for a file larger than memory.
            with safe_open(path, "numpy"), path.open("rb") as file:
                header_size = int.from_bytes(file.read(8), "little")
                header = json.loads(file.read(header_size))
        except (SafetensorError, OSError) as error:
            raise UserError(f"{path} is damaged or incomplete ({error}). Fetch or copy it again.") from error
        header.pop("__metadata__", None)
        if unknown := {entry["dtype"] for entry in header.values()} - _DTYPES.keys():
            raise UserError(f"{path} holds quantized tensors ({', '.join(unknown)}). Use the 16-bit checkpoint.")
        self.specs = {
            name: TensorSpec(tuple(entry["shape"]), _DTYPES[entry["dtype"]]) for name, entry in header.items()
        }
        self._offsets = {name: 8 + header_size + entry["data_offsets"][0] for name, entry in header.items()}
        self._mapping: Callable[[], mmap.mmap | None] = lambda: None

    def read(self, name: str, start: int, stop: int) -> torch.Tensor:
        values = scratch_tensor([stop - start], self.specs[name].dtype)
        with self.path.open("rb") as file:
            file.seek(self._offsets[name] + start * values.itemsize)
            if file.readinto(raw_bytes(values)) != values.nbytes:
                raise UserError(f"{self.path} was cut short while it was being read.")
        return values

    def view(self, name: str, start: int, stop: int) -> torch.Tensor:
        """As `read`, but on the file's own pages, which the kernel may drop and read again. Never write to it."""
        dtype, offset = self.specs[name].dtype, self._offsets[name]
        if offset % dtype.itemsize or start == stop:
            return self.read(name, start, stop)
        # A mapping holds a file descriptor, so all views share one, which goes with the last of them.
        if (mapping := self._mapping()) is None:
            with self.path.open("rb") as file:
                mapping = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
            self._mapping = weakref.ref(mapping)
        with warnings.catch_warnings(action="ignore"):
            return torch.frombuffer(mapping, dtype=dtype, count=stop - start, offset=offset + start * dtype.itemsize)


class PickledFile:
    """A PyTorch `.bin` file. Only tensors are unpickled, so no code in it runs."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.specs = {name: TensorSpec(tuple(tensor.shape), tensor.dtype) for name, tensor in self._open().items()}

    # Only the latest file stays mapped, so the pages of the others do not pile up in this process.
    @lru_cache(maxsize=1)  # noqa: B019
    def _open(self) -> dict[str, torch.Tensor]:
        try:
            return torch.load(self.path, map_location="cpu", weights_only=True, mmap=zipfile.is_zipfile(self.path))
        except (pickle.UnpicklingError, RuntimeError, OSError, EOFError) as error:
            raise UserError(
                f"{self.path} is damaged, or holds Python objects besides tensors, which are never loaded. "
                "Fetch or copy it again."
            ) from error

    def read(self, name: str, start: int, stop: int) -> torch.Tensor:
        values = self.view(name, start, stop)
        return scratch_tensor(values.shape, values.dtype).copy_(values)

    def view(self, name: str, start: int, stop: int) -> torch.Tensor:
        return self._open()[name].detach().reshape(-1)[start:stop]


def open_tensor_file(path: Path) -> SafetensorsFile | PickledFile:
    if not path.is_file():
        raise UserError(f"{path} is missing. Fetch or copy it again.")
    refuse_lfs_pointer(path)
    return SafetensorsFile(path) if path.suffix == ".safetensors" else PickledFile(path)


def write_safetensors(path: Path, specs: Mapping[str, TensorSpec], tensors: Iterable[torch.Tensor]) -> str:
    """Write `tensors`, which come in the order of `specs`, and sync the file. Returns its SHA-256."""
    header: dict[str, object] = {"__metadata__": {"format": "pt"}}
    offset = 0
    for name, spec in specs.items():
        span = [offset, offset + spec.nbytes]
        header[name] = {"dtype": _DTYPE_NAMES[spec.dtype], "shape": spec.shape, "data_offsets": span}
        offset += spec.nbytes
    encoded = json.dumps(header, separators=(",", ":")).encode()
    encoded += b" " * (-len(encoded) % 8)
    encoded = len(encoded).to_bytes(8, "little") + encoded
    digest = hashlib.sha256(encoded)
    with path.open("wb") as file:
        file.write(encoded)
        for (name, spec), tensor in zip(specs.items(), tensors, strict=True):
            if tensor.numel() != spec.numel:
                raise ValueError(f"{name} has {tensor.numel()} elements, not {spec.numel}")
            content = raw_bytes(tensor.to(spec.dtype))
            file.write(content)
            digest.update(content)
        file.flush()
        os.fsync(file.fileno())
    return digest.hexdigest()


def first_holding(sources: Sequence[TensorSource], name: str) -> TensorSource:
    return next(source for source in sources if name in source.specs)
