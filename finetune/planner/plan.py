"""`Plan`: how a run will use its hardware, and how much memory that takes."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple

import torch

from finetune.chat.messages import UNLIMITED
from finetune.config.deepspeed_file import DeepSpeedFile, engine_config
from finetune.config.schema import Precision, Recipe
from finetune.data.dataset import Dataset
from finetune.data.loader import StepLayout
from finetune.distributed.hardware import GIB, Hardware
from finetune.distributed.parallel_dims import ParallelDims
from finetune.distributed.precision import DTYPES
from finetune.kernels import FastKernels
from finetune.models.activation_checkpointing import Recomputation
from finetune.models.build import Placement, TrainingLayout
from finetune.models.frozen_spec import FrozenSpec
from finetune.models.owned_experts import ExpertHome
from finetune.models.spec import ModelSpec
from finetune.planner.experts import expert_rank_choices, owns_experts
from finetune.planner.frozen import FrozenPlan
from finetune.planner.memory import Memory, MemoryModel, MemoryStrategy
from finetune.planner.model_stats import ModelStats
from finetune.planner.rollouts import RolloutMemory, RolloutStrategy
from finetune.planner.search import CPU_SHARE, Sharding, StrategySearch
from finetune.planner.sequence import also_for_teacher, sequence_rank_choices
from finetune.planner.workload import Workload

# The CUDA context and NCCL take about a GiB, and the allocator leaves holes.
_GPU_SHARE, _GPU_RESERVE = 0.94, GIB


class Tier(NamedTuple):
    """The strategy for the steps whose conversations all have at most `longest` tokens."""

    longest: int
    strategy: MemoryStrategy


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
    frozen: FrozenSpec | None = None
    """The teacher or the reference model, if the run has one."""
    known_stats: dict[tuple[Path, Precision, bool], ModelStats] = field(default_factory=dict, repr=False)
    """These are by the DeepSpeed file, the precision, and whether the ranks own their experts."""
    known_workloads: dict[tuple[ParallelDims, int], Workload] = field(default_factory=dict, repr=False)
    """These are by the grid of ranks and the limit on a conversation's tokens."""

    def __post_init__(self) -> None:
        ranks = self.hardware.ranks
        expert_ranks = expert_rank_choices(self.recipe, self.model, self.zero, ranks)
        self._sequence_ranks = sequence_rank_choices(self.recipe, self.model, ranks)
        if self.frozen and self.frozen.role == "teacher":
            self._sequence_ranks = also_for_teacher(self._sequence_ranks, self.recipe, self.frozen.spec, ranks)
        # Until a strategy is chosen, only those sizes are used that do not depend on it.
        self.stats = self._stats_for(expert_ranks[0])
        self.workload = self._workload(UNLIMITED, 1)
        weights = list(product(self._may_keep_gathered(), expert_ranks))
        self._memory_models = {each: self._new_memory_model(*each) for each in weights}
        has_encoder = bool(self.hardware.gpu_bytes and self.stats.stages and self.workload.step_images)
        shardings = [Sharding(*each, keeps) for each in weights for keeps in sorted({False, has_encoder})]
        self._search = self._search_within(UNLIMITED, shardings)
        self.strategy = self._search.choose()
        """The strategy for the steps with the longest conversations. It also settles where the weights are."""
        self.stats = self._stats_for(self.strategy.expert_ranks)

    @cached_property
    def tiers(self) -> list[Tier]:
        """`strategy`, and then cheaper ones for ever shorter conversations, so that a long one slows only its step."""
        top, limit = self.strategy, UNLIMITED
        tiers, sharding = [Tier(limit, top)], Sharding(top.keeps_gathered, top.expert_ranks, top.keeps_encoder)
        while tiers[-1].strategy.is_costly and (shorter := self._workload(limit, 1).shorter_limit()):
            strategy, limit = self._search_within(shorter, [sharding]).choose(), shorter
            if replace(strategy, micro_batch_tokens=0) != replace(tiers[-1].strategy, micro_batch_tokens=0):
                tiers.append(Tier(limit, strategy))
        return tiers

    def step_layouts(self, dataset: Dataset) -> list[StepLayout]:
        """Return how each tier divides and packs the steps of a dataset."""
        layouts = []
        for longest, strategy in self.tiers:
            packer = self._workload(longest, strategy.sequence_ranks).packer(dataset, strategy.micro_batch_tokens)
            layouts.append(StepLayout(longest, strategy.dims(self.hardware.ranks), packer))
        return layouts

    @property
    def cost(self) -> float:
        """The estimated time of a step under `strategy`, where one token's forward and backward pass takes 1."""
        return self._search.cost(self.strategy)

    @cached_property
    def memory(self) -> Memory:
        """The predicted memory in the largest step of this run."""
        found: list[Memory] = []
        for longest, strategy in self.tiers:
            shapes = self._workload(longest, strategy.sequence_ranks).fullest(strategy.micro_batch_tokens)
            # No micro-batch can be the fullest unless it leads in one of these.
            keys = ("tokens", "supervised", "longest", "image_tokens") if shapes else ()
            leading = {max(shapes, key=lambda shape: getattr(shape, key)) for key in keys}
            found += (self._memory_model(strategy).predict(strategy, shape, self.rollout_strategy) for shape in leading)
        fullest = max(found, key=lambda memory: (memory.device_bytes, memory.host_bytes))
        on_host = fullest if len(self.tiers) == 1 else max(found, key=lambda memory: memory.host_bytes)
        return replace(on_host, device=fullest.device)

    @cached_property
    def rollout_strategy(self) -> RolloutStrategy | None:
        """The fastest way to sample that fits beside the lasting tensors, or None if the ranks do not sample."""
        model = self._memory_model(self.strategy)
        if not model.rollouts:
            return None
        ways = model.rollouts.strategies(can_gather=self.gathers_by_block and self.zero.offload("param") != "nvme")
        shape = self._workload(UNLIMITED, self.strategy.sequence_ranks).bound(self.strategy.micro_batch_tokens)
        leanest = model.predict(self.strategy, shape)

        def fits(way: RolloutStrategy) -> bool:
            memory = model.predict(self.strategy, shape, way)
            return memory.device_bytes <= leanest.device_bytes or self._search.is_affordable(memory)

        return next(filter(fits, ways))

    @property
    def kv_cache_bytes(self) -> int:
        """The size of a rank's KV cache in the largest rollout."""
        rollouts = self._memory_model(self.strategy).rollouts
        return rollouts.kv_cache_bytes(self.rollout_strategy) if rollouts and self.rollout_strategy else 0

    @property
    def frozen_plan(self) -> FrozenPlan | None:
        """Where the teacher or the reference model lies."""
        return self._memory_model(self.strategy).frozen

    @property
    def fits(self) -> bool:
        """Whether both the device and the host have enough memory."""
        # The advice asks this of many plans that are far too large, and their floor shows so without any packing.
        shape = self._workload(UNLIMITED, self.strategy.sequence_ranks).floor
        floor = self._memory_model(self.strategy).predict(self.strategy, shape)
        return floor.device_bytes <= self.usable_bytes and self._search.fits(self.memory)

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
            dims=strategy.dims(self.hardware.ranks),
            engine_config=self.engine_config(),
            gathers_by_block=self.gathers_by_block,
            flat_adapters=bool(self.stats.flat),
            maps_weights=memory_model.maps_weights,
            on_nvme=self.zero.offload("param") == "nvme",
            encoder_weights=memory_model.encoder_weights(strategy),
            expert_home=memory_model.expert_home,
            blocks=[block.name for block in self.stats.blocks],
            tiers=[
                Recomputation(
                    frozenset(self.stats.recomputable[: each.recomputed]), each.tiles, each.offloads_activations
                )
                for _, each in self.tiers
            ],
        )
        model, cache_gib, dtype = self.recipe.model, self.recipe.data.feature_cache_gib, DTYPES[self.precision]
        return Placement(
            device, dtype, model.quantize, cache_gib, self.fast, layout, quantize_experts=model.quantize_experts
        )

    def frozen_placement(self, device: torch.device) -> Placement:
        """Return the placement of the teacher or the reference model."""
        frozen, trained = self.frozen_plan, self.placement(device)
        assert frozen
        assert trained.training
        layout = replace(
            trained.training,
            dims=replace(trained.training.dims, experts=frozen.expert_ranks),
            engine_config=frozen.zero_config(trained.training.engine_config),
            gathers_by_block=False,
            flat_adapters=False,
            maps_weights=False,
            encoder_weights="files",
            expert_home=self.expert_home if frozen.borrows_experts else frozen.expert_home,
            blocks=[block.name for block in frozen.stats.blocks],
            is_frozen=True,
        )
        settings = frozen.frozen.settings
        return replace(trained, quantize=settings.quantize, quantize_experts=settings.quantize_experts, training=layout)

    @property
    def has_room(self) -> bool:
        """Whether the ranks' processes together leave most of the host's memory free."""
        return self.memory.host_bytes <= CPU_SHARE * (self.hardware.host_bytes or 0)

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
        model = MemoryModel(
            stats, config, self.hardware, self.fast, keeps_gathered, expert_ranks, is_stored_dtype=is_stored_dtype
        )
        if self.recipe.train.objective_spec.prompts and not self.recipe.rollout.server:
            model.rollouts = RolloutMemory(stats, self.recipe, self.dataset, self.hardware.ranks)
        if self.frozen:
            is_stored_dtype = self.frozen.spec.stated_dtype == DTYPES[self.precision]
            model.add_frozen(FrozenPlan(self.frozen, self.recipe, stats, self.hardware, expert_ranks, is_stored_dtype))
        return model

    def _memory_model(self, strategy: MemoryStrategy) -> MemoryModel:
        return self._memory_models[strategy.keeps_gathered, strategy.expert_ranks]

    def _config(self, stats: ModelStats, keeps_gathered: bool) -> dict[str, Any]:
        sizes = stats.sizes(keeps_gathered=keeps_gathered)
        return engine_config(self.zero, self.recipe, self.precision, sizes, self.hardware.ranks)

    def _workload(self, limit: int, sequence_ranks: int) -> Workload:
        dims = ParallelDims(self.hardware.ranks // sequence_ranks, sequence_ranks)
        if (dims, limit) not in self.known_workloads:
            self.known_workloads[dims, limit] = Workload(self.stats, self.dataset, self.recipe, dims, limit)
        return self.known_workloads[dims, limit]

    def _search_within(self, limit: int, shardings: Sequence[Sharding]) -> StrategySearch:
        given = self.recipe.train, self.hardware, self.usable_bytes, self._memory_models
        return StrategySearch(*given, partial(self._workload, limit), shardings, self._sequence_ranks)

    def _may_keep_gathered(self) -> list[bool]:
        if not self.zero.leaves_gathering_open():
            return [False]
        if self.hardware.ranks == 1:
            return [True]
        # Whoever quantizes is short of memory, and such weights are cheap to gather.
        return [False] if self.stats.quantized.tensors else [True, False]
