"""Packed tensors for one forward pass on one rank."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch

from finetune.chat.images import ImageInput
from finetune.chat.messages import NO_LOSS, Tokens

# What a rank with nothing to do runs, so that it still takes part in every collective.
_IDLE = Tokens(input_ids=[0], labels=[NO_LOSS])


@dataclass(frozen=True)
class Batch:
    """Sequences laid end to end, with no padding."""

    input_ids: torch.Tensor
    positions: torch.Tensor
    lengths: list[int]
    """Of each sequence. They stay on the host, where attention is split by them."""
    predicting: torch.Tensor
    """The places whose next token is supervised."""
    targets: torch.Tensor
    pixels: torch.Tensor | None = None
    image_places: torch.Tensor | None = None
    """The places that image vectors take. Empty when `pixels` is only a stand-in."""

    def to(self, device: torch.device) -> "Batch":
        tensors = {name: value for name, value in vars(self).items() if isinstance(value, torch.Tensor)}
        return replace(self, **{name: value.to(device, non_blocking=True) for name, value in tensors.items()})  # type: ignore[arg-type]


def collate(sequences: Sequence[Tokens], images: ImageInput | None, *, stand_in_image: bool = False) -> Batch:
    """With `stand_in_image`, a batch without images gets a blank one, which goes through the tower and no further."""
    ids, labels, positions, pixels = [], [], [], []
    image_places: list[int] = []
    offset = 0
    for tokens in sequences or [_IDLE]:
        origins = np.arange(len(tokens.input_ids))
        if images and tokens.image:
            origins = images.origins(len(tokens.input_ids), tokens.image_at)
            pixels.append(images.pixels(tokens.image))
            image_places += range(offset + tokens.image_at, offset + tokens.image_at + images.vectors)
        ids.append(np.array(tokens.input_ids)[origins])
        labels.append(np.append(np.array(tokens.labels)[origins][1:], NO_LOSS))
        positions.append(origins)
        offset += len(origins)
    if images and stand_in_image and not pixels:
        pixels.append(np.zeros((3, images.size, images.size), dtype=np.float32))
    next_labels = np.concatenate(labels)
    predicting = np.flatnonzero(next_labels != NO_LOSS)
    return Batch(
        input_ids=torch.from_numpy(np.concatenate(ids)),
        positions=torch.from_numpy(np.concatenate(positions)),
        lengths=[len(origins) for origins in positions],
        predicting=torch.from_numpy(predicting),
        targets=torch.from_numpy(next_labels[predicting]),
        pixels=torch.from_numpy(np.stack(pixels)) if pixels else None,
        image_places=torch.tensor(image_places, dtype=torch.int64) if pixels else None,
    )
