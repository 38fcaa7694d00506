"""The one loop. It owns time: which step comes next, and when to evaluate, save and stop."""

import time
from typing import Any

import numpy as np

from finetune.checkpoint.manifest import Best, Progress, Schedule
from finetune.checkpoint.run_folder import RunFolder
from finetune.checkpoint.store import CheckpointStore
from finetune.config.recipe import portable
from finetune.data.loader import GlobalBatch
from finetune.distributed.signals import StopRequest
from finetune.errors import FinetuneError
from finetune.inference.requests import RequestSpool
from finetune.storage.durable import explain_write_errors, sync
from finetune.training import metrics
from finetune.training.evaluation import best_after, evaluate
from finetune.training.plot import draw_curves
from finetune.training.progress import ProgressDisplay
from finetune.training.reference import Reference
from finetune.training.runner import Runner
from finetune.training.schedule import learning_rates
from finetune.training.step import Step

MAX_SKIPPED_IN_A_ROW = 3


class Trainer:
    def __init__(
        self,
        runner: Runner,
        run: RunFolder,
        store: CheckpointStore,
        requests: RequestSpool | None,
        reference: Reference | None,
        best: Best | None,
    ) -> None:
        self.runner, self.run, self.store = runner, run, store
        self.job, self.plan, self.engine, self.group = runner.job, runner.plan, runner.engine, runner.group
        self.requests, self.reference, self.best = requests, reference, best
        self.step = self.updates = self.skipped_in_a_row = 0

    def resume(self, reached: Progress) -> None:
        self.step, self.updates, self.skipped_in_a_row = reached.step, reached.updates, reached.skipped_in_a_row

    def train(self, stop: StopRequest, display: ProgressDisplay) -> None:
        """Run to the last step, to an early stop, or to the end of the step in which any rank is asked to stop."""
        job, output, last = self.job, self.job.recipe.output, self.job.total_steps
        eval_every = job.recipe.train.eval_every or output.save_every
        rates = learning_rates(job.recipe.train, last)
        began = time.perf_counter()
        for data in self.runner.steps(range(self.step + 1, last + 1)):
            self.step += 1
            line = self._advance(data, rates(self.step), began)
            if job.data.eval and (self.step % eval_every == 0 or self.step == last):
                line |= evaluate(self.runner, job.data.eval, self.requests, self.reference)
                self.best = best_after(self.best, job, line, self.step)
            line["peak_memory_bytes"], stopping = self.group.all_reduce_max([self.group.peak_memory(), stop.requested])
            if self.group.rank == 0:
                metrics.append(self.run.metrics, line)
            display.show(line)
            self._refuse_divergence()
            ends, is_due = stopping or job.is_finished(self.step, self.best), self.step % output.save_every == 0
            if ends or is_due or (self.best and self.best.step == self.step):
                self._save(line)
            if ends:
                return
            if is_due and self.group.rank == 0:
                draw_curves(self.run)
            began = time.perf_counter()

    def _advance(self, data: GlobalBatch, rate: float, began: float) -> dict[str, Any]:
        train = self.job.recipe.train
        # Dropout follows from the step and the rank, so no checkpoint needs a generator's state.
        (seed,) = np.random.SeedSequence([train.seed, self.step, self.group.rank]).generate_state(1)
        reference = self.reference.of(self.job.data.train, data.conversations) if self.reference else None
        figures, grad_norm = Step(self.engine, self.group, data, train, reference).update(rate, int(seed))
        line: dict[str, Any] = {"step": self.step} | {name: metrics.finite(value) for name, value in figures.items()}
        line |= {"grad_norm": grad_norm, "lr": rate, "tokens": data.tokens}
        line["seconds"] = round(time.perf_counter() - began, 6)
        if self.plan.precision == "fp16":
            line["loss_scale"] = self.engine.loss_scale
        if grad_norm is None:
            line["skipped"] = True
            self.skipped_in_a_row += 1
        else:
            self.updates += 1
            self.skipped_in_a_row = 0
        return line

    def _refuse_divergence(self) -> None:
        if self.skipped_in_a_row < min(MAX_SKIPPED_IN_A_ROW, self.job.total_steps):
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
