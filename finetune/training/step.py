"""The mathematics of one optimizer step."""

import math
from dataclasses import dataclass

import torch

from finetune.data.feed import StepData
from finetune.runtime.group import Group
from finetune.runtime.zero.engine import Engine


@dataclass(frozen=True)
class Outcome:
    loss: float
    grad_norm: float | None
    """None when the step was skipped for not being finite."""


def train_step(engine: Engine, group: Group, data: StepData, learning_rate: float, seed: int) -> Outcome:
    """The loss is summed over the supervised tokens of all passes and ranks, and divided by their number."""
    while True:
        torch.manual_seed(seed)
        total = torch.zeros((), dtype=torch.float64, device=group.device)
        for batch in data.batches:
            loss = -engine(batch=batch.to(group.device)).sum() / data.supervised
            engine.backward(loss)
            total += loss.detach()
        scale = engine.loss_scale
        grad_norm = engine.step(learning_rate)
        outcome = Outcome(group.sum(total), grad_norm)
        # An fp16 overflow lowers the loss scale. Trying again, not skipping, keeps the step's data and the curve.
        if grad_norm is not None or not math.isfinite(outcome.loss) or engine.loss_scale >= scale:
            return outcome
