"""Choosing a run's kernels and memory plan, and building its engine."""

import re
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass
from functools import partial

import torch
from torch import nn
from transformers import PreTrainedModel

from finetune.checkpoint.shards import Checkpoint
from finetune.data.batch import MicroBatch
from finetune.distributed.group import Group
from finetune.distributed.hardware import out_of_memory_advice
from finetune.distributed.precision import DTYPES, choose_precision, has_bf16
from finetune.distributed.zero.construction import (
    build_partitioned,
    check_materialized,
    linear_restored,
    partition,
)
from finetune.distributed.zero.engine import Engine, check_config
from finetune.distributed.zero.flat import FlatAdapters
from finetune.distributed.zero.gather import gather_by_block
from finetune.distributed.zero.optimizer import cpu_adam_builds, make_adamw, require_async_io
from finetune.distributed.zero.slices import WEIGHT, TensorRange
from finetune.kernels import FastKernels
from finetune.kernels.attention import suits_varlen_attention
from finetune.kernels.cross_entropy import LogitRule
from finetune.kernels.probes import Probe
from finetune.kernels.selection import KernelChoice, choose_kernels
from finetune.models.activation_checkpointing import recompute_in_backward
from finetune.models.adapter import LORA_TENSOR
from finetune.models.causal_lm import CausalLM, Wanted, check_against_own_forward
from finetune.models.family import find_blocks
from finetune.models.frozen_inputs import FrozenInputs
from finetune.models.fusion import Fusion, is_rms_norm
from finetune.models.lora import adapted_parameters
from finetune.models.quantization import QuantizedWeights, quantize
from finetune.models.spec import load_values
from finetune.planner.advice import after_running_out
from finetune.planner.plan import Plan
from finetune.storage.tensors import TensorSource, first_holding
from finetune.training.run_spec import Job
from finetune.training.runner import Runner


@dataclass(frozen=True)
class RunSetup:
    """What "auto" came to on this hardware."""

    plan: Plan
    cpu_adam: bool
    kernels: KernelChoice


def choose_setup(job: Job, group: Group) -> RunSetup:
    recipe, zero = job.recipe, job.zero
    zero.check_counts(recipe, group.size, job.total_steps)
    bf16_works = all(group.all_gather_object(has_bf16(group.device)))
    precision = choose_precision(zero.allowed(recipe), job.weights.stored.dtype, group.device, bf16_works)
    kernels = checked_kernels(job, DTYPES[precision], group)
    plan = Plan(job, group.hardware(), precision, job.weights.stored.dtype, kernels.fast)
    check_config(plan.engine_config(), zero.path)
    if "nvme" in (zero.offload("optimizer"), zero.offload("param")):
        require_async_io(group)
    return RunSetup(plan, bool(zero.offload("optimizer")) and cpu_adam_builds(group), kernels)


@contextmanager
def assembled(job: Job, setup: RunSetup, group: Group, checkpoint: Checkpoint | None) -> Iterator[Runner]:
    plan, device = setup.plan, group.device
    dtype, config = DTYPES[plan.precision], plan.engine_config()
    sources: list[TensorSource] = [checkpoint] if checkpoint else []
    sources += [QuantizedWeights([job.weights], job.quantized, dtype, device), job.initial_adapter, job.weights]

    with out_of_memory_advice(partial(after_running_out, plan)), linear_restored():
        model, trained, adapters = _build(job, plan, device)
        inputs = FrozenInputs(job.frozen_modules, model, job.weights, dtype, device, job.recipe.data.feature_cache_gib)
        inputs.encoder.weights_on = plan.encoder_weights
        load_values(model, sources, dtype, device, job.weights if plan.maps_weights else None, together=True)
        if adapters:
            adapters.load(partial(_read_weight, sources))
        check_materialized(model, partitioned=plan.gathers_by_block)
        _arrange_blocks(model, job, plan, device)
        optimized = [*trained.values(), *(adapters.parameters() if adapters else ())]
        optimizer = make_adamw(optimized, job.recipe.train, cpu_adam=setup.cpu_adam)
        scorer = CausalLM(model, job.pretrained.family, plan.fast).train()
        engine = Engine(scorer, trained, adapters, optimizer, config, gathers_by_block=plan.gathers_by_block)
        with closing(engine):
            group.on_all_ranks(lambda: _load_optimizer(engine, sources, checkpoint))
            if not job.pretrained.family.verified:
                _check_forward(engine, job, plan, group)
            yield Runner(job, plan, engine, inputs, group)
        inputs.finish_writing()


