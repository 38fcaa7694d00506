"""Spreading one step's sequences over ranks and forward passes."""

import heapq
from collections.abc import Mapping

Pass = list[list[int]]
"""The sequences that each rank runs at the same time. A rank's list may be empty."""


def plan_passes(lengths: Mapping[int, int], ranks: int, budget: int) -> list[Pass]:
    """Few passes, evenly loaded, of at most `budget` tokens on a rank. A longer sequence runs alone.

    Every pass gathers all the weights again, and lasts as long as its fullest rank.
    """
    longest_first = sorted(lengths, key=lambda sequence: (-lengths[sequence], sequence))
    passes = -(-sum(min(length, budget) for length in lengths.values()) // (budget * ranks))
    while (bins := _spread(longest_first, lengths, passes * ranks, budget)) is None:
        passes += 1
    return [bins[start : start + ranks] for start in range(0, len(bins), ranks)]


def _spread(sequences: list[int], lengths: Mapping[int, int], count: int, budget: int) -> list[list[int]] | None:
    """Put each sequence into the lightest of `count` bins. Returns them fullest first, or None if one overflows."""
    heap: list[tuple[int, int, list[int]]] = [(0, index, []) for index in range(count)]
    for sequence in sequences:
        load, index, members = heap[0]
        if members and load + lengths[sequence] > budget:
            return None
        members.append(sequence)
        heapq.heapreplace(heap, (load + lengths[sequence], index, members))
    return [members for _, _, members in sorted(heap, reverse=True)]
