"""An assembled model on one rank, and the way that a corpus reaches it."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from finetune.data.corpus import Corpus
from finetune.data.feed import Feed, StepData, Tower
from finetune.models.inputs import Inputs
from finetune.planner.plan import Plan
from finetune.runtime.group import Group
from finetune.runtime.zero.engine import Engine
from finetune.training.job import Job

# Measuring has no steps, so it is planned in pieces of this many conversations for each rank.
_PIECE = 32


@dataclass(frozen=True)
class Runner:
    job: Job
    plan: Plan
    engine: Engine
    inputs: Inputs
    group: Group

    def steps(self, numbers: Iterable[int]) -> Iterator[StepData]:
        tower: Tower = "in_every_pass" if self.job.trains_only_vision else "in_every_step"
        return self._fed(self.job.data.train, map(self.job.order.conversations_of, numbers), tower)

    def pieces(self, corpus: Corpus, conversations: Sequence[int]) -> Iterator[StepData]:
        """For measuring. Until the last is taken, the engine has no dropout and no gradients."""
        size = _PIECE * self.group.size
        with self.engine.evaluating():
            pieces = (conversations[at : at + size] for at in range(0, len(conversations), size))
            yield from self._fed(corpus, pieces, "shared")

    def _fed(self, corpus: Corpus, steps: Iterable[Sequence[int]], tower: Tower) -> Iterator[StepData]:
        job, packer = self.job, self.plan.workload.packer(corpus, self.plan.tactics.pass_tokens)
        feed = Feed(packer, job.pretrained.codec.images, self.group.rank, tower if job.trains_vision else "outside")
        return self.inputs.of(feed, steps)
