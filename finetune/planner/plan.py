"""`Plan`: the fastest memory strategy that fits the hardware, among those that the recipe leaves open."""

from bisect import bisect_left
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple

import torch

from finetune.config.deepspeed_file import DeepSpeedFile, engine_config
from finetune.config.schema import Precision, Recipe
from finetune.data.dataset import Dataset
from finetune.distributed.hardware import GIB, Hardware
from finetune.distributed.precision import DTYPES
from finetune.kernels import FastKernels
from finetune.models.build import Placement, TrainingLayout
from finetune.models.frozen_encoder import SWEEP_IMAGES
from finetune.models.owned_experts import ExpertHome
from finetune.models.spec import ModelSpec
from finetune.planner.experts import exchanged_elements, expert_rank_choices, owns_experts
from finetune.planner.memory import Memory, MemoryModel, MemoryStrategy
from finetune.planner.model_stats import ModelStats
from finetune.planner.workload import Workload

_MICRO_BATCH_SIZES = tuple(size << shift for shift in range(8) for size in (192, 256))
# The fixed cost of a micro-batch, in tokens, by where the weights are. These only rank settings, so their order of
# magnitude is enough.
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


class _Option(NamedTuple):
    strategy: MemoryStrategy
    memory: Memory
    """For the fullest micro-batch that any order of the data could bring."""


