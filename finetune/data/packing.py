"""Spreading one step's sequences over ranks and forward passes."""

import heapq
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import product

from finetune.data.dataset import Dataset

RankAssignment = list[list[int]]
"""The sequences that each rank runs at the same time. A rank's list may be empty."""
_TRADED = 12


@dataclass(frozen=True)
class Packer:
    dataset: Dataset
    ranks: int
    max_tokens: int
    """The most tokens in one pass on one rank."""
    pair_cost: float
    supervised_cost: float
    """Of attention between two tokens and of the head for one, where a token's way through the blocks is 1."""

    def cost(self, sequence: int) -> float:
        length, supervised = int(self.dataset.lengths[sequence]), int(self.dataset.supervised[sequence])
        return length + self.pair_cost * length**2 + self.supervised_cost * supervised

    def splits_pairs(self, conversations: Sequence[int]) -> bool:
        """A pair's loss needs both its sides, so they share a pass, unless a pair is too long for that."""
        dataset = self.dataset
        return dataset.has_pairs and any(
            dataset.lengths[dataset.sequences_of(c)].sum() > self.max_tokens for c in conversations
        )

    def passes(self, conversations: Sequence[int]) -> list[RankAssignment]:
        groups = [self.dataset.sequences_of(conversation) for conversation in conversations]
        if self.dataset.has_pairs and not self.splits_pairs(conversations):
            units = {group[0]: list(group) for group in groups}
        else:
            units = {index: [index] for group in groups for index in group}
        lengths = {key: int(self.dataset.lengths[unit].sum()) for key, unit in units.items()}
        costs = {key: sum(map(self.cost, unit)) for key, unit in units.items()}
        plan = pack_micro_batches(lengths, self.ranks, self.max_tokens, costs)
        return [[[index for key in own for index in units[key]] for own in one_pass] for one_pass in plan]


def pack_micro_batches(
    lengths: Mapping[int, int], ranks: int, max_tokens: int, costs: Mapping[int, float]
) -> list[RankAssignment]:
    """Few passes of even cost, with at most `max_tokens` tokens on a rank. A longer sequence runs alone.

    Every pass may gather all the weights again, and lasts as long as its slowest rank.
    """
    passes = -(-sum(min(length, max_tokens) for length in lengths.values()) // (max_tokens * ranks))
    while (bins := _spread(lengths, costs, passes * ranks, max_tokens)) is None:
        passes += 1 + passes // 16
    plan = [bins[start : start + ranks] for start in range(0, len(bins), ranks) if bins[start]]
    for one_pass in plan:
        while _trade(one_pass, lengths, costs, max_tokens):
            pass
    return plan


def _spread(
    lengths: Mapping[int, int], costs: Mapping[int, float], count: int, max_tokens: int
) -> list[list[int]] | None:
    """Put each sequence into the cheapest of `count` bins. Returns them dearest first, or None if one overflows."""
    heap: list[tuple[float, int, int, list[int]]] = [(0, 0, index, []) for index in range(count)]
    for sequence in sorted(lengths, key=lambda sequence: (-costs[sequence], sequence)):
        cost, tokens, index, members = heap[0]
        if members and tokens + lengths[sequence] > max_tokens:
            return None
        members.append(sequence)
        heapq.heapreplace(heap, (cost + costs[sequence], tokens + lengths[sequence], index, members))
    return [members for *_, members in sorted(heap, reverse=True)]


def _trade(bins: RankAssignment, lengths: Mapping[int, int], costs: Mapping[int, float], max_tokens: int) -> bool:
    """Swap a sequence of the dearest bin for one of the cheapest, if that brings the two closer."""
    cheap, dear = (pick(bins, key=lambda own: sum(costs[index] for index in own)) for pick in (min, max))
    gap = sum(costs[index] for index in dear) - sum(costs[index] for index in cheap)
    room_there, room_here = (max_tokens - sum(lengths[index] for index in own) for own in (cheap, dear))
    swaps = [
        (abs(gap - 2 * (costs[given] - costs[taken])), given, taken)
        for given, taken in product(dear[-_TRADED:], cheap[-_TRADED:])
        if -room_here <= lengths[given] - lengths[taken] <= room_there
    ]
    if not swaps or min(swaps)[0] > gap - 1:
        return False
    _, given, taken = min(swaps)
    dear[dear.index(given)], cheap[cheap.index(taken)] = taken, given
    return True
