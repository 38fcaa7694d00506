"""Measuring the model in the middle of a run, through the engine. It changes no weight and draws no random number."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import torch

from finetune.checkpoint.manifest import Best
from finetune.data.batches import Batch, Slots
from finetune.data.corpus import Corpus
from finetune.data.feed import Feed
from finetune.data.findings import Place
from finetune.data.table import column_of
from finetune.errors import UserError
from finetune.inference.generation import Generator
from finetune.inference.questions import Question, Questions, read_questions
from finetune.inference.sampling import BATCH_SIZE, Sampling
from finetune.inference.scores import Tally
from finetune.models.inputs import Inputs
from finetune.objectives.scorer import Wanted
from finetune.runtime.group import Group
from finetune.runtime.zero.engine import Engine
from finetune.training.job import Job

# Evaluation has no steps, so it is planned in pieces of this many conversations for each rank.
_CONVERSATIONS = 32
_LOWER_IS_BETTER = ("loss", "perplexity")


@dataclass(frozen=True)
class Evaluator:
    job: Job
    engine: Engine
    inputs: Inputs
    group: Group
    feed: Feed
    questions: Questions | None
    """This rank's share."""

    def __call__(self) -> dict[str, float | None]:
        """Each conversation counts once."""
        tally, size = Tally(), _CONVERSATIONS * self.group.size
        conversations = range(len(self.feed.packer.corpus))
        with self.engine.evaluating():
            for data in self.inputs.of(
                self.feed, (conversations[start : start + size] for start in conversations[::size])
            ):
                for batch in data.batches:
                    tally.add_tokens(self.engine(batch=batch.to(self.group.device), wanted="with_hits"))
            if self.questions is not None:
                sampling = Sampling(self.job.recipe.train.eval_max_new_tokens)
                for question, reply in self._generator().replies(self.questions, sampling):
                    tally.add_reply(reply, question.expected)
        total = Tally(self.group.exchange(tally))
        figures = total.of_tokens() | ({} if self.questions is None else total.of_replies())
        return {f"eval_{key}": value for key, value in figures.items()}

    def _generator(self) -> Generator:
        job, family, slots = self.job, self.job.pretrained.family, Slots()

        def score(batch: Batch, wanted: Wanted) -> torch.Tensor:
            return self.engine(batch=slots.attach(self.inputs.ready(batch)).to(self.group.device), wanted=wanted)

        count = BATCH_SIZE if job.packs and family.generates_together else 1
        keeps_past = family.keeps_past(job.base)
        return Generator(score, job.pretrained.codec, count, keeps_past, self.group.maxima, job.trains_vision)


def own_questions(job: Job, group: Group) -> Questions | None:
    """This rank's share of the evaluation rows, read as `finetune eval` reads them."""
    if not (job.recipe.train.eval_generate and job.data.eval):
        return None
    questions = group.patiently(partial(Questions, _read(job, job.data.eval, group), skips_bad_rows=False))
    found = [
        any(each.prompt for each in questions),
        any(each.prompt and each.expected.tool_calls for each in questions),
    ]
    has_replies, has_calls = group.maxima(found)
    if not has_replies:
        raise UserError("train.eval_generate is set, but no evaluation row ends in a reply to compare with. Remove it.")
    if job.recipe.train.best_metric == "tool_call_accuracy" and not has_calls:
        raise UserError(
            "train.best_metric is tool_call_accuracy, but no evaluation row ends in a call. Choose another."
        )
    return questions


def _read(job: Job, corpus: Corpus, group: Group) -> Iterator[Question]:
    pool, data, rows = corpus.pool, job.recipe.data, corpus.rows[group.rank :: group.size]
    places = np.stack([column_of(pool.table, name)[pool.row_starts[rows]] for name in Place._fields], axis=1)
    for index, (source, part) in enumerate(zip(data.eval or data.train, pool.parts, strict=True)):
        own = set(map(tuple, places[pool.part_of_row[rows] == index].tolist()))
        found = read_questions(part.files, source, data, job.pretrained.codec, to_score=True, wanted=own.__contains__)
        yield from (replace(question, sequences=()) for question in found)


def best_after(best: Best | None, job: Job, line: dict[str, float | None], step: int) -> Best | None:
    """With this evaluation counted. One that is not finite is never the best."""
    if not (job.data.eval and (metric := job.recipe.train.best_metric)):
        return None
    value, sign = line[f"eval_{metric}"], -1 if metric in _LOWER_IS_BETTER else 1
    if value is not None and (best is None or sign * value > sign * best.value):
        return Best(metric=metric, data=job.data.eval.fingerprint, step=step, value=value)
    return best and best.model_copy(update={"evaluations_since": best.evaluations_since + 1})
