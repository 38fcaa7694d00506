"""Where a teacher or a reference model lies, and the memory that it adds to a run."""

from typing import Any

from finetune.config.schema import Recipe
from finetune.distributed.hardware import Hardware
from finetune.models.borrowing import is_partitioned_when_frozen
from finetune.models.frozen_spec import FrozenSpec
from finetune.models.owned_experts import ExpertHome
from finetune.models.weights import plain_name
from finetune.planner.block_memory import BlockRun, forward_bytes
from finetune.planner.experts import ExpertMemory, owns_experts
from finetune.planner.model_stats import ModelStats


class FrozenPlan:
    """What it does not borrow is partitioned over all ranks, and is offloaded if the trained model's weights are."""

    def __init__(
        self,
        frozen: FrozenSpec,
        recipe: Recipe,
        trained: ModelStats,
        hardware: Hardware,
        expert_ranks: int,
        dtype_is_stored: bool,
    ) -> None:
        """`trained` are the sizes of the trained model, whose frozen experts are spread over `expert_ranks`."""
        self.frozen, self._hardware, zero, ranks = frozen, hardware, trained.zero, hardware.ranks
        self.offloads = bool(zero.offload("param"))
        self.partitions = ranks > 1 or self.offloads
        self.borrows_experts = frozen.borrows and bool(trained.frozen_moe)
        settings = recipe.model_copy(update={"model": frozen.settings})

        def stats(*, owns: bool) -> ModelStats:
            given = frozen.spec, settings, zero, trained.itemsize
            return ModelStats(*given, varlen=trained.varlen_attention, owns_experts=owns)

        self.stats = stats(owns=False)
        self.expert_ranks = expert_ranks if self.borrows_experts else self._own_expert_ranks(recipe)
        if self.stats.frozen_moe and owns_experts(zero, self.expert_ranks, ranks):
            self.stats = stats(owns=True)
        self._experts = ExpertMemory(self.stats, self.expert_ranks, hardware)
        self.expert_home: ExpertHome | None = self._experts.home(can_pin=False, is_stored_dtype=dtype_is_stored)
        self._count_weights(trained)

    def _own_expert_ranks(self, recipe: Recipe) -> int:
        """Spread the experts as widely as possible: sending them tokens costs far less than gathering them."""
        if not self.stats.frozen_moe or recipe.parallel.experts == 1:
            return 1
        ranks = self._hardware.ranks
        return max(
            count for count in range(1, ranks + 1) if ranks % count == 0 and count <= self.stats.frozen_moe[0].count
        )

    def _count_weights(self, trained: ModelStats) -> None:
        stats, spec, size = self.stats, self.frozen.spec, self.stats.itemsize
        lent = {plain_name(name) for name, each in trained.spec.meta_model.named_parameters() if not each.requires_grad}
        lent = {name for name in lent if self.frozen.borrows and not trained.spec.frozen_modules.holds(name)}
        lent -= spec.initial_adapter.specs.keys()
        whole = partitioned = 0
        for name, parameter in spec.meta_model.named_parameters():
            is_own = plain_name(name) not in lent and not spec.frozen_modules.holds(name)
            if parameter is stats.head:
                self.borrows_head = not is_own
            if is_own and self.partitions and is_partitioned_when_frozen(plain_name(name), parameter):
                partitioned += stats.stored_elements(parameter) * size // self._hardware.ranks
            elif is_own:
                whole += stats.stored_elements(parameter) * size
        whole += sum(buffer.nbytes for buffer in spec.meta_model.buffers()) * (not self.frozen.borrows)
        experts = 0 if self.borrows_experts or self.expert_home == "files" else self._experts.owned_bytes
        self.gathers = bool(partitioned)
        """Whether it has weights of its own to gather."""
        self.host_bytes = (partitioned + experts) * self.offloads
        self.device_bytes = whole + partitioned + experts - self.host_bytes

    def zero_config(self, engine_config: dict[str, Any]) -> dict[str, Any]:
        """Return the DeepSpeed config that partitions its weights. Only the precision comes from the engine's."""
        zero: dict[str, Any] = {"stage": 3 if self.partitions else 0, "stage3_param_persistence_threshold": 0}
        # One all-gather of a whole block would be unpacked into a second copy.
        zero["stage3_allgather_sequential"] = True
        if self.offloads:
            zero["offload_param"] = {"device": "cpu", "pin_memory": False}
        kept = {key: engine_config[key] for key in ("train_micro_batch_size_per_gpu", "bf16", "fp16")}
        return kept | {"zero_optimization": zero}

    def forward_bytes(self, run: BlockRun, *, lender_gathers: bool) -> tuple[int, int]:
        """Return the activations and the gathered weights at the fullest moment of its forward pass."""
        stats, size = self.stats, self.stats.itemsize
        activations = max(
            forward_bytes(
                block, run, size, self._experts.working_bytes(run.tokens, self.expert_home) if block.moe else 0
            )
            for block in stats.blocks
        )
        gathered = max(2 * max(block.weights for block in stats.blocks), stats.head.numel() * self._heads_at_once)
        gathered *= self.gathers or (self.frozen.borrows and lender_gathers)
        return activations, (gathered + stats.largest_quantized) * size

    @property
    def _heads_at_once(self) -> int:
        """A teacher's head is gathered for each micro-batch, while the copy of the one before is still there."""
        return 2 if self.frozen.role == "teacher" else 1

    def held_head_bytes(self, *, lender_gathers: bool) -> int:
        """Return the size of the gathered copy of a teacher's head, which the student's passes need."""
        is_copy = lender_gathers if self.borrows_head else self.gathers
        return self.stats.head.numel() * self.stats.itemsize * (is_copy and self.frozen.role == "teacher")
