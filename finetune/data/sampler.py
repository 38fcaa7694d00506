"""Which conversations a step takes. Nothing but their number, the batch size, the seed and the step decides."""

from dataclasses import dataclass
from functools import lru_cache

import numpy as np


@dataclass(frozen=True)
class Sampler:
    conversations: int
    batch_size: int
    seed: int

    @property
    def steps_per_epoch(self) -> int:
        """An epoch's last step may be short: no row is dropped or repeated to fill it."""
        return -(-self.conversations // self.batch_size)

    def place_after(self, steps: int) -> tuple[int, int]:
        """How many whole epochs, and how many conversations of the next, that many steps take."""
        epoch, steps_into_epoch = divmod(steps, self.steps_per_epoch)
        return epoch, steps_into_epoch * self.batch_size

    def totals(self, counts: np.ndarray, epoch: int) -> np.ndarray:
        """For each step of an epoch, the sum of its conversations' counts."""
        shuffled = counts[_shuffled(self.conversations, self.seed, epoch)]
        return np.add.reduceat(shuffled, np.arange(0, self.conversations, self.batch_size))

    def conversations_of(self, step: int) -> list[int]:
        """Steps count from 1."""
        epoch, start = self.place_after(step - 1)
        return _shuffled(self.conversations, self.seed, epoch)[start : start + self.batch_size].tolist()


@lru_cache(maxsize=2)
def _shuffled(count: int, seed: int, epoch: int) -> np.ndarray:
    # Unlike `default_rng`, `RandomState` gives the same stream in every NumPy release, which a resume relies on.
    return np.random.RandomState([seed, epoch]).permutation(count)
