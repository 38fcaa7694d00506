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
from finetune.config.sampling import BATCH_SIZE, Sampling
from finetune.data.batch import MicroBatch, Slots
from finetune.data.dataset import Dataset
from finetune.data.findings import RowLocation
from finetune.data.table import column_of
from finetune.distributed.group import Group
from finetune.errors import UserError
from finetune.inference.generation import Generator
from finetune.inference.requests import Request, RequestSpool, read_requests
from finetune.models.causal_lm import Wanted
from finetune.scoring.metrics import MetricAccumulator
from finetune.training.metrics import finite
from finetune.training.reference import Reference
from finetune.training.run_spec import Job
from finetune.training.runner import Runner
from finetune.training.step import Step

_LOWER_IS_BETTER = ("loss", "perplexity")


def evaluate(
    runner: Runner, dataset: Dataset, requests: RequestSpool | None, reference: Reference | None
) -> dict[str, Any]:
    """Each conversation counts once. `requests` are this rank's share. Of a pair, tokens count on the chosen side."""
    engine, group, train = runner.engine, runner.group, runner.job.recipe.train
    tally, of_pairs = MetricAccumulator(), defaultdict[str, float](float)
    for data in runner.pieces(dataset, range(len(dataset))):
        stored = reference.of(dataset, data.conversations) if reference else None
        step, parts = Step(engine, group, data, train, stored), []
        for batch in (batch.to(group.device) for batch in data.batches):
            assert batch.sample_ids is not None
            found = engine(batch=batch, wanted="with_hits")
            tally.add_tokens(found[:, batch.sample_ids % 2 == 0])
            parts.append(step.by_side(found[0], batch))
        if dataset.has_pairs:
            for name, value in step.figures(group.all_reduce_sum(torch.stack(parts).sum(0))).items():
                of_pairs[name] += value * len(data.conversations) / len(dataset)
    if requests is not None:
        with engine.evaluating():
            for request, reply in _generator(runner).replies(requests, Sampling(train.eval_max_new_tokens)):
                tally.add_reply(reply, request.expected)
    total = MetricAccumulator(group.all_gather_object(tally))
    figures = total.of_tokens() | of_pairs | ({} if requests is None else total.of_replies())
    return {f"eval_{key}": finite(value) for key, value in figures.items()}


def _generator(runner: Runner) -> Generator:
    job, family, slots = runner.job, runner.job.pretrained.family, Slots()

    def score(batch: MicroBatch, wanted: Wanted) -> torch.Tensor:
        return runner.engine(batch=slots.attach(runner.inputs.ready(batch)).to(runner.group.device), wanted=wanted)

    count, supports_kv_cache = (
        BATCH_SIZE if job.packs and family.supports_batched_generation else 1,
        family.supports_kv_cache(job.base),
    )
    return Generator(
        score, job.pretrained.processor, count, supports_kv_cache, runner.group.all_reduce_max, job.trains_vision
    )


def own_requests(job: Job, group: Group) -> RequestSpool | None:
    """This rank's share of the evaluation rows, read as `finetune eval` reads them."""
    if not (job.recipe.train.eval_generate and job.data.eval):
        return None
    requests = group.with_heartbeat(partial(RequestSpool, _read(job, job.data.eval, group), skips_bad_rows=False))
    found = [
        any(each.prompt for each in requests),
        any(each.prompt and each.expected.tool_calls for each in requests),
    ]
    has_replies, has_calls = group.all_reduce_max(found)
    if not has_replies:
        raise UserError("train.eval_generate is set, but no evaluation row ends in a reply to compare with. Remove it.")
    if job.recipe.train.best_metric == "tool_call_accuracy" and not has_calls:
        raise UserError(
            "train.best_metric is tool_call_accuracy, but no evaluation row ends in a call. Choose another."
        )
    return requests


def _read(job: Job, dataset: Dataset, group: Group) -> Iterator[Request]:
    pool, data, rows = dataset.pool, job.recipe.data, dataset.rows[group.rank :: group.size]
    places = np.stack([column_of(pool.table, name)[pool.row_starts[rows]] for name in RowLocation._fields], axis=1)
    for index, (source, part) in enumerate(zip(data.eval or data.train, pool.parts, strict=True)):
        own = set(map(tuple, places[pool.part_of_row[rows] == index].tolist()))
        found = read_requests(
            part.files, source, data, job.pretrained.processor, to_score=True, wanted=own.__contains__
        )
        yield from (replace(request, sequences=()) for request in found)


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
