"""Packed tensors for one forward pass on one rank."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np
import torch

from finetune.chat.images import ImageInput, Pixels
from finetune.chat.messages import IGNORE_INDEX, Tokens
from finetune.distributed.transfers import all_to_device, to_device
from finetune.models.kv_cache import KVCache

# What a rank with nothing to do runs, so that it still takes part in every collective.
_IDLE = Tokens(input_ids=[0], labels=[IGNORE_INDEX])


class PackedSequences(NamedTuple):
    """What attention must know of the sequences that share a forward pass."""

    lengths: Sequence[int]
    cu_seqlens: torch.Tensor | None = None
    """Their offsets, on the device. Without them, attention runs one sequence at a time."""
    kv_caches: Sequence[KVCache] = ()


@dataclass(frozen=True)
class MicroBatch:
    """Sequences laid end to end, with no padding."""

    input_ids: torch.Tensor
    position_ids: torch.Tensor
    """[axes, tokens]. Only the later vision models have more than one axis."""
    lengths: list[int]
    """Of each sequence. They stay on the host, where attention is split by them."""
    logits_to_keep: torch.Tensor
    """The places whose next token is supervised."""
    targets: torch.Tensor
    cu_seqlens: torch.Tensor | None = None
    """int32, [sequences + 1]: the offset of each sequence, and then the total. Only varlen attention has it."""
    sample_ids: torch.Tensor | None = None
    """In a step, each target's index into the flattened [conversations, sides]."""
    inputs_embeds: torch.Tensor | None = None
    """The ids' vectors, when the embedding is outside the model."""
    pixel_values: torch.Tensor | None = None
    """Or, when the tower is outside the model, what it makes of them."""
    pixel_rows: Sequence[int] = ()
    """Of each image."""
    image_grid_thw: torch.Tensor | None = None
    """[images, 3]. They stay on the host, where the vision encoder's shapes are computed from them."""
    image_positions: torch.Tensor | None = None
    """The places that image vectors take. Empty when `pixels` is only a stand-in."""
    slots: Sequence[int] = ()
    """In generation, where each sequence's past is kept."""
    kv_caches: Sequence[KVCache] = ()
    """What `Slots` found there. A sequence that has seen anything is a single token."""

    @property
    def sequences(self) -> PackedSequences:
        """The batch as attention sees it."""
        return PackedSequences(self.lengths, self.cu_seqlens, self.kv_caches)

    def with_cu_seqlens(self) -> "MicroBatch":
        """Return the batch with the offsets of its sequences, on the device that holds its ids."""
        offsets = torch.tensor([0, *accumulate(self.lengths)], dtype=torch.int32)
        return replace(self, cu_seqlens=to_device(offsets, self.input_ids.device))

    def to(self, device: torch.device) -> "MicroBatch":
        """Return the batch with its tensors on `device`. The host does not wait for the copies."""
        tensors = {name: value for name, value in vars(self).items() if isinstance(value, torch.Tensor)}
        tensors.pop("image_grid_thw", None)
        moved: dict[str, Any] = all_to_device(tensors, torch.device(device))
        return replace(self, **moved)


class Slots(dict[int, KVCache]):
    def attach(self, batch: MicroBatch) -> MicroBatch:
        """A sequence that begins at position 0 takes its slot over."""
        for slot, start in zip(batch.slots, accumulate(batch.lengths, initial=0), strict=False):
            if batch.position_ids[0, start] == 0:
                self[slot] = KVCache()
        return replace(batch, kv_caches=[self[slot] for slot in batch.slots])


def collate(sequences: Sequence[Tokens], images: ImageInput | None) -> MicroBatch:
    ids, labels, positions, pixels = [], [], [], []
    image_positions: list[int] = []
    offset, axes, margin = (0, images.axes, images.margin) if images else (0, 1, 0)
    for tokens in sequences or [_IDLE]:
        repeats = np.ones(len(tokens.input_ids), dtype=np.int64)
        for image in tokens.images:
            repeats[image.at] = image.vectors
            start = offset + repeats[: image.at].sum()
            image_positions += range(start - margin, start + image.vectors + margin)
        own = [images.pixels(image.path) for image in tokens.images] if images else []
        ids.append(np.repeat(tokens.input_ids, repeats))
        labels.append(np.append(np.repeat(tokens.labels, repeats)[1:], IGNORE_INDEX))
        positions.append(_positions(tokens, own, axes))
        pixels += own
        offset += tokens.length
    next_labels = np.concatenate(labels)
    logits_to_keep = np.flatnonzero(next_labels != IGNORE_INDEX)
    batch = MicroBatch(
        input_ids=torch.from_numpy(np.concatenate(ids)),
        position_ids=torch.from_numpy(np.concatenate(positions, axis=1)),
        lengths=list(map(len, ids)),
        logits_to_keep=torch.from_numpy(logits_to_keep),
        targets=torch.from_numpy(next_labels[logits_to_keep]),
    )
    return _with_images(batch, pixels, image_positions) if pixels else batch


def with_dummy_image(batch: MicroBatch, images: ImageInput | None) -> MicroBatch:
    """A batch without images gets a blank one, which goes through the tower and no further."""
    return _with_images(batch, [images.pixels(None)], []) if images and batch.pixel_values is None else batch


def _with_images(batch: MicroBatch, pixels: Sequence[Pixels], image_positions: list[int]) -> MicroBatch:
    return replace(
        batch,
        pixel_values=torch.from_numpy(np.concatenate([each.values for each in pixels])),
        pixel_rows=[len(each.values) for each in pixels],
        image_grid_thw=torch.tensor([each.grid for each in pixels]),
        image_positions=torch.tensor(image_positions, dtype=torch.int64),
    )


def _positions(tokens: Tokens, pixels: Sequence[Pixels], axes: int) -> np.ndarray:
    """Text counts on along every axis. After an image it goes on from the image's largest position."""
    pieces, done, position = [], 0, 0
    for image, found in zip(tokens.images, pixels, strict=True):
        pieces.append(np.tile(position + np.arange(image.at - done), (axes, 1)))
        pieces.append(position + image.at - done + found.positions)
        done, position = image.at + 1, pieces[-1].max() + 1
    return np.concatenate([*pieces, np.tile(position + np.arange(len(tokens.input_ids) - done), (axes, 1))], axis=1)
