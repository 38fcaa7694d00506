"""Choosing a run's precision, kernels and memory plan for the hardware that it has."""

from dataclasses import dataclass

import torch

from finetune.distributed.group import Group
from finetune.distributed.precision import DTYPES, choose_precision, has_bf16
from finetune.distributed.zero.engine import check_config
from finetune.distributed.zero.optimizer import (
    check_partial_offload,
    check_super_offload,
    cpu_adam_builds,
    require_async_io,
    require_quantizer,
)
from finetune.kernels.probes import Probe
from finetune.kernels.selection import KernelChoice, choose_kernels
from finetune.models.fusion import Fusion
from finetune.models.spec import ModelSpec
from finetune.planner.plan import Plan
from finetune.training.run_spec import RunSpec


@dataclass(frozen=True)
class RunSetup:
    """What the recipe's `auto` settings came to on this hardware."""

    plan: Plan
    cpu_adam: bool
    """Whether the optimizer is DeepSpeed's compiled Adam for the CPU."""
    kernels: KernelChoice


def choose_setup(spec: RunSpec, group: Group) -> RunSetup:
    """Make the choices. All ranks call this together, and get the same result."""
    recipe, zero, stored = spec.recipe, spec.zero, spec.model.weights.stored.dtype
    zero.check_counts(recipe, group.size, spec.total_steps)
    if (hardware := group.hardware()).local_ranks == hardware.ranks:
        zero = zero.on_one_machine()
    require_quantizer(zero.quantizing_keys(), zero.path, group)
    bf16_works = all(group.all_gather_object(has_bf16(group.device)))
    precision = choose_precision(zero.allowed(recipe), stored, group.device, bf16_works)
    kernels = checked_kernels(spec, DTYPES[precision], group)
    plan = Plan(recipe, zero, spec.model, spec.planned_data, hardware, precision, stored, kernels.fast, spec.frozen)
    check_config(plan.engine_config(), zero.path)
    if "nvme" in (zero.offload("optimizer"), zero.offload("param")):
        require_async_io(group)
    cpu_adam = bool(zero.offload("optimizer")) and cpu_adam_builds(group)
    check_partial_offload(plan.engine_config(), zero.path, cpu_adam=cpu_adam)
    check_super_offload(plan.engine_config(), zero.path, cpu_adam=cpu_adam)
    return RunSetup(plan, cpu_adam, kernels)


def checked_kernels(spec: RunSpec, dtype: torch.dtype, group: Group) -> KernelChoice:
    """Compile the fast kernels at this model's sizes, and keep those that agree with the plain operations."""
    if spec.recipe.model.kernels == "torch":
        return KernelChoice()
    probes = _probes(spec.model, spec)
    if spec.frozen and spec.frozen.role == "teacher":
        probes += _probes(spec.frozen.spec, spec)
    if (temperature := spec.recipe.rollout.temperature) != 1:
        probes = [
            Probe(each.kernel, (each.sizes[0], each.sizes[1].at(temperature)))
            if each.kernel == "cross_entropy"
            else each
            for each in probes
        ] + probes
    return choose_kernels(list(dict.fromkeys(probes)), dtype, group)


def _probes(model: ModelSpec, spec: RunSpec) -> list[Probe]:
    # No block is fused when its weights come from NVMe, so only the head and the attention are left to check.
    on_nvme, fusion = spec.zero.offload("param") == "nvme", Fusion(model.family, packs=model.has_packed_attention)
    return fusion.probes(model.meta_model, lambda name: on_nvme or model.frozen_modules.holds(name))
