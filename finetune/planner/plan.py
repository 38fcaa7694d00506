"""The fastest tactics that fit, among those that the recipe leaves open."""

from bisect import bisect_left
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import product
from typing import Any

import torch

from finetune.config.deepspeed_file import engine_config
from finetune.config.schema import Precision
from finetune.distributed.hardware import GIB, Hardware
from finetune.distributed.precision import DTYPES
from finetune.kernels import FastKernels
from finetune.models.frozen_encoder import SWEEP_IMAGES
from finetune.planner.memory import Memory, MemoryModel, MemoryStrategy
from finetune.planner.model_stats import ModelStats
from finetune.planner.outline import Outline
from finetune.planner.workload import Workload

_MICRO_BATCH_SIZES = tuple(size << shift for shift in range(8) for size in (192, 256))
# What a pass costs besides its tokens, in tokens. They only rank settings, so their order of magnitude is enough.
_MICRO_BATCH_COST = {"gathered": 200, "partitioned": 2000, "cpu": 8000, "nvme": 30_000}
_CPU_OVERHEAD_SHARE = 0.1
# Most of the time that a streamed vision encoder's weights take to arrive is hidden behind its computation.
_STREAMED_SHARE = 0.25
# Memory is not spent on a smaller gain in speed than this.
_WORTHWHILE = 1.01
# On the CPU, `auto` spends only this share of the machine: other programs live there too.
_CPU_SHARE = 0.25
# The CUDA context and NCCL take about a GiB, and the allocator leaves holes.
_GPU_SHARE, _GPU_RESERVE = 0.94, GIB


@dataclass(frozen=True)
class _Option:
    strategy: MemoryStrategy
    cost: float
    memory: Memory
    """In the fullest pass that any order of the data could bring."""