@dataclass
class Plan:
    """Constructing a plan chooses its `strategy`.

    `dataclasses.replace` plans again with other hardware, another DeepSpeed file, precision or memory setting. Such
    plans share what they have counted, so the model and the batches must stay the same.
    """

    recipe: Recipe
    zero: DeepSpeedFile
    model: ModelSpec
    dataset: Dataset
    hardware: Hardware
    precision: Precision
    stored: torch.dtype
    """The dtype of the weights in the model's files."""
    fast: FastKernels = frozenset()
    known_stats: dict[tuple[Path, Precision, bool], ModelStats] = field(default_factory=dict, repr=False)
    """These are by the DeepSpeed file, the precision, and whether the ranks own their experts."""
    known_workloads: dict[int, Workload] = field(default_factory=dict, repr=False)
    """These are by the number of data ranks."""

    def __post_init__(self) -> None:
        expert_ranks = expert_rank_choices(self.recipe, self.model, self.zero, self.hardware.ranks)
        # Until a strategy is chosen, only those sizes are used that do not depend on it.
        self.stats = self._stats_for(expert_ranks[0])
        if (ranks := self.hardware.dims.data) not in self.known_workloads:
            self.known_workloads[ranks] = Workload(self.stats, self.dataset, self.recipe.train, ranks)
        self.workload = self.known_workloads[ranks]
        shardings = product(self._may_keep_gathered(), expert_ranks)
        self._memory_models = {sharding: self._new_memory_model(*sharding) for sharding in shardings}
        options = list(self._options())
        if fitting := [option for option in options if self._is_affordable(option.memory)]:
            fastest = min(self._cost(option.strategy) for option in fitting)
            options = [option for option in fitting if self._cost(option.strategy) <= _WORTHWHILE * fastest]
        else:
            # Offloading is slow, and on the CPU the run may well fit without it.
            plain = [option for option in options if not option.strategy.offloads_activations]
            options = [option for option in plain if self._fits(option.memory)] or options
        # A cost takes packing to find, so it is asked only of the strategies that are still in the running.
        least = min(option.memory.device_bytes for option in options)
        smallest = [option.strategy for option in options if option.memory.device_bytes == least]
        self.strategy = min(smallest, key=self._cost)
        self.stats = self._stats_for(self.strategy.expert_ranks)

    @property
    def cost(self) -> float:
        """The estimated time of a step, where one token's forward and backward pass takes 1."""
        return self._cost(self.strategy)

    @cached_property
    def memory(self) -> Memory:
        """The predicted memory in the largest step of this run."""
        shapes = self.workload.fullest(self.strategy.micro_batch_tokens)
        # No micro-batch can be the fullest unless it leads in one of these.
        keys = ("tokens", "supervised", "longest", "image_tokens")
        leading = {max(shapes, key=lambda shape: getattr(shape, key)) for key in keys}
        found = (self._memory_model(self.strategy).predict(self.strategy, shape) for shape in leading)
        return max(found, key=lambda memory: (memory.device_bytes, memory.host_bytes))

    @property
    def fits(self) -> bool:
        """Whether both the device and the host have enough memory."""
        # The advice asks this of many plans that are far too large, and their floor shows so without any packing.
        floor = self._memory_model(self.strategy).predict(self.strategy, self.workload.floor)
        return floor.device_bytes <= self.usable_bytes and self._fits(self.memory)

    @property
    def gathers_by_block(self) -> bool:
        """Whether the frozen weights are partitioned. Otherwise every rank holds the whole model."""
        return self.zero.stage == 3 and not self.strategy.keeps_gathered

    @cached_property
    def reads_files_in_a_step(self) -> bool:
        """Whether a step's gradient depends on files that are read during it: images, or memory-mapped weights."""
        maps_weights = self._memory_model(self.strategy).maps_weights or self.expert_home == "files"
        return bool(self.dataset.images.any()) or maps_weights

    @property
    def expert_home(self) -> ExpertHome | None:
        """Where a rank keeps the frozen routed experts that it owns, or None if they are held like other weights."""
        return self._memory_model(self.strategy).expert_home

    def engine_config(self) -> dict[str, Any]:
        """Return the DeepSpeed config, with every `auto` filled in."""
        return self._config(self.stats, self.strategy.keeps_gathered)

    def placement(self, device: torch.device) -> Placement:
        """Return the plan in the form that `build_model` takes."""
        strategy, memory_model = self.strategy, self._memory_model(self.strategy)
        layout = TrainingLayout(
            dims=replace(self.hardware.dims, experts=strategy.expert_ranks),
            engine_config=self.engine_config(),
            gathers_by_block=self.gathers_by_block,
            flat_adapters=bool(self.stats.flat),
            maps_weights=memory_model.maps_weights,
            on_nvme=self.zero.offload("param") == "nvme",
            encoder_weights=memory_model.encoder_weights(strategy),
            expert_home=memory_model.expert_home,
            blocks=[block.name for block in self.stats.blocks],
            recomputed=self.stats.recomputable[: strategy.recomputed],
            offloads_activations=strategy.offloads_activations,
        )
        model, cache_gib, dtype = self.recipe.model, self.recipe.data.feature_cache_gib, DTYPES[self.precision]
        return Placement(
            device, dtype, model.quantize, cache_gib, self.fast, layout, quantize_experts=model.quantize_experts
        )

    @property
    def has_room(self) -> bool:
        """Whether the ranks' processes together leave most of the host's memory free."""
        return self.memory.host_bytes <= _CPU_SHARE * (self.hardware.host_bytes or 0)

    @property
    def checkpoint_bytes(self) -> int:
        """The size of a checkpoint, which has each trained element's weight and two moments in fp32."""
        return 12 * int(self.stats.trained.sum())

    @property
    def usable_bytes(self) -> float:
        """The memory that one device has for tensors."""
        asked, gpu = self.recipe.train.device_memory_gib, self.hardware.gpu_bytes
        limit = asked * GIB if asked else float("inf")
        return limit if gpu is None else min(gpu, limit) * _GPU_SHARE - _GPU_RESERVE

    @staticmethod
    def gpu_bytes_for(tensor_bytes: float) -> float:
        """Return the size of a GPU that has room for that many bytes of tensors."""
        return (tensor_bytes + _GPU_RESERVE) / _GPU_SHARE

    def _stats_for(self, expert_ranks: int) -> ModelStats:
        owns = owns_experts(self.zero, expert_ranks, self.hardware.ranks)
        if (key := (self.zero.path, self.precision, owns)) not in self.known_stats:
            given = self.model, self.recipe, self.zero, DTYPES[self.precision].itemsize
            self.known_stats[key] = ModelStats(*given, varlen="attention" in self.fast, owns_experts=owns)
        return self.known_stats[key]

    def _new_memory_model(self, keeps_gathered: bool, expert_ranks: int) -> MemoryModel:
        stats, is_stored_dtype = self._stats_for(expert_ranks), self.stored == DTYPES[self.precision]
        config = self._config(stats, keeps_gathered)
        return MemoryModel(
            stats, config, self.hardware, self.fast, keeps_gathered, expert_ranks, is_stored_dtype=is_stored_dtype
        )

    def _memory_model(self, strategy: MemoryStrategy) -> MemoryModel:
        return self._memory_models[strategy.keeps_gathered, strategy.expert_ranks]

    def _config(self, stats: ModelStats, keeps_gathered: bool) -> dict[str, Any]:
        sizes = stats.sizes(keeps_gathered=keeps_gathered)
        return engine_config(self.zero, self.recipe, self.precision, sizes, self.hardware.ranks)

    def _fits(self, memory: Memory) -> bool:
        host = self.hardware.host_bytes
        return memory.device_bytes <= self.usable_bytes and (host is None or memory.host_bytes <= host)

    def _is_affordable(self, memory: Memory) -> bool:
        if self.hardware.gpu_bytes or self.recipe.train.device_memory_gib:
            return memory.device_bytes <= self.usable_bytes
        return memory.device_bytes * self.hardware.local_ranks <= _CPU_SHARE * (self.hardware.host_bytes or 0)

    def _may_keep_gathered(self) -> list[bool]:
        if not self.zero.leaves_gathering_open():
            return [False]
        if self.hardware.ranks == 1:
            return [True]
        # Whoever quantizes is short of memory, and such weights are cheap to gather.
        return [False] if self.stats.quantized.tensors else [True, False]

    def _options(self) -> Iterator[_Option]:
        asked, blocks = self.recipe.train.activation_checkpointing, len(self.stats.recomputable)
        has_encoder = bool(self.hardware.gpu_bytes and self.stats.stages and self.workload.step_images)
        for max_tokens, (keeps, expert_ranks), keeps_encoder in product(
            self._micro_batch_sizes(), self._memory_models, sorted({False, has_encoder})
        ):
            strategy = MemoryStrategy(max_tokens, blocks, False, keeps, keeps_encoder, expert_ranks)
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
        if not self._is_affordable((leanest := option(len(counts))).memory):
            return leanest
        return option(bisect_left(counts, True, key=lambda count: self._is_affordable(option(count).memory)))

    def _micro_batch_sizes(self) -> list[int]:
        """List the token limits to try. With a limit of 1, every sequence runs alone."""
        asked = self.recipe.train.micro_batch_tokens if self.model.packs else 1
        if asked != "auto":
            return [asked]
        longest, most = self.workload.longest, self.workload.step_tokens
        return sorted({longest, *(min(size, most) for size in _MICRO_BATCH_SIZES if size > longest)})

    def _option(self, strategy: MemoryStrategy) -> _Option:
        shape = self.workload.bound(strategy.micro_batch_tokens)
        memory = self._memory_model(strategy).predict(strategy, shape)
        return _Option(strategy, memory)

    def _cost(self, strategy: MemoryStrategy) -> float:
        """Estimate the time of a step, where one token's forward and backward pass takes 1."""
        stats = self.stats
        micro_batches, tokens = self.workload.typical(strategy.micro_batch_tokens)
        # The forward pass is half the work for a frozen weight, and a third for a trained one.
        forward = 1 / 3 if stats.trained.sum() > stats.frozen.sum() + stats.routed else 1 / 2
        again = strategy.recomputed / max(len(stats.recomputable), 1) + strategy.offloads_activations
        is_whole = strategy.keeps_gathered or self.zero.stage < 3
        each = _MICRO_BATCH_COST[self.zero.offload("param") or ("gathered" if is_whole else "partitioned")]
        # A micro-batch reads all experts, while a token is routed to a few.
        reading: float = each * sum(block.operands for block in stats.blocks)
        if home := self._memory_model(strategy).expert_home:
            own = _MICRO_BATCH_COST["gathered" if home == "device" else "cpu"] / strategy.expert_ranks
            reading += (own - each) * sum(block.experts for block in stats.blocks)
        # A partitioned weight travels twice in a micro-batch.
        exchanging = tokens * exchanged_elements(stats, strategy.expert_ranks) * _MICRO_BATCH_COST["partitioned"] / 2
        share = 1 if self.hardware.gpu_bytes else _CPU_OVERHEAD_SHARE
        sweeps = 0 if strategy.keeps_encoder else -(-self.workload.step_images // SWEEP_IMAGES)
        streaming = sweeps * _STREAMED_SHARE * _MICRO_BATCH_COST["cpu"] * sum(stats.stages) / stats.active_weights
        return (
            tokens * (1 + forward * again)
            + ((micro_batches * reading + exchanging) / stats.active_weights + streaming) * share
        )
