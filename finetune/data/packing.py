"""Spreading one step's sequences over ranks and forward passes."""

import heapq
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import product

from finetune.data.corpus import Corpus

Pass = list[list[int]]
"""The sequences that each rank runs at the same time. A rank's list may be empty."""
_TRADED = 12


@dataclass(frozen=True)
class Packer:
    corpus: Corpus
    ranks: int
    budget: int
    """The most tokens in one pass on one rank."""
    pair_cost: float
    supervised_cost: float
    """Of attention between two tokens and of the head for one, where a token's way through the blocks is 1."""

    def cost(self, sequence: int) -> float:
        length, supervised = int(self.corpus.lengths[sequence]), int(self.corpus.supervised[sequence])
        return length + self.pair_cost * length**2 + self.supervised_cost * supervised

    def splits_pairs(self, conversations: Sequence[int]) -> bool:
        """A pair's loss needs both its sides, so they share a pass, unless a pair is too long for that."""
        corpus = self.corpus
        return corpus.has_pairs and any(
            corpus.lengths[corpus.sequences_of(c)].sum() > self.budget for c in conversations
        )

    def passes(self, conversations: Sequence[int]) -> list[Pass]:
        groups = [self.corpus.sequences_of(conversation) for conversation in conversations]
        if self.corpus.has_pairs and not self.splits_pairs(conversations):
            units = {group[0]: list(group) for group in groups}
        else:
            units = {index: [index] for group in groups for index in group}
        lengths = {key: int(self.corpus.lengths[unit].sum()) for key, unit in units.items()}
        costs = {key: sum(map(self.cost, unit)) for key, unit in units.items()}
        plan = plan_passes(lengths, self.ranks, self.budget, costs)
        return [[[index for key in own for index in units[key]] for own in one_pass] for one_pass in plan]


def plan_passes(lengths: Mapping[int, int], ranks: int, budget: int, costs: Mapping[int, float]) -> list[Pass]:
    """Few passes of even cost, with at most `budget` tokens on a rank. A longer sequence runs alone.

    Every pass may gather all the weights again, and lasts as long as its slowest rank.
    """
    passes = -(-sum(min(length, budget) for length in lengths.values()) // (budget * ranks))
    while (bins := _spread(lengths, costs, passes * ranks, budget)) is None:
        passes += 1 + passes // 16
    plan = [bins[start : start + ranks] for start in range(0, len(bins), ranks) if bins[start]]
    for one_pass in plan:
        while _trade(one_pass, lengths, costs, budget):
            pass
    return plan


def _spread(lengths: Mapping[int, int], costs: Mapping[int, float], count: int, budget: int) -> list[list[int]] | None:
    """Put each sequence into the cheapest of `count` bins. Returns them dearest first, or None if one overflows."""
    heap: list[tuple[float, int, int, list[int]]] = [(0, 0, index, []) for index in range(count)]
    for sequence in sorted(lengths, key=lambda sequence: (-costs[sequence], sequence)):
        cost, tokens, index, members = heap[0]
        if members and tokens + lengths[sequence] > budget:
            return None
        members.append(sequence)
        heapq.heapreplace(heap, (cost + costs[sequence], tokens + lengths[sequence], index, members))
    return [members for *_, members in sorted(heap, reverse=True)]


def _trade(bins: Pass, lengths: Mapping[int, int], costs: Mapping[int, float], budget: int) -> bool:
    """Swap a sequence of the dearest bin for one of the cheapest, if that brings the two closer."""
    cheap, dear = (pick(bins, key=lambda own: sum(costs[index] for index in own)) for pick in (min, max))
    gap = sum(costs[index] for index in dear) - sum(costs[index] for index in cheap)
    room_there, room_here = (budget - sum(lengths[index] for index in own) for own in (cheap, dear))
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
