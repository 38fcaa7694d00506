"""The mathematics of one optimizer step."""

import math
from dataclasses import dataclass
from typing import Any

import torch

from finetune.config.schema import TrainSection
from finetune.data.batch import MicroBatch
from finetune.data.loader import GlobalBatch
from finetune.distributed.group import Group
from finetune.distributed.zero.engine import Engine
from finetune.objectives.losses import OBJECTIVES, Scores


@dataclass(frozen=True)
class Step:
    engine: Engine
    group: Group
    data: GlobalBatch
    train: TrainSection
    reference: torch.Tensor | None = None

    def update(self, learning_rate: float, seed: int) -> tuple[dict[str, float], float | None]:
        """Returns the objective's figures, and the gradient norm. That is None for a step that was skipped."""
        while True:
            scale, log_probs = self.engine.loss_scale, self._backward(seed)
            grad_norm = self.engine.step(learning_rate)
            figures = self.figures(self.group.all_reduce_sum(log_probs))
            # An fp16 overflow lowers the loss scale. Trying again, not skipping, keeps the step's data and the curve.
            if grad_norm is not None or not math.isfinite(figures["loss"]) or self.engine.loss_scale >= scale:
                return figures, grad_norm

    def _backward(self, seed: int) -> torch.Tensor:
        """Returns this rank's part of the log-probabilities."""
        whole = None
        if self.data.splits_pairs:
            # A side's gradient depends on how the other scores, so a first round finds that, with the same dropout.
            torch.manual_seed(seed)
            whole = self.measure()
        torch.manual_seed(seed)
        total, tokens, reference = self._zeros(), *map(self._on_device, (self.data.supervised, self.reference))
        for batch in self.data.batches:
            own = self._log_probs(batch)
            scores = Scores(own if whole is None else whole + (own - own.detach()), tokens, reference)
            self.engine.backward(OBJECTIVES[self.train.objective](scores, self.train)["loss"].float())
            total += own.detach()
        return total

    @torch.no_grad()
    def measure(self) -> torch.Tensor:
        """The log-probabilities, from all ranks."""
        return self.group.all_reduce_sum(sum(map(self._log_probs, self.data.batches), self._zeros()))

    def figures(self, log_probs: torch.Tensor) -> dict[str, float]:
        scores = Scores(log_probs.cpu(), self.data.supervised, self.reference)
        return {name: value.item() for name, value in OBJECTIVES[self.train.objective](scores, self.train).items()}

    def _log_probs(self, batch: MicroBatch) -> torch.Tensor:
        batch = batch.to(self.group.device)
        return self.by_side(self.engine(batch=batch), batch)

    def by_side(self, log_probs: torch.Tensor, batch: MicroBatch) -> torch.Tensor:
        assert batch.sample_ids is not None
        return self._zeros().view(-1).index_add(0, batch.sample_ids, log_probs.double()).view(-1, 2)

    def _zeros(self) -> torch.Tensor:
        return torch.zeros_like(self.data.supervised, device=self.group.device)

    def _on_device(self, values: torch.Tensor | None) -> Any:
        return None if values is None else values.to(self.group.device, non_blocking=True)
