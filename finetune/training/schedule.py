"""The learning rate as a function of the step alone, so that a resume has no scheduler state to restore."""

from collections.abc import Callable

import torch
from transformers import get_scheduler

from finetune.config.schema import TrainSection


def learning_rates(train: TrainSection, total_steps: int) -> Callable[[int], float]:
    """transformers' schedules, for steps that count from 1."""
    name = "constant_with_warmup" if train.schedule == "constant" else train.schedule
    unused = torch.optim.SGD([torch.zeros(1)])
    (factor,) = get_scheduler(name, unused, train.warmup_steps, total_steps).lr_lambdas
    return lambda step: train.learning_rate * factor(step - 1)
