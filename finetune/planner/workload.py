"""`Workload`: the micro-batches that the data will bring to a rank, both the fullest and the typical ones."""

from functools import cache, cached_property
from typing import NamedTuple

import numpy as np

from finetune.config.schema import TrainSection
from finetune.data.dataset import Dataset
from finetune.data.packing import Packer
from finetune.data.sampler import Sampler
from finetune.planner.model_stats import ModelStats

_TYPICAL_STEPS = 16
_FULLEST_STEPS = 64
# Large steps differ little from each other, so fewer are packed: those that hold this many conversations.
_TYPICAL_CONVERSATIONS = 4096
_FULLEST_CONVERSATIONS = 8192
_EPOCHS_SEARCHED = 10
# A step that splits its pairs over micro-batches runs one more forward pass.
_SPLIT_COST = 1.4


class MicroBatchShape(NamedTuple):
    """The sizes of one micro-batch on one rank, in tokens."""

    tokens: int
    supervised: int
    longest: int
    """The length of its longest sequence."""
    image_tokens: int
    step_tokens: int
    """The tokens in all of the rank's micro-batches of that step."""
    step_images: int
    """The number of images in them."""
    largest_image: int


class Workload:
    """A training dataset, as it is sampled and packed for some number of data-parallel ranks."""

    def __init__(self, stats: ModelStats, dataset: Dataset, train: TrainSection, data_ranks: int) -> None:
        """Find `step_tokens` and `step_images`: the most that one rank can get in a step, in any order of the data."""
        self._stats, self._dataset, self._data_ranks = stats, dataset, data_ranks
        self._sampler = Sampler.of(dataset, train)
        self.total_steps, self.longest = self._sampler.total_steps(train), int(dataset.lengths.max())
        largest = (np.sort(dataset.by_conversation(n))[-train.batch_size :] for n in (dataset.lengths, dataset.images))
        self.step_tokens, self.step_images = (int(min(n.sum(), n.sum() // data_ranks + n[-1])) for n in largest)
        self.typical, self.fullest = cache(self._typical), cache(self._fullest)

    def packer(self, dataset: Dataset, max_tokens: int) -> Packer:
        """Return a packer that knows what attention and the head cost in this model."""
        stats = self._stats
        layers = sum(not block.in_vision_encoder for block in stats.blocks)
        # Causal attention has 7 operations for each pair of tokens and channel, and a frozen weight 4 for a token.
        attention_cost = 7 / 4 * layers * stats.hidden_size / stats.active_weights
        return Packer(dataset, self._data_ranks, max_tokens, attention_cost, stats.head.numel() / stats.active_weights)

    @cached_property
    def largest_image(self) -> int:
        """The tokens of the largest image, among the longest sequences that have one."""
        dataset = self._dataset
        with_images = np.flatnonzero(dataset.images)
        longest = with_images[np.argsort(-dataset.lengths[with_images])[:_FULLEST_STEPS]]
        return max((image.num_tokens for index in longest for image in dataset.tokens(index).images), default=0)

    def bound(self, max_tokens: int) -> MicroBatchShape:
        """Return a shape that no micro-batch exceeds.

        It does not depend on the number of steps, so extending a run changes none of its choices, and no rounding.
        """
        tokens = max(self.longest, min(max_tokens, self.step_tokens))
        image_tokens = min(tokens, self.step_images * self.largest_image)
        of_step = self.step_tokens, self.step_images, self.largest_image
        return MicroBatchShape(tokens, tokens, self.longest, image_tokens, *of_step)

    def _steps_holding(self, conversations: int) -> int:
        return -(-conversations // min(self._sampler.batch_size, self._sampler.conversations))

    @cached_property
    def _fullest_steps(self) -> list[list[int]]:
        """The conversations of those steps of the run that have the most tokens or the longest conversations."""
        dataset, sampler = self._dataset, self._sampler
        lengths = dataset.by_conversation(dataset.lengths)
        epochs = range(min(-(-self.total_steps // sampler.steps_per_epoch), _EPOCHS_SEARCHED))
        steps: set[int] = set()
        count = min(_FULLEST_STEPS, self._steps_holding(_FULLEST_CONVERSATIONS))
        for counts in (lengths, lengths.astype(float) ** 8):
            totals = np.concatenate([sampler.totals(counts, epoch) for epoch in epochs])[: self.total_steps]
            steps.update(np.argsort(-totals)[:count] + 1)
        return [sampler.conversations_of(step) for step in sorted(steps)]

    @cached_property
    def floor(self) -> MicroBatchShape:
        """A shape that some micro-batch of `fullest` reaches with any packing: the text of one long sequence."""
        dataset = self._dataset
        sequences = [index for step in self._fullest_steps for each in step for index in dataset.sequences_of(each)]
        longest = int(dataset.lengths[sequences].max())
        return MicroBatchShape(longest, 0, longest, 0, longest, 0, 0)

    def _fullest(self, max_tokens: int) -> list[MicroBatchShape]:
        """Return the micro-batches of the fullest steps."""
        dataset, packer, shapes = self._dataset, self.packer(self._dataset, max_tokens), []
        for step in self._fullest_steps:
            for of_rank in zip(*packer.assign(step), strict=True):
                every = [index for own in of_rank for index in own]
                of_step = int(dataset.lengths[every].sum()), int(dataset.images[every].sum()), self.largest_image
                for own in of_rank:
                    tokens, supervised = sum(map(dataset.lengths.item, own)), sum(map(dataset.supervised.item, own))
                    image_tokens = min(sum(map(dataset.images.item, own)) * self.largest_image, tokens - supervised)
                    longest = max(map(dataset.lengths.item, own), default=0)
                    shapes.append(MicroBatchShape(tokens, supervised, longest, image_tokens, *of_step))
        return shapes

    def _typical(self, max_tokens: int) -> tuple[float, float]:
        """Return the number of micro-batches in an average step, and the sum of their slowest ranks' costs."""
        packer = self.packer(self._dataset, max_tokens)
        steps = range(1, min(_TYPICAL_STEPS, self._steps_holding(_TYPICAL_CONVERSATIONS)) + 1)
        costs: list[float] = []
        for step in map(self._sampler.conversations_of, steps):
            factor = _SPLIT_COST if packer.splits_pairs(step) else 1
            costs += (max(sum(map(packer.cost, own)) for own in by_rank) * factor for by_rank in packer.assign(step))
        return len(costs) / len(steps), sum(costs) / len(steps)
