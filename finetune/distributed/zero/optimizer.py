"""AdamW, from DeepSpeed's compiled kernel where that helps and builds, and from torch otherwise."""

import logging
from collections.abc import Iterable
from typing import Any
from unittest.mock import patch

import torch
from deepspeed.ops.adam import DeepSpeedCPUAdam
from deepspeed.ops.op_builder import AsyncIOBuilder, CPUAdamBuilder
from torch import nn

from finetune.config.schema import TrainSection
from finetune.distributed.group import Group
from finetune.distributed.zero.slices import MOMENTS, full_shape
from finetune.errors import UserError


def cpu_adam_builds(group: Group) -> bool:
    """True only if it does on every rank: the two kernels round differently."""
    return all(group.all_gather_object(_builds(CPUAdamBuilder())))


def require_async_io(group: Group) -> None:
    if not all(group.all_gather_object(_builds(AsyncIOBuilder()))):
        raise UserError(
            "NVMe offload needs DeepSpeed's async_io, which did not build. Install a C++ compiler and libaio-dev "
            "(libaio-devel on Red Hat), or use deepspeed=zero3_offload_all.json."
        )


def _builds(builder: Any) -> bool:
    try:
        builder.load()
    except Exception:
        # A missing compiler, missing headers and a CUDA mismatch each raise something else.
        logging.getLogger(__name__).warning("%s did not build", builder.name, exc_info=True)
        return False
    return True


def make_adamw(parameters: Iterable[nn.Parameter], train: TrainSection, *, cpu_adam: bool) -> torch.optim.Optimizer:
    by_decay: dict[float, list[nn.Parameter]] = {}
    for parameter in parameters:
        by_decay.setdefault(train.weight_decay if len(full_shape(parameter)) > 1 else 0.0, []).append(parameter)
    groups = [{"params": members, "weight_decay": decay} for decay, members in by_decay.items()]
    options: dict[str, Any] = {"lr": train.learning_rate, "betas": train.betas, "eps": train.eps}
    if cpu_adam:
        # It would spend over a second on finding the processor's maker, only to word a warning.
        with patch("cpuinfo.get_cpu_info", dict):
            return DeepSpeedCPUAdam(groups, adamw_mode=True, **options)
    return torch.optim.AdamW(groups, fused=True, **options)


def start_state(optimizer: Any, flat: torch.Tensor, updates: int) -> None:
    """Create the state that the optimizer would make on its first step, as if `updates` steps had been taken."""
    step = updates if isinstance(optimizer, DeepSpeedCPUAdam) else torch.tensor(float(updates), device=flat.device)
    optimizer.state[flat].update(step=step, **{moment: torch.zeros_like(flat) for moment in MOMENTS})


def replay_bias_correction(optimizer: Any, updates: int) -> None:
    """The compiled kernel keeps beta^step as a running product, which rounds otherwise than a power taken at once."""
    if isinstance(optimizer, DeepSpeedCPUAdam):
        settings = optimizer.param_groups[0]
        scratch = [torch.zeros(1) for _ in range(4)]
        for step in range(1, updates + 1):
            optimizer.ds_opt_adam.adam_update(
                optimizer.opt_id, step, 0.0, *settings["betas"], settings["eps"], 0.0, True, *scratch
            )
