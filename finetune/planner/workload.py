"""How the data comes to a rank: the fullest pass, and the passes of a typical step."""

from dataclasses import dataclass
from functools import cache, cached_property

import numpy as np

from finetune.data.dataset import Dataset
from finetune.data.packing import Packer
from finetune.planner.model_stats import ModelStats

_TYPICAL_STEPS = 16
_FULLEST_STEPS = 64
_EPOCHS_SEARCHED = 10
# A step that splits its pairs runs forwards once more.
_SPLIT_COST = 1.4


@dataclass(frozen=True)
class MicroBatchShape:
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
    def __init__(self, stats: ModelStats, ranks: int) -> None:
        self._stats, self._ranks = stats, ranks
        self._dataset, self._order = stats.outline.data.train, stats.outline.order
        self.longest = int(self._dataset.lengths.max())
        self.typical = cache(self._typical)

    def packer(self, dataset: Dataset, max_tokens: int) -> Packer:
        stats = self._stats
        layers = sum(not block.in_vision_encoder for block in stats.blocks)
        # Causal attention has 7 operations for each pair of tokens and channel, and a frozen weight 4 for a token.
        pair_cost = 7 / 4 * layers * stats.width / stats.work
        return Packer(dataset, self._ranks, max_tokens, pair_cost, stats.head.numel() / stats.work)

    @cached_property
    def image_tokens(self) -> int:
        """Of the largest image, among the longest sequences that have one."""
        dataset = self._dataset
        pictured = np.flatnonzero(dataset.images)
        longest = pictured[np.argsort(-dataset.lengths[pictured])[:_FULLEST_STEPS]]
        return max((image.vectors for index in longest for image in dataset.tokens(index).images), default=0)

    @cached_property
    def most_in_a_step(self) -> tuple[int, int]:
        """Tokens and images on one rank, in whatever order the conversations come."""
        dataset, count = self._dataset, self._order.batch_size
        tokens, images = (np.sort(dataset.by_conversation(each))[-count:] for each in (dataset.lengths, dataset.images))
        most = [min(each.sum(), each.sum() // self._ranks + each[-1]) for each in (tokens, images)]
        return int(most[0]), int(most[1])

    def bound(self, max_tokens: int) -> MicroBatchShape:
        """Whatever the number of steps, so that raising it changes no choice, and so no rounding."""
        step_tokens, images = self.most_in_a_step
        tokens = max(self.longest, min(max_tokens, step_tokens))
        return MicroBatchShape(
            tokens,
            tokens,
            self.longest,
            min(tokens, images * self.image_tokens),
            step_tokens,
            images,
            self.image_tokens,
        )

    def fullest(self, max_tokens: int) -> list[MicroBatchShape]:
        """The passes of those steps of this run that have the most tokens, or the longest conversations."""
        dataset, order, last = self._dataset, self._order, self._stats.outline.total_steps
        lengths = dataset.by_conversation(dataset.lengths)
        epochs = range(min(-(-last // order.steps_per_epoch), _EPOCHS_SEARCHED))
        steps: set[int] = set()
        for counts in (lengths, lengths.astype(float) ** 8):
            totals = np.concatenate([order.totals(counts, epoch) for epoch in epochs])[:last]
            steps.update(np.argsort(-totals)[:_FULLEST_STEPS] + 1)
        packer, shapes = self.packer(dataset, max_tokens), []
        for step in sorted(steps):
            for passes in zip(*packer.passes(order.conversations_of(step)), strict=True):
                every = [index for own in passes for index in own]
                step_counts = int(dataset.lengths[every].sum()), int(dataset.images[every].sum())
                for own in passes:
                    tokens, supervised = int(dataset.lengths[own].sum()), int(dataset.supervised[own].sum())
                    image_tokens = min(int(dataset.images[own].sum()) * self.image_tokens, tokens - supervised)
                    longest = int(dataset.lengths[own].max(initial=0))
                    shapes.append(
                        MicroBatchShape(tokens, supervised, longest, image_tokens, *step_counts, self.image_tokens)
                    )
        return shapes

    def _typical(self, max_tokens: int) -> tuple[float, float]:
        """The passes of an average step, and the sum of their slowest ranks' costs."""
        packer, steps = self.packer(self._dataset, max_tokens), range(1, _TYPICAL_STEPS + 1)
        costs = [
            max(sum(map(packer.cost, own)) for own in one_pass) * (_SPLIT_COST if packer.splits_pairs(step) else 1)
            for step in map(self._order.conversations_of, steps)
            for one_pass in packer.passes(step)
        ]
        return len(costs) / len(steps), sum(costs) / len(steps)
