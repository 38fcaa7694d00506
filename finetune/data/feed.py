"""This rank's batches for each step, prepared ahead on another thread."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import TypeVar

from finetune.chat.image_inputs import ImageInput
from finetune.data.batches import Batch, collate, with_stand_in
from finetune.data.packing import Packer

T = TypeVar("T")


@dataclass(frozen=True)
class StepData:
    batches: list[Batch]
    """As many on every rank."""
    tokens: int
    supervised: int
    """Both counts are over all ranks."""


@dataclass(frozen=True)
class Feed:
    """Every rank works out the whole plan of a step, so none needs to ask what the others will run."""

    packer: Packer
    images: ImageInput | None
    rank: int
    shares_tower: bool
    """Set when the engine holds vision weights. They are gathered from all ranks, so if one runs them, all must."""
    always_run_tower: bool
    """Set when vision weights are trained: they get a gradient, if only of zero, in every step."""
    tower_in_every_pass: bool
    """Set when nothing else is trained: a pass without it would have no gradient at all."""

    def load(self, conversations: Sequence[int]) -> StepData:
        corpus = self.packer.corpus
        sequences = corpus.sequences_of(conversations)
        passes = self.packer.passes(sequences)
        runs_tower = [self.shares_tower and any(corpus.images[own].any() for own in ranks) for ranks in passes]
        runs_tower = [needed or self.tower_in_every_pass for needed in runs_tower]
        runs_tower[0] |= self.always_run_tower and not any(runs_tower)
        batches = []
        for ranks, needed in zip(passes, runs_tower, strict=True):
            batch = collate([corpus.tokens(index) for index in ranks[self.rank]], self.images)
            batches.append(with_stand_in(batch, self.images) if needed else batch)
        return StepData(batches, int(corpus.lengths[sequences].sum()), int(corpus.supervised[sequences].sum()))


def ahead(load: Callable[[Sequence[int]], T], steps: Iterable[Sequence[int]]) -> Iterator[T]:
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
