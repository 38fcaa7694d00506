"""The one loop. It owns time: which step comes next, and when to evaluate, save and stop."""

import math
import time
from dataclasses import dataclass
from typing import Any

import numpy as np

from finetune.checkpoint.manifest import Best, Progress, Schedule
from finetune.checkpoint.run_folder import RunFolder
from finetune.checkpoint.store import CheckpointStore
from finetune.config.recipe import portable
from finetune.data.corpus import Corpus
from finetune.data.feed import Feed, StepData
from finetune.errors import FinetuneError
from finetune.inference.questions import Questions
from finetune.models.inputs import Inputs
from finetune.planner.plan import Plan
from finetune.runtime.group import Group
from finetune.runtime.signals import StopRequest
from finetune.runtime.zero.engine import Engine
from finetune.storage.durable import explain_write_errors, sync
from finetune.training import metrics
from finetune.training.evaluation import Evaluator, best_after
from finetune.training.job import Job
from finetune.training.plot import draw_curves
from finetune.training.progress import ProgressDisplay
from finetune.training.schedule import learning_rates
from finetune.training.step import train_step

MOST_SKIPPED_IN_A_ROW = 3


@dataclass
class Loop:
    job: Job
    plan: Plan
    engine: Engine
    inputs: Inputs
    group: Group
    run: RunFolder
    store: CheckpointStore
    questions: Questions | None
    step: int = 0
    updates: int = 0
    skipped_in_a_row: int = 0
    best: Best | None = None

    def train(self, stop: StopRequest, display: ProgressDisplay) -> None:
        """Run to the last step, to an early stop, or to the end of the one in which any rank is asked to stop."""
        job, output, last = self.job, self.job.recipe.output, self.job.total_steps
        eval_every = job.recipe.train.eval_every or output.save_every
        rates = learning_rates(job.recipe.train, last)
        steps = (job.order.conversations_of(step) for step in range(self.step + 1, last + 1))
        began = time.perf_counter()
        for data in self.inputs.of(self._feed(job.data.train, training=True), steps):
            self.step += 1
            line = self._advance(data, rates(self.step), began)
            if job.data.eval and (self.step % eval_every == 0 or self.step == last):
                feed = self._feed(job.data.eval, training=False)
                line |= Evaluator(job, self.engine, self.inputs, self.group, feed, self.questions)()
                self.best = best_after(self.best, job, line, self.step)
            line["peak_memory_bytes"], stopping = self.group.maxima([self.group.peak_memory(), stop.requested])
            if self.group.rank == 0:
                metrics.append(self.run.metrics, line)
            display.show(line)
            self._refuse_divergence()
            ends = stopping or job.is_finished(self.step, self.best)
            if ends or self.step % output.save_every == 0 or (self.best and self.best.step == self.step):
                self._save(line)
            if ends:
                return
            if self.step % output.save_every == 0 and self.group.rank == 0:
                draw_curves(self.run)
            began = time.perf_counter()

    def _feed(self, corpus: Corpus, *, training: bool) -> Feed:
        job, packer = self.job, self.plan.workload.packer(corpus, self.plan.tactics.pass_tokens)
        return Feed(
            packer,
            job.pretrained.codec.images,
            self.group.rank,
            shares_tower=job.trains_vision,
            always_run_tower=training and job.trains_vision,
            tower_in_every_pass=training and job.trains_only_vision,
        )

    def _advance(self, data: StepData, rate: float, began: float) -> dict[str, Any]:
        # Dropout follows from the step and the rank, so no checkpoint needs a generator's state.
        (seed,) = np.random.SeedSequence([self.job.recipe.train.seed, self.step, self.group.rank]).generate_state(1)
        outcome = train_step(self.engine, self.group, data, rate, int(seed))
        line = {"step": self.step, "loss": _finite(outcome.loss), "grad_norm": outcome.grad_norm, "lr": rate}
        line |= {"tokens": data.tokens, "seconds": round(time.perf_counter() - began, 6)}
        if self.plan.precision == "fp16":
            line["loss_scale"] = self.engine.loss_scale
        if outcome.grad_norm is None:
            line["skipped"] = True
            self.skipped_in_a_row += 1
        else:
            self.updates += 1
            self.skipped_in_a_row = 0
        return line

    def _refuse_divergence(self) -> None:
        if self.skipped_in_a_row < min(MOST_SKIPPED_IN_A_ROW, self.job.total_steps):
            return
        fp16 = "fp16 overflows easily: try model.dtype=bf16 or fp32. " if self.plan.precision == "fp16" else ""
        raise FinetuneError(
            f"Stopped at step {self.step}: {self.skipped_in_a_row} steps in a row were skipped, because the loss or "
            f"the gradient was not finite. {fp16}Lower train.learning_rate, and check that the model's weights are "
            "finite. Repeating the command continues from the last checkpoint, if there is one."
        )

    def _save(self, line: dict[str, Any]) -> None:
        job, train = self.job, self.job.recipe.train
        epoch, conversations = job.order.place_after(self.step)
        progress = Progress(
            step=self.step,
            updates=self.updates,
            skipped_in_a_row=self.skipped_in_a_row,
            epoch=epoch,
            conversations_into_epoch=conversations,
            schedule=Schedule(
                name=train.schedule,
                learning_rate=train.learning_rate,
                warmup_steps=train.warmup_steps,
                total_steps=job.total_steps,
            ),
            precision=self.plan.precision,
            loss_scaler=self.engine.scaler_state(),
            metrics=line,
            best=self.best,
        )
        if self.group.rank == 0:
            with explain_write_errors(self.run.metrics):
                sync(self.run.metrics)
        self.store.save(
            self.group, self.engine.state, job.identity, progress, portable(job.recipe), job.recipe.output.keep
        )
        if self.group.rank == 0 and not self.run.state().has_saved:
            self.run.record(has_saved=True)


def _finite(number: float) -> float | None:
    """JSON has no NaN."""
    return number if math.isfinite(number) else None
