"""Sequence packing: dividing the sequences of one step among data-parallel ranks and micro-batches."""

import heapq
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import product

from finetune.data.dataset import Dataset

RankAssignment = list[list[int]]
"""For each data-parallel rank, the sequences of a micro-batch. They run at the same time, and some may be empty."""
_SWAP_CANDIDATES = 12


@dataclass(frozen=True)
class Packer:
    """Packs a dataset's sequences so that all ranks have about the same amount of computation."""

    dataset: Dataset
    data_ranks: int
    max_tokens: int
    """The most tokens in one micro-batch."""
    attention_cost: float
    """The cost of attention between two tokens, where one token's way through the decoder costs 1."""
    head_cost: float
    """The cost of the output head for one supervised token, in the same unit."""

    def cost(self, sequence: int) -> float:
        """Estimate the computation that a sequence takes, in tokens."""
        length, supervised = self.dataset.lengths.item(sequence), self.dataset.supervised.item(sequence)
        return length + self.attention_cost * length**2 + self.head_cost * supervised

    def splits_pairs(self, conversations: Sequence[int]) -> bool:
        """Tell whether some preference pair is too long for its two sides to share a micro-batch."""
        dataset = self.dataset
        return dataset.has_pairs and any(
            sum(map(dataset.lengths.item, dataset.sequences_of(c))) > self.max_tokens for c in conversations
        )

    def assign(self, conversations: Sequence[int]) -> list[RankAssignment]:
        """Pack a step. A pair's loss needs both its sides, so they stay together if that is possible for all pairs."""
        groups = [self.dataset.sequences_of(conversation) for conversation in conversations]
        if self.dataset.has_pairs and not self.splits_pairs(conversations):
            units = {group[0]: list(group) for group in groups}
        else:
            units = {index: [index] for group in groups for index in group}
        lengths = {key: sum(map(self.dataset.lengths.item, unit)) for key, unit in units.items()}
        costs = {key: sum(map(self.cost, unit)) for key, unit in units.items()}
        packed = pack_micro_batches(lengths, self.data_ranks, self.max_tokens, costs)
        return [[[index for key in own for index in units[key]] for own in by_rank] for by_rank in packed]


def pack_micro_batches(
    lengths: Mapping[int, int], ranks: int, max_tokens: int, costs: Mapping[int, float]
) -> list[RankAssignment]:
    """Pack sequences into few micro-batches of even cost, each of at most `max_tokens`. A longer sequence runs alone.

    Few, because each may gather all the weights again. Even, because each lasts as long as its slowest rank.
    """
    count = -(-sum(min(length, max_tokens) for length in lengths.values()) // (max_tokens * ranks))
    costliest_first = sorted(lengths, key=lambda sequence: (-costs[sequence], sequence))
    while (bins := _fill_bins(costliest_first, lengths, costs, count * ranks, max_tokens)) is None:
        count += 1 + count // 16
    packed = [bins[start : start + ranks] for start in range(0, len(bins), ranks) if bins[start]]
    for by_rank in packed:
        _even_out(by_rank, lengths, costs, max_tokens)
    return packed


def _fill_bins(
    sequences: Sequence[int], lengths: Mapping[int, int], costs: Mapping[int, float], count: int, max_tokens: int
) -> list[list[int]] | None:
    """Put each sequence into the lightest of `count` bins. Return them heaviest first, or None if one overflows."""
    heap: list[tuple[float, int, int, list[int]]] = [(0, 0, index, []) for index in range(count)]
    for sequence in sequences:
        cost, tokens, index, members = heap[0]
        if members and tokens + lengths[sequence] > max_tokens:
            return None
        members.append(sequence)
        heapq.heapreplace(heap, (cost + costs[sequence], tokens + lengths[sequence], index, members))
    return [members for *_, members in sorted(heap, reverse=True)]


def _even_out(bins: RankAssignment, lengths: Mapping[int, int], costs: Mapping[int, float], max_tokens: int) -> None:
    """Swap sequences of the heaviest bin for those of the lightest, as long as that narrows their gap by a token."""
    loads = [sum(costs[index] for index in own) for own in bins]
    while (gap := max(loads) - min(loads)) >= 1:
        ranks = loads.index(min(loads)), loads.index(max(loads))
        light, heavy = (bins[rank] for rank in ranks)
        light_room, heavy_room = (max_tokens - sum(lengths[index] for index in own) for own in (light, heavy))
        swaps = [
            (abs(gap - 2 * (costs[given] - costs[taken])), given, taken)
            for given, taken in product(heavy[-_SWAP_CANDIDATES:], light[-_SWAP_CANDIDATES:])
            if -heavy_room <= lengths[given] - lengths[taken] <= light_room
        ]
        if not swaps or min(swaps)[0] > gap - 1:
            return
        _, given, taken = min(swaps)
        heavy[heavy.index(given)], light[light.index(taken)] = taken, given
        for rank in ranks:
            loads[rank] = sum(costs[index] for index in bins[rank])
