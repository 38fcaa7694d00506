"""This rank's batches for each step, prepared ahead on another thread."""

from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

from finetune.chat.image_inputs import ImageInput
from finetune.data.batches import Batch, collate
from finetune.data.corpus import Corpus
from finetune.data.packing import plan_passes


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

    corpus: Corpus
    images: ImageInput | None
    rank: int
    ranks: int
    budget: int
    """The most tokens in one pass."""
    always_run_tower: bool = False
    """Set when vision weights are trained: they get a gradient, if only of zero, in every step."""

    def load(self, conversations: Sequence[int]) -> StepData:
        corpus = self.corpus
        sequences = corpus.sequences_of(conversations)
        passes = plan_passes({index: int(corpus.lengths[index]) for index in sequences}, self.ranks, self.budget)
        # If one rank runs the tower, all must: its weights are gathered from all of them.
        runs_tower = [any(corpus.images[own].any() for own in ranks) for ranks in passes]
        runs_tower[0] |= self.always_run_tower and not any(runs_tower)
        batches = [
            collate([corpus.tokens(index) for index in ranks[self.rank]], self.images, stand_in_image=needed)
            for ranks, needed in zip(passes, runs_tower, strict=True)
        ]
        return StepData(batches, int(corpus.lengths[sequences].sum()), int(corpus.supervised[sequences].sum()))

    def ahead(self, steps: Iterable[Sequence[int]]) -> Iterator[StepData]:
        """`load` for each step, each begun while the one before is in use."""
        with ThreadPoolExecutor(max_workers=1) as thread:
            current = None
            for conversations in steps:
                upcoming = thread.submit(self.load, conversations)
                if current:
                    yield current.result()
                current = upcoming
            if current:
                yield current.result()
