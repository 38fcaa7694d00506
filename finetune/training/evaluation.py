"""Measuring the model in the middle of a run, through the engine. It changes no weight and draws no random number."""

import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch

from finetune.checkpoint.manifest import Best
from finetune.data.batches import Batch, Slots
from finetune.data.corpus import Corpus
from finetune.data.findings import Place
from finetune.data.table import column_of
from finetune.errors import UserError
from finetune.inference.generation import Generator
from finetune.inference.questions import Question, Questions, read_questions
from finetune.inference.sampling import BATCH_SIZE, Sampling
from finetune.inference.scores import Tally
from finetune.objectives.scorer import Wanted
from finetune.runtime.group import Group
from finetune.training.job import Job
from finetune.training.metrics import finite
from finetune.training.reference import Reference
from finetune.training.runner import Runner
from finetune.training.step import Step

_LOWER_IS_BETTER = ("loss", "perplexity")


def evaluate(
    runner: Runner, corpus: Corpus, questions: Questions | None, reference: Reference | None
) -> dict[str, Any]:
    """Each conversation counts once. `questions` are this rank's share. Of a pair, tokens count on the chosen side."""
    engine, group, train = runner.engine, runner.group, runner.job.recipe.train
    tally, of_pairs = Tally(), defaultdict[str, float](float)
    for data in runner.pieces(corpus, range(len(corpus))):
        stored = reference.of(corpus, data.conversations) if reference else None
        step, parts = Step(engine, group, data, train, stored), []
        for batch in (batch.to(group.device) for batch in data.batches):
            assert batch.owners is not None
            found = engine(batch=batch, wanted="with_hits")
            tally.add_tokens(found[:, batch.owners % 2 == 0])
            parts.append(step.by_side(found[0], batch))
        if corpus.has_pairs:
            for name, value in step.figures(group.sum(torch.stack(parts).sum(0))).items():
                of_pairs[name] += value * len(data.conversations) / len(corpus)
    if questions is not None:
        with engine.evaluating():
            for question, reply in _generator(runner).replies(questions, Sampling(train.eval_max_new_tokens)):
                tally.add_reply(reply, question.expected)
    total = Tally(group.exchange(tally))
    figures = total.of_tokens() | of_pairs | ({} if questions is None else total.of_replies())
    return {f"eval_{key}": finite(value) for key, value in figures.items()}


def _generator(runner: Runner) -> Generator:
    job, family, slots = runner.job, runner.job.pretrained.family, Slots()

    def score(batch: Batch, wanted: Wanted) -> torch.Tensor:
        return runner.engine(batch=slots.attach(runner.inputs.ready(batch)).to(runner.group.device), wanted=wanted)

    count, keeps_past = BATCH_SIZE if job.packs and family.generates_together else 1, family.keeps_past(job.base)
    return Generator(score, job.pretrained.codec, count, keeps_past, runner.group.maxima, job.trains_vision)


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
    value, loss, sign = line[f"eval_{metric}"], line["eval_loss"], -1 if metric in _LOWER_IS_BETTER else 1

    def merit(value: float, loss: float | None) -> tuple[float, float]:
        return sign * value, -math.inf if loss is None else -loss

    if value is not None and (best is None or merit(value, loss) > merit(best.value, best.loss)):
        return Best(metric=metric, data=job.data.eval.fingerprint, step=step, value=value, loss=loss)
    return best and best.model_copy(update={"evaluations_since": best.evaluations_since + 1})
