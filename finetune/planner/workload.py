"""How the data comes to a rank: the fullest pass, and the passes of a typical step."""

from dataclasses import dataclass
from functools import cache, cached_property

import numpy as np

from finetune.data.corpus import Corpus
from finetune.data.packing import Packer
from finetune.planner.anatomy import Anatomy

_TYPICAL_STEPS = 16
_FULLEST_STEPS = 64
_EPOCHS_SEARCHED = 10
# A step that splits its pairs runs forwards once more.
_SPLIT_COST = 1.4


@dataclass(frozen=True)
class Load:
    """One pass on one rank."""

    tokens: int
    supervised: int
    longest: int
    image_tokens: int
    step_tokens: int
    step_images: int
    """These two are of all the rank's passes in the step."""
    largest_image: int
    """In tokens."""


class Workload:
    def __init__(self, anatomy: Anatomy, ranks: int) -> None:
        self._anatomy, self._ranks = anatomy, ranks
        self._corpus, self._order = anatomy.outline.data.train, anatomy.outline.order
        self.longest = int(self._corpus.lengths.max())
        self.typical = cache(self._typical)

    def packer(self, corpus: Corpus, budget: int) -> Packer:
        anatomy = self._anatomy
        layers = sum(not block.in_tower for block in anatomy.blocks)
        # Causal attention has 7 operations for each pair of tokens and channel, and a frozen weight 4 for a token.
        pair_cost = 7 / 4 * layers * anatomy.width / anatomy.work
        return Packer(corpus, self._ranks, budget, pair_cost, anatomy.head.numel() / anatomy.work)

    @cached_property
    def image_tokens(self) -> int:
        """Of the largest image, among the longest sequences that have one."""
        corpus = self._corpus
        pictured = np.flatnonzero(corpus.images)
        longest = pictured[np.argsort(-corpus.lengths[pictured])[:_FULLEST_STEPS]]
        return max((image.vectors for index in longest for image in corpus.tokens(index).images), default=0)

    @cached_property
    def most_in_a_step(self) -> tuple[int, int]:
        """Tokens and images on one rank, in whatever order the conversations come."""
        corpus, count = self._corpus, self._order.batch_size
        tokens, images = (np.sort(corpus.by_conversation(each))[-count:] for each in (corpus.lengths, corpus.images))
        most = [min(each.sum(), each.sum() // self._ranks + each[-1]) for each in (tokens, images)]
        return int(most[0]), int(most[1])

    def bound(self, budget: int) -> Load:
        """Whatever the number of steps, so that raising it changes no choice, and so no rounding."""
        step_tokens, images = self.most_in_a_step
        tokens = max(self.longest, min(budget, step_tokens))
        return Load(
            tokens,
            tokens,
            self.longest,
            min(tokens, images * self.image_tokens),
            step_tokens,
            images,
            self.image_tokens,
        )

    def fullest(self, budget: int) -> list[Load]:
        """The passes of those steps of this run that have the most tokens, or the longest conversations."""
        corpus, order, last = self._corpus, self._order, self._anatomy.outline.total_steps
        lengths = corpus.by_conversation(corpus.lengths)
        epochs = range(min(-(-last // order.steps_per_epoch), _EPOCHS_SEARCHED))
        steps: set[int] = set()
        for counts in (lengths, lengths.astype(float) ** 8):
            totals = np.concatenate([order.totals(counts, epoch) for epoch in epochs])[:last]
            steps.update(np.argsort(-totals)[:_FULLEST_STEPS] + 1)
        packer, loads = self.packer(corpus, budget), []
        for step in sorted(steps):
            for passes in zip(*packer.passes(order.conversations_of(step)), strict=True):
                every = [index for own in passes for index in own]
                step_counts = int(corpus.lengths[every].sum()), int(corpus.images[every].sum())
                for own in passes:
                    tokens, supervised = int(corpus.lengths[own].sum()), int(corpus.supervised[own].sum())
                    image_tokens = min(int(corpus.images[own].sum()) * self.image_tokens, tokens - supervised)
                    longest = int(corpus.lengths[own].max(initial=0))
                    loads.append(Load(tokens, supervised, longest, image_tokens, *step_counts, self.image_tokens))
        return loads

    def _typical(self, budget: int) -> tuple[float, float]:
        """The passes of an average step, and the sum of their slowest ranks' costs."""
        packer, steps = self.packer(self._corpus, budget), range(1, _TYPICAL_STEPS + 1)
        costs = [
            max(sum(map(packer.cost, own)) for own in one_pass) * (_SPLIT_COST if packer.splits_pairs(step) else 1)
            for step in map(self._order.conversations_of, steps)
            for one_pass in packer.passes(step)
        ]
        return len(costs) / len(steps), sum(costs) / len(steps)