class Plan:
    def __init__(
        self,
        outline: Outline,
        hardware: Hardware,
        precision: Precision,
        stored: torch.dtype,
        fast: FastKernels = frozenset(),
    ) -> None:
        self.outline, self.hardware, self.precision, self.stored = outline, hardware, precision, stored
        self.fast = fast
        self.stats = ModelStats(outline, DTYPES[precision].itemsize, varlen_attention="attention" in fast)
        self.workload = Workload(self.stats, hardware.ranks)
        can_map = stored == DTYPES[precision] and not outline.quantized
        self._models = {
            keeps: MemoryModel(self.stats, hardware, fast, keeps_gathered=keeps, can_map=can_map)
            for keeps in self._keeping()
        }
        options = list(self._options())
        if fitting := [option for option in options if self._is_affordable(option.memory)]:
            fastest = min(option.cost for option in fitting)
            options = [option for option in fitting if option.cost <= _WORTHWHILE * fastest]
        else:
            # Offloading is slow, and on the CPU the run may well fit without it.
            plain = [option for option in options if not option.strategy.offloads_activations]
            options = [option for option in plain if self._fits(option.memory)] or options
        chosen = min(options, key=lambda option: (option.memory.device_bytes, option.cost))
        self.strategy, self.cost = chosen.strategy, chosen.cost
        model = self._models[self.strategy.keeps_gathered]
        self.maps_weights, self.encoder_weights = model.maps_weights, model.encoder_weights(self.strategy)

    @cached_property
    def memory(self) -> Memory:
        """In the largest step of this run."""
        shapes = self.workload.fullest(self.strategy.micro_batch_tokens)
        # No pass can be the fullest unless it leads in one of these.
        keys = ("tokens", "supervised", "longest", "image_tokens")
        leading = {max(shapes, key=lambda shape: getattr(shape, key)) for key in keys}
        found = (self._models[self.strategy.keeps_gathered].predict(self.strategy, shape) for shape in leading)
        return max(found, key=lambda memory: (memory.device_bytes, memory.host_bytes))

    @property
    def fits(self) -> bool:
        return self._fits(self.memory)

    @property
    def gathers_by_block(self) -> bool:
        """Whether the frozen weights are partitioned. Otherwise every rank holds the whole model."""
        return self.outline.zero.stage == 3 and not self.strategy.keeps_gathered

    def engine_config(self) -> dict[str, Any]:
        sizes = self.stats.sizes(keeps_gathered=self.strategy.keeps_gathered)
        return engine_config(self.outline.zero, self.outline.recipe, self.precision, sizes, self.hardware.ranks)

    @property
    def has_room(self) -> bool:
        """Whether the ranks' processes together leave most of the host free."""
        return self.memory.host_bytes <= _CPU_SHARE * (self.hardware.host_bytes or 0)

    @property
    def checkpoint_bytes(self) -> int:
        """Each trained element's weight and two moments, in fp32."""
        return 12 * int(self.stats.trained.sum())

    @property
    def usable_bytes(self) -> float:
        """For tensors, on one device."""
        asked, card = self.outline.recipe.train.device_memory_gib, self.hardware.gpu_bytes
        if card is None:
            return asked * GIB if asked else float("inf")
        return min(card, asked * GIB if asked else card) * _GPU_SHARE - _GPU_RESERVE

    @staticmethod
    def gpu_bytes_for(tensor_bytes: float) -> float:
        return (tensor_bytes + _GPU_RESERVE) / _GPU_SHARE

    def _fits(self, memory: Memory) -> bool:
        host = self.hardware.host_bytes
        return memory.device_bytes <= self.usable_bytes and (host is None or memory.host_bytes <= host)

    def _is_affordable(self, memory: Memory) -> bool:
        hardware = self.hardware
        if hardware.gpu_bytes or self.outline.recipe.train.device_memory_gib:
            return memory.device_bytes <= self.usable_bytes
        return memory.device_bytes * hardware.local_ranks <= _CPU_SHARE * (hardware.host_bytes or 0)

    def _keeping(self) -> list[bool]:
        if not self.outline.zero.leaves_gathering_open():
            return [False]
        if self.hardware.ranks == 1:
            return [True]
        # Whoever quantizes is short of memory, and such weights are cheap to gather.
        return [False] if self.outline.quantized else [True, False]

    def _options(self) -> Iterator[_Option]:
        train, blocks = self.outline.recipe.train, len(self.stats.recomputable)
        asked = train.activation_checkpointing
        has_encoder = bool(self.hardware.gpu_bytes and self.stats.stages and self.workload.most_in_a_step[1])
        for max_tokens, keeps, keeps_encoder in product(
            self._micro_batch_sizes(), self._models, sorted({False, has_encoder})
        ):
            strategy = MemoryStrategy(max_tokens, blocks, False, keeps, keeps_encoder)
            if asked in ("auto", "offload"):
                yield self._option(replace(strategy, offloads_activations=True))
            if asked == "auto":
                yield self._recomputing_least(strategy)
            elif asked != "offload":
                yield self._option(replace(strategy, recomputed=blocks if asked else 0))

    def _recomputing_least(self, strategy: MemoryStrategy) -> _Option:
        def option(count: int) -> _Option:
            return self._option(replace(strategy, recomputed=count))

        counts = range(len(self.stats.recomputable))
        return option(bisect_left(counts, True, key=lambda count: self._is_affordable(option(count).memory)))

    def _micro_batch_sizes(self) -> list[int]:
        """At 1, every sequence runs alone."""
        asked = self.outline.recipe.train.micro_batch_tokens if self.outline.packs else 1
        if asked != "auto":
            return [asked]
        longest, most = self.workload.longest, self.workload.most_in_a_step[0]
        return sorted({longest, *(min(size, most) for size in _MICRO_BATCH_SIZES if size > longest)})

    def _option(self, strategy: MemoryStrategy) -> _Option:
        memory = self._models[strategy.keeps_gathered].predict(
            strategy, self.workload.bound(strategy.micro_batch_tokens)
        )
        return _Option(strategy, self._cost(strategy), memory)

    def _cost(self, strategy: MemoryStrategy) -> float:
        """The time of a step, in that of a token."""
        stats, zero = self.stats, self.outline.zero
        passes, tokens = self.workload.typical(strategy.micro_batch_tokens)
        # The forward pass is half the work for a frozen weight, and a third for a trained one.
        forward = 1 / 3 if stats.trained.sum() > stats.frozen.sum() else 1 / 2
        again = strategy.recomputed / max(len(stats.recomputable), 1) + strategy.offloads_activations
        is_whole = strategy.keeps_gathered or zero.stage < 3
        each = _MICRO_BATCH_COST[zero.offload("param") or ("gathered" if is_whole else "partitioned")]
        # A pass reads all experts, and a token meets a few.
        sparsity = sum(block.operands for block in stats.blocks) / stats.work
        share = 1 if self.hardware.gpu_bytes else _CPU_OVERHEAD_SHARE
        sweeps = 0 if strategy.keeps_encoder else -(-self.workload.most_in_a_step[1] // SWEEP_IMAGES)
        streaming = sweeps * _STREAMED_SHARE * _MICRO_BATCH_COST["cpu"] * sum(stats.stages) / stats.work
        return tokens * (1 + forward * again) + (passes * each * sparsity + streaming) * share
