"""Writes and reads a checkpoint's tensor files, which are called shards.

Each rank writes the ranges that it holds of the flattened tensors. A reader asks for any range, and gets it from
whichever shards overlap it. That is how a run resumes on another number of ranks, or at another ZeRO stage.
"""

import math
from bisect import bisect_right
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Self

import torch

from finetune.checkpoint.manifest import DamagedCheckpoint, Manifest, Shard
from finetune.distributed.zero.slices import KINDS, WEIGHT, TensorRange
from finetune.storage.digests import file_digest
from finetune.storage.tensors import SafetensorsFile, TensorSpec, scratch_tensor, write_safetensors


def shard_name(rank: int) -> str:
    """Return the name of a rank's file, such as `rank-00003.safetensors`."""
    return f"rank-{rank:05}.safetensors"


def write_shard(path: Path, ranges: Sequence[TensorRange], tensors: Iterable[torch.Tensor]) -> Shard:
    """Write one rank's file, and return its record for the manifest.

    For each range in turn, `tensors` yields a flat fp32 tensor of each of `KINDS`: the weight and AdamW's two moments.
    """
    held = {part.name: (part.start, part.stop) for part in ranges}
    specs = {f"{r.name}:{kind}": TensorSpec((r.stop - r.start,), torch.float32) for r in ranges for kind in KINDS}
    sha256 = write_safetensors(path, specs, tensors)
    return Shard(bytes=path.stat().st_size, sha256=sha256, ranges=held)


@dataclass(frozen=True)
class Checkpoint:
    """One saved checkpoint, opened for reading. It is also a `TensorSource` of the trained weights."""

    folder: Path
    manifest: Manifest

    @classmethod
    def open(cls, folder: Path) -> "Checkpoint":
        """Read the manifest in a folder. The shards are not checked until `verify` is called."""
        return cls(folder, Manifest.read(folder))

    def verify(self, rank: int = 0, ranks: int = 1) -> Self:
        """Check the sizes and checksums of this rank's share of the files, and return the checkpoint."""
        for name, shard in sorted(self.manifest.files.items())[rank::ranks]:
            path = self.folder / name
            try:
                if (size := path.stat().st_size) != shard.bytes:
                    change = "truncated" if size < shard.bytes else "altered"
                    raise DamagedCheckpoint(f"{path} is {change}: it has {size:,} bytes, not {shard.bytes:,}")
                if file_digest(path) != shard.sha256:
                    raise DamagedCheckpoint(f"{path} is altered: its checksum does not match")
            except FileNotFoundError as error:
                raise DamagedCheckpoint(f"{path} is missing") from error
            except OSError as error:
                raise DamagedCheckpoint(f"{path} cannot be read: {error.strerror}") from error
        return self

    @cached_property
    def specs(self) -> dict[str, TensorSpec]:
        """The shape and dtype of each trained tensor."""
        return {name: TensorSpec(shape, torch.float32) for name, shape in self.manifest.identity.tensors.items()}

    @cached_property
    def _pieces(self) -> dict[str, list[tuple[int, int, SafetensorsFile]]]:
        """The start, the stop and the file of each stored range of each tensor, in ascending order."""
        pieces: dict[str, list[tuple[int, int, SafetensorsFile]]] = {name: [] for name in self.specs}
        for file_name, shard in self.manifest.files.items():
            file = SafetensorsFile(self.folder / file_name)
            for name, (start, stop) in shard.ranges.items():
                pieces[name].append((start, stop, file))
        return {name: sorted(found, key=lambda piece: piece[0]) for name, found in pieces.items()}

    def read(self, name: str, start: int, stop: int, kind: str = WEIGHT) -> torch.Tensor:
        """Return a range of a flattened tensor, [stop - start] in fp32. `kind` is the weight or an AdamW moment."""
        values = scratch_tensor([stop - start], torch.float32)
        pieces = self._pieces[name]
        for first, last, file in pieces[bisect_right(pieces, start, key=lambda piece: piece[1]) :]:
            if first >= stop:
                break
            begin, end = max(start, first), min(stop, last)
            values[begin - start : end - start] = file.read(f"{name}:{kind}", begin - first, end - first)
        return values


def check_coverage(manifest: Manifest) -> None:
    """Raise unless the shards hold each element of each trained tensor exactly once. A failure is a bug."""
    for name, shape in manifest.identity.tensors.items():
        ranges = sorted(shard.ranges[name] for shard in manifest.files.values() if name in shard.ranges)
        if [0, *(stop for _, stop in ranges)] != [*(start for start, _ in ranges), math.prod(shape)]:
            raise RuntimeError(f"the ranks' ranges of {name} do not cover it exactly once: {ranges}")
