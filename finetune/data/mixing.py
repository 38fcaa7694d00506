"""Which rows are held out, and how often the others are taken. Stored runs depend on these choices."""

import numpy as np

from finetune.data.corpus import Pool
from finetune.errors import UserError

# `Order` seeds its streams with the epoch. These are far beyond any.
_HOLD_OUT_STREAM, _WEIGHT_STREAM = 2**32 - 1, 2**32 - 2


def hold_out(pool: Pool, fraction: float, seed: int) -> tuple[np.ndarray, np.ndarray]:
    """The rows to train on, and the others. Copies of a row stay on one side, as far as the count allows."""
    if len(pool) < 2:
        raise UserError("data.eval_fraction needs two rows or more, and there is one. Remove the setting.")
    count = min(max(round(fraction * len(pool)), 1), len(pool) - 1)
    distinct, kind_of_row = np.unique(pool.digests, return_inverse=True)
    turn_of_kind = np.random.RandomState([seed, _HOLD_OUT_STREAM]).permutation(len(distinct))
    shuffled = np.argsort(turn_of_kind[kind_of_row], kind="stable")
    return np.sort(shuffled[count:]), np.sort(shuffled[:count])


def weighted(pool: Pool, rows: np.ndarray, seed: int) -> np.ndarray:
    """All the rows, then their repeats. A weight of 2.5 takes each row twice, and a seeded half of them once more."""
    times = np.zeros(len(rows), dtype=np.int64)
    for index, part in enumerate(pool.parts):
        own = np.flatnonzero(pool.part_of_row[rows] == index)
        whole, more = divmod(max(round(part.weight * len(own)), 1), max(len(own), 1))
        times[own] = whole
        if more:
            times[np.random.RandomState([seed, _WEIGHT_STREAM, index]).permutation(own)[:more]] += 1
    return np.concatenate([rows[times > copy] for copy in range(times.max())])
