"""Tensor files are read here by flat range, and written one tensor at a time.

The safetensors library reads whole rows through a memory map, and writes a whole file from memory. A ZeRO partition is
an arbitrary flat range, and an export must not hold a whole shard, so the library only validates here.
"""

import hashlib
import json
import math
import mmap
import os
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

from finetune.errors import UserError, brief, explain_read_errors
from finetune.storage.text import refuse_lfs_pointer

_DTYPES = {
    "F64": torch.float64,
    "F32": torch.float32,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F8_E4M3": torch.float8_e4m3fn,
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
    """Describes a tensor by its shape and dtype, without its values."""

    shape: tuple[int, ...]
    dtype: torch.dtype

    @property
    def numel(self) -> int:
        """The number of elements."""
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        """The size in bytes."""
        return self.numel * self.dtype.itemsize


class TensorSource(Protocol):
    """A set of named tensors, such as a checkpoint, of which any flat range can be read without the rest."""

    @property
    def specs(self) -> Mapping[str, TensorSpec]:
        """The shape and dtype of each tensor, by name."""

    def read(self, name: str, start: int, stop: int) -> torch.Tensor:
        """Return `tensor.flatten()[start:stop]`, of shape `[stop - start]`, on the CPU and in the stored dtype."""


def read_whole(source: TensorSource, name: str) -> torch.Tensor:
    """Read one whole tensor, in its stored shape and dtype."""
    spec = source.specs[name]
    return source.read(name, 0, spec.numel).view(spec.shape)


def scratch_tensor(shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
    """Return an uninitialized CPU tensor for short-lived use, whose memory goes back to the system when it is freed.

    Only the pages that are written take memory. With `torch.empty`, the C allocator keeps the holes that such tensors
    leave between lasting ones, which doubled a rank's memory.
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
    """Return a tensor's elements as bytes. For a contiguous CPU tensor this is a writable view, not a copy."""
    return tensor.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy().data


class SafetensorsFile:
    """A `TensorSource` over one `.safetensors` file. Opening it reads only the header."""

    def __init__(self, path: Path) -> None:
        self.path = path
        try:
            # For "pt" the library makes a writable mapping, which the kernel refuses for a file larger than memory.
            with safe_open(path, "numpy"), path.open("rb") as file:
                header_size = int.from_bytes(file.read(8), "little")
                header = json.loads(file.read(header_size))
        except (SafetensorError, OSError) as error:
            raise UserError(f"{path} is damaged or incomplete ({error}). Download or copy it again.") from error
        header.pop("__metadata__", None)
        if unknown := {info["dtype"] for info in header.values()} - _DTYPES.keys():
            raise UserError(
                f"{path} holds quantized tensors ({', '.join(sorted(unknown))}). Use the 16-bit checkpoint, or one in "
                "FP8 (F8_E4M3) with scales of 32 or 16 bits."
            )
        self.specs = {name: TensorSpec(tuple(info["shape"]), _DTYPES[info["dtype"]]) for name, info in header.items()}
        self._offsets = {name: 8 + header_size + info["data_offsets"][0] for name, info in header.items()}
        self._mapping: Callable[[], mmap.mmap | None] = lambda: None

    def read(self, name: str, start: int, stop: int) -> torch.Tensor:
        """Return a copy of elements `start` to `stop` of the flattened tensor, of shape `[stop - start]`."""
        values = scratch_tensor([stop - start], self.specs[name].dtype)
        with self.path.open("rb") as file:
            file.seek(self._offsets[name] + start * values.itemsize)
            if file.readinto(raw_bytes(values)) != values.nbytes:
                raise UserError(f"{self.path} became shorter while it was being read. Is something overwriting it?")
        return values

    def view(self, name: str, start: int, stop: int) -> torch.Tensor:
        """Return what `read` does, memory-mapped so that the kernel can page it out. Never write to the result."""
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
    """A `TensorSource` over one PyTorch `.bin` file. Only tensors are unpickled, so no code in the file runs."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.specs = {name: TensorSpec(tuple(tensor.shape), tensor.dtype) for name, tensor in self._open().items()}

    # Only the latest file stays mapped, so the pages of the others do not pile up in this process.
    @lru_cache(maxsize=1)  # noqa: B019
    def _open(self) -> dict[str, torch.Tensor]:
        try:
            content = torch.load(self.path, map_location="cpu", weights_only=True, mmap=zipfile.is_zipfile(self.path))
        except Exception as error:
            # Unpickling bytes that are no pickle can raise almost anything, such as a KeyError or a struct.error.
            raise UserError(
                f"{self.path} is damaged, or holds Python objects besides tensors, which are never loaded. "
                "Download or copy it again."
            ) from error
        if found := _other_than_weights(content):
            raise UserError(
                f"{self.path} should hold a state dict, which maps names to dense tensors, but it holds {found}. "
                "Save the weights alone, as save_pretrained does, or download the file again."
            )
        return content

    def read(self, name: str, start: int, stop: int) -> torch.Tensor:
        """Return a copy of elements `start` to `stop` of the flattened tensor, of shape `[stop - start]`."""
        values = self.view(name, start, stop)
        return scratch_tensor(values.shape, values.dtype).copy_(values)

    def view(self, name: str, start: int, stop: int) -> torch.Tensor:
        """Return what `read` does, without copying it. Never write to the result."""
        return self._open()[name].detach().reshape(-1)[start:stop]


def _other_than_weights(content: object) -> str | None:
    """Describe the first thing that keeps an unpickled value from being a state dict, if anything does."""
    if not isinstance(content, dict):
        return f"a value of type {type(content).__name__}"
    for name, value in content.items():
        if not isinstance(name, str):
            return f"the key {brief(name)}"
        if not isinstance(value, torch.Tensor):
            return f"a value of type {type(value).__name__} under {brief(name)}"
        if value.layout != torch.strided or value.is_nested or value.is_quantized or value.is_meta:
            return f"a sparse, nested, quantized or meta tensor under {brief(name)}"
    return None


def open_tensor_file(path: Path) -> SafetensorsFile | PickledFile:
    """Open a `.safetensors` or `.bin` file, raising `UserError` if it is missing or damaged."""
    with explain_read_errors(path):
        if not path.is_file():
            raise UserError(f"{path} is missing. Download or copy it again.")
    refuse_lfs_pointer(path)
    return SafetensorsFile(path) if path.suffix == ".safetensors" else PickledFile(path)


def write_safetensors(path: Path, specs: Mapping[str, TensorSpec], tensors: Iterable[torch.Tensor]) -> str:
    """Write `tensors`, which come one at a time in the order of `specs`. Sync the file, and return its SHA-256."""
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
    """Return the first of `sources` that has a tensor called `name`."""
    return next(source for source in sources if name in source.specs)
