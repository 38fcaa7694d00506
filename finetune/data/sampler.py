"""The sampler, which says what conversations each step trains on."""

import math
from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from finetune.config.schema import TrainSection
from finetune.data.dataset import Dataset


@dataclass(frozen=True)
class Sampler:
    """Shuffles each epoch anew. It has no state, so a run resumes at any step and on any number of ranks."""

    conversations: int
    batch_size: int
    seed: int
    updates: int = 1
    """The number of steps in a row that have the same conversations, because they share one rollout."""

    @classmethod
    def of(cls, dataset: Dataset, train: TrainSection, updates: int = 1) -> "Sampler":
        """Return the sampler that a recipe asks for."""
        return cls(len(dataset), train.batch_size, train.seed, updates)

    @property
    def steps_per_epoch(self) -> int:
        """The steps in an epoch. The last may be short: no row is dropped or repeated to fill it."""
        return -(-self.conversations // self.batch_size) * self.updates

    def total_steps(self, train: TrainSection) -> int:
        """Return the length of the run, which the recipe gives in steps or in epochs."""
        # Without the rounding, 1.1 epochs of 10 steps would be 12.
        return train.steps or math.ceil(round(train.epochs * self.steps_per_epoch, 6))

    def position_after(self, steps: int) -> tuple[int, int]:
        """Return how many whole epochs, and how many conversations of the next, that many steps consume."""
        epoch, steps_into_epoch = divmod(steps, self.steps_per_epoch)
        return epoch, steps_into_epoch // self.updates * self.batch_size

    def totals(self, counts: np.ndarray, epoch: int) -> np.ndarray:
        """Sum `counts`, [conversations], over each step of an epoch."""
        shuffled = counts[_shuffled(self.conversations, self.seed, epoch)]
        return np.add.reduceat(shuffled, np.arange(0, self.conversations, self.batch_size)).repeat(self.updates)

    def conversations_of(self, step: int) -> list[int]:
        """Return the indices of the conversations in a step. Steps count from 1."""
        epoch, start = self.position_after(step - 1)
        return _shuffled(self.conversations, self.seed, epoch)[start : start + self.batch_size].tolist()


@lru_cache(maxsize=2)
def _shuffled(count: int, seed: int, epoch: int) -> np.ndarray:
    # Unlike `default_rng`, `RandomState` gives the same stream in every NumPy release, which a resume relies on.
    return np.random.RandomState([seed, epoch]).permutation(count)
