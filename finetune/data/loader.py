"""This rank's batches for each step, prepared ahead on another thread."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import Literal, TypeVar

import numpy as np
import torch

from finetune.chat.images import ImageInput
from finetune.data.batch import MicroBatch, collate, with_dummy_image
from finetune.data.packing import Packer

T = TypeVar("T")


Tower = Literal["outside", "shared", "in_every_step", "in_every_pass"]
"""When a rank without an image runs a blank one. Vision weights in the engine are `shared`: they are gathered from
all ranks, so if one runs them, all must. Trained ones need a gradient, if only of zero, `in_every_step`, and if
nothing else is trained, `in_every_pass`."""


@dataclass(frozen=True)
class GlobalBatch:
    batches: list[MicroBatch]
    """As many on every rank. The other fields are the same on all."""
    conversations: Sequence[int]
    tokens: int
    supervised: torch.Tensor
    """[conversations, 2]: the tokens with loss on each side. Without pairs, the second side has none."""
    splits_pairs: bool


@dataclass(frozen=True)
class DataLoader:
    """Every rank works out the whole plan of a step, so none needs to ask what the others will run."""

    packer: Packer
    images: ImageInput | None
    rank: int
    tower: Tower

    def load(self, conversations: Sequence[int]) -> GlobalBatch:
        dataset, passes = self.packer.dataset, self.packer.passes(conversations)
        owner = {i: 2 * n + int(dataset.sides[i]) for n, c in enumerate(conversations) for i in dataset.sequences_of(c)}
        runs_tower = [self.tower != "outside" and any(dataset.images[own].any() for own in ranks) for ranks in passes]
        runs_tower[0] |= self.tower == "in_every_step" and not any(runs_tower)
        batches = []
        for ranks, needed in zip(passes, runs_tower, strict=True):
            own = ranks[self.rank]
            sample_ids = torch.from_numpy(
                np.repeat(np.array([owner[index] for index in own], int), dataset.supervised[own])
            )
            batch = replace(collate([dataset.tokens(index) for index in own], self.images), sample_ids=sample_ids)
            batches.append(with_dummy_image(batch, self.images) if needed or self.tower == "in_every_pass" else batch)
        supervised = np.bincount(list(owner.values()), dataset.supervised[list(owner)], 2 * len(conversations))
        tokens, splits = int(dataset.lengths[list(owner)].sum()), self.packer.splits_pairs(conversations)
        return GlobalBatch(batches, conversations, tokens, torch.from_numpy(supervised).view(-1, 2), splits)


def prefetch(load: Callable[[Sequence[int]], T], steps: Iterable[Sequence[int]]) -> Iterator[T]:
    """`load` for each step, each begun while the one before is in use."""
    with ThreadPoolExecutor(max_workers=1) as thread:
        current = None
        for conversations in steps:
            upcoming = thread.submit(load, conversations)
            if current:
                yield current.result()
            current = upcoming
        if current:
            yield current.result()