def _build(
    job: Job, plan: Plan, device: torch.device
) -> tuple[PreTrainedModel, dict[str, torch.nn.Parameter], FlatAdapters | None]:
    """Return the model without values, its trained parameters that are not flat, and its flat adapters."""
    dtype, config = DTYPES[plan.precision], plan.engine_config()
    trained: dict[str, torch.nn.Parameter] = {}

    def build() -> PreTrainedModel:
        model = job.pretrained.construct(dtype)
        trained.update(job.tuning.apply(model))
        quantize(model, job.quantized, dtype)
        return model

    reads_weights = bool(job.pretrained.family.remote_logits)
    model = build_partitioned(config, build, reads_weights=reads_weights) if plan.gathers_by_block else build()
    adapters = None
    if plan.stats.flat:
        tensors = {name: trained.pop(name) for name in list(trained) if LORA_TENSOR.fullmatch(name)}
        adapters = FlatAdapters(model, tensors, dtype, device)
        partition(config, adapters.parameters())
    if not plan.gathers_by_block:
        partition(config, trained.values())
    return model, trained, adapters


def _arrange_blocks(model: PreTrainedModel, job: Job, plan: Plan, device: torch.device) -> None:
    blocks = {block.name: model.get_submodule(block.name) for block in plan.stats.blocks}
    offloads = plan.strategy.offloads_activations
    fuse(model, job, plan.fast, tiles_mlp=offloads)
    if plan.gathers_by_block:
        # From NVMe, each tensor in flight takes one of a few large pinned buffers, and a block has too many.
        units = {} if job.zero.offload("param") == "nvme" else dict(blocks)
        adapted = adapted_parameters(model)
        for name, module in model.named_modules():
            must = name in adapted or re.search(job.pretrained.family.gathered_whole, name)
            if must and not name.startswith(tuple(f"{unit}." for unit in units)):
                units[name] = module
        gather_by_block(units.values())
    recomputed = plan.stats.recomputable[: plan.strategy.recomputed]
    recompute_in_backward((blocks[name] for name in recomputed), device if offloads else None)


def _read_weight(sources: Sequence[TensorSource], part: TensorRange) -> torch.Tensor:
    return first_holding(sources, part.name).read(part.name, part.start, part.stop)


def _load_optimizer(engine: Engine, sources: Sequence[TensorSource], checkpoint: Checkpoint | None) -> None:
    """DeepSpeed made its fp32 weights from the model's rounded ones. Ours come from the source again."""

    def read(part: TensorRange, kind: str) -> torch.Tensor:
        if checkpoint:
            return checkpoint.read(part.name, part.start, part.stop, kind)
        return _read_weight(sources, part) if kind == WEIGHT else torch.zeros(())

    engine.state.load(read, checkpoint.manifest.progress.updates if checkpoint else 0)
    engine.load_scaler_state(checkpoint.manifest.progress.loss_scaler if checkpoint else None)


def _check_forward(engine: Engine, job: Job, plan: Plan, group: Group) -> None:
    def score(batch: MicroBatch, wanted: Wanted) -> torch.Tensor:
        return engine(batch=batch.to(group.device), wanted=wanted)

    ids, is_fp32 = job.data.train.tokens(0).input_ids, plan.precision == "fp32"
    with engine.evaluating():
        group.on_all_ranks(
            lambda: check_against_own_forward(score, job.pretrained, ids, packs=job.packs, is_fp32=is_fp32)
        )


def checked_kernels(job: Job, dtype: torch.dtype, group: Group) -> KernelChoice:
    """Compile the fast kernels at this model's sizes, and keep those that agree with the plain operations."""
    if job.recipe.model.kernels == "torch":
        return KernelChoice()
    return choose_kernels(list(dict.fromkeys(_probes(job))), dtype, group)


def fuse(model: nn.Module, job: Job, fast: FastKernels, *, tiles_mlp: bool) -> None:
    """Give the model's modules their fused forward methods."""
    Fusion(fast, job.packs, job.pretrained.family.is_known, tiles_mlp).apply(_fused_modules(model, job))


def _fused_modules(model: nn.Module, job: Job) -> Iterator[nn.Module]:
    """Yield the modules of the blocks, and the norms between them. From NVMe no block is gathered as a whole."""
    if job.zero.offload("param") == "nvme":
        return
    blocks = tuple(f"{name}." for name in find_blocks(model))
    for name, module in model.named_modules():
        if (f"{name}.".startswith(blocks) or is_rms_norm(module)) and not job.frozen_modules.holds(name):
            yield module


def _probes(job: Job) -> Iterator[Probe]:
    model = job.meta_model
    yield from Fusion(packs=job.packs).probes(_fused_modules(model, job))
    if job.pretrained.family.remote_logits:
        return
    yield Probe("cross_entropy", (len(model.get_output_embeddings().weight), LogitRule.of(model.config)))
    if job.packs and (shape := job.pretrained.family.attention_shape(model.config.get_text_config())):
        heads, kv_heads, key_dim, value_dim = shape
        if suits_varlen_attention(key_dim, value_dim):
            yield Probe("attention", (heads, kv_heads, key_dim))
