"""The kernels of a run: which of its modules are fused, and the check of each fast kernel before step 1."""

from collections.abc import Iterator

import torch
from torch import nn

from finetune.kernels import FastKernels
from finetune.kernels.attention import suits_varlen_attention
from finetune.kernels.cross_entropy import LogitRule
from finetune.kernels.probes import Probe
from finetune.kernels.selection import KernelChoice, choose_kernels
from finetune.models.blocks import find_blocks
from finetune.models.fusion import Fusion, is_rms_norm
from finetune.runtime.group import Group
from finetune.training.job import Job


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
        if (f"{name}.".startswith(blocks) or is_rms_norm(module)) and not job.outside.holds(name):
            yield module


def _probes(job: Job) -> Iterator[Probe]:
    model = job.skeleton
    yield from Fusion(packs=job.packs).probes(_fused_modules(model, job))
    if job.pretrained.family.own_logits:
        return
    yield Probe("cross_entropy", (len(model.get_output_embeddings().weight), LogitRule.of(model.config)))
    if job.packs and (shape := job.pretrained.family.attention_shape(model.config.get_text_config())):
        heads, kv_heads, key_dim, value_dim = shape
        if suits_varlen_attention(key_dim, value_dim):
            yield Probe("attention", (heads, kv_heads, key_dim))
