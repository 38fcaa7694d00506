"""A checkpoint's tensor files: written by rank, read back by any other division into ranges."""

import math
from bisect import bisect_right
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import torch

from finetune.checkpoint.manifest import DamagedCheckpoint, Manifest, Shard
from finetune.distributed.zero.slices import KINDS, WEIGHT, TensorRange
from finetune.storage.digests import file_digest
from finetune.storage.tensors import SafetensorsFile, TensorSpec, scratch_tensor, write_safetensors


def shard_name(rank: int) -> str:
    return f"rank-{rank:05}.safetensors"


def write_shard(path: Path, ranges: Sequence[TensorRange], tensors: Iterable[torch.Tensor]) -> Shard:
    """`tensors` are each of `KINDS` for each range, in that order."""
    specs = {
        f"{part.name}:{kind}": TensorSpec((part.stop - part.start,), torch.float32) for part in ranges for kind in KINDS
    }
    sha256 = write_safetensors(path, specs, tensors)
    return Shard(
        bytes=path.stat().st_size, sha256=sha256, ranges={part.name: (part.start, part.stop) for part in ranges}
    )


@dataclass(frozen=True)
class Checkpoint:
    """As a `TensorSource`, it gives the trained weights."""

    folder: Path
    manifest: Manifest

    @classmethod
    def open(cls, folder: Path) -> "Checkpoint":
        return cls(folder, Manifest.read(folder))

    def verify(self, rank: int = 0, ranks: int = 1) -> None:
        """Check the sizes and checksums of this rank's share of the files."""
        for name, shard in sorted(self.manifest.files.items())[rank::ranks]:
            path = self.folder / name
            try:
                if (size := path.stat().st_size) != shard.bytes:
                    change = "cut" if size < shard.bytes else "altered"
                    raise DamagedCheckpoint(f"{path} is {change}: it has {size:,} bytes, not {shard.bytes:,}")
                if file_digest(path) != shard.sha256:
                    raise DamagedCheckpoint(f"{path} is altered: its checksum does not match")
            except FileNotFoundError as error:
                raise DamagedCheckpoint(f"{path} is missing") from error
            except OSError as error:
                raise DamagedCheckpoint(f"{path} cannot be read: {error.strerror}") from error

    @cached_property
    def specs(self) -> dict[str, TensorSpec]:
        return {name: TensorSpec(shape, torch.float32) for name, shape in self.manifest.identity.tensors.items()}

    @cached_property
    def _pieces(self) -> dict[str, list[tuple[int, int, SafetensorsFile]]]:
        pieces: dict[str, list[tuple[int, int, SafetensorsFile]]] = {name: [] for name in self.specs}
        for file_name, shard in self.manifest.files.items():
            file = SafetensorsFile(self.folder / file_name)
            for name, (start, stop) in shard.ranges.items():
                pieces[name].append((start, stop, file))
        return {name: sorted(found, key=lambda piece: piece[0]) for name, found in pieces.items()}

    def read(self, name: str, start: int, stop: int, kind: str = WEIGHT) -> torch.Tensor:
        values = scratch_tensor([stop - start], torch.float32)
        pieces = self._pieces[name]
        for first, last, file in pieces[bisect_right(pieces, start, key=lambda piece: piece[1]) :]:
            if first >= stop:
                break
            begin, end = max(start, first), min(stop, last)
            values[begin - start : end - start] = file.read(f"{name}:{kind}", begin - first, end - first)
        return values


def check_coverage(manifest: Manifest) -> None:
    """Refuse to publish a checkpoint whose ranges do not hold each element exactly once."""
    for name, shape in manifest.identity.tensors.items():
        ranges = sorted(shard.ranges[name] for shard in manifest.files.values() if name in shard.ranges)
        if [0, *(stop for _, stop in ranges)] != [*(start for start, _ in ranges), math.prod(shape)]:
            raise RuntimeError(f"the ranks' ranges of {name} do not tile it: {ranges}")
