"""An assembled model on one rank, and the way that a corpus reaches it."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from finetune.data.dataset import Dataset
from finetune.data.loader import DataLoader, GlobalBatch, Tower
from finetune.distributed.group import Group
from finetune.distributed.zero.engine import Engine
from finetune.models.frozen_inputs import FrozenInputs
from finetune.planner.plan import Plan
from finetune.training.run_spec import Job

# Measuring has no steps, so it is planned in pieces of this many conversations for each rank.
_PIECE = 32


@dataclass(frozen=True)
class Runner:
    job: Job
    plan: Plan
    engine: Engine
    inputs: FrozenInputs
    group: Group

    def steps(self, numbers: Iterable[int]) -> Iterator[GlobalBatch]:
        tower: Tower = "in_every_pass" if self.job.trains_only_vision else "in_every_step"
        return self._fed(self.job.data.train, map(self.job.order.conversations_of, numbers), tower)

    def pieces(self, dataset: Dataset, conversations: Sequence[int]) -> Iterator[GlobalBatch]:
        """For measuring. Until the last is taken, the engine has no dropout and no gradients."""
        size = _PIECE * self.group.size
        with self.engine.evaluating():
            pieces = (conversations[at : at + size] for at in range(0, len(conversations), size))
            yield from self._fed(dataset, pieces, "shared")

    def _fed(self, dataset: Dataset, steps: Iterable[Sequence[int]], tower: Tower) -> Iterator[GlobalBatch]:
        job, packer = self.job, self.plan.workload.packer(dataset, self.plan.strategy.micro_batch_tokens)
        feed = DataLoader(
            packer, job.pretrained.processor.images, self.group.rank, tower if job.trains_vision else "outside"
        )
        return self.inputs.of(feed, steps)
