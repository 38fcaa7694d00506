"""Expert parallelism: each rank of a group owns some of the routed experts, and tokens travel to them.

A token is sent once to each rank that owns any of the experts that it chose, and comes back as that rank's weighted
sum. Compared with a message for each choice, that saves a third of the traffic for 8 choices among 8 ranks.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
import torch.distributed as dist

from finetune.distributed.subgroups import Subgroup


def count_choices(choices: torch.Tensor, experts: int, ranks: int) -> torch.Tensor:
    """Count the tokens for each expert and then, if there are several ranks, for each rank: [experts (+ ranks)].

    `choices` is [tokens, top_k]. Unlike `torch.bincount`, this does not wait for the GPU.
    """
    flat = choices.flatten()
    by_expert = flat.new_zeros(experts).scatter_add_(0, flat, flat.new_ones(()).expand_as(flat))
    return torch.cat([by_expert, _destinations(choices, experts, ranks).sum(1)]) if ranks > 1 else by_expert


def _destinations(choices: torch.Tensor, experts: int, ranks: int) -> torch.Tensor:
    """Return whether each rank owns an expert that each token chose, [ranks, tokens]."""
    mask = torch.zeros(ranks, len(choices), dtype=torch.bool, device=choices.device)
    return mask.scatter_(0, (choices * ranks // experts).T, True)


@dataclass(frozen=True)
class Counts:
    """The sizes that the host must know to run one layer's experts on one micro-batch."""

    by_expert: Sequence[int]
    """The tokens, from all ranks, for each expert that this rank owns."""
    sent: Sequence[int] = ()
    """The tokens that go to each rank, this one included."""
    received: Sequence[int] = ()

    @classmethod
    def exchange(cls, choices: torch.Tensor, experts: int, group: Subgroup) -> "Counts":
        """Share all ranks' counts. This is the one place where the experts wait for the GPU."""
        own = count_choices(choices, experts, group.size)
        if group.size == 1:
            return cls(own.tolist())
        by_expert, by_rank = group.all_gather(own[None]).cpu().split([experts, group.size], dim=1)
        owned = group.share(experts)
        totals = by_expert[:, owned.start : owned.stop].sum(0)
        return cls(totals.tolist(), by_rank[group.rank].tolist(), by_rank[:, group.rank].tolist())


class Dispatcher:
    """Carries one micro-batch's tokens to the owners of their experts, and the results back."""

    def __init__(self, choices: torch.Tensor, experts: int, group: Subgroup, counts: Counts) -> None:
        self._group, self._counts, self._tokens = group, counts, len(choices)
        if group.size > 1:
            wanted = _destinations(choices, experts, group.size).flatten()
            # The index of the token in each row that is sent, by rank. `nonzero` would wait for the GPU.
            self._sent = wanted.argsort(descending=True, stable=True)[: sum(counts.sent)] % self._tokens

    def send(self, values: torch.Tensor) -> torch.Tensor:
        """Map this rank's [tokens, width] to the rows that its experts need from all ranks, [received, width]."""
        if self._group.size == 1:
            return values
        return self._all_to_all(values.index_select(0, self._sent), self._counts.sent, self._counts.received)

    def collect(self, results: torch.Tensor) -> torch.Tensor:
        """Return the results, [received, width], to their tokens' ranks, and sum them there: [tokens, width]."""
        if self._group.size == 1:
            return results
        sent = list(self._counts.sent)
        returned = self._all_to_all(results, self._counts.received, sent)
        total = results.new_zeros(self._tokens, results.shape[1], dtype=torch.float32)
        # A token occurs once among a rank's rows, so adding them rank by rank fixes the order of the sum.
        for tokens, rows in zip(self._sent.split(sent), returned.split(sent), strict=True):
            total.index_add_(0, tokens, rows.float())
        return total.to(results.dtype)

    def _all_to_all(self, rows: torch.Tensor, sent: Sequence[int], received: Sequence[int]) -> torch.Tensor:
        arrived = rows.new_empty(sum(received), rows.shape[1])
        dist.all_to_all_single(arrived, rows, list(received), list(sent), group=self._group.process_group)
        return arrived
