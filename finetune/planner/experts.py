"""What the planner knows of frozen routed experts: over how many ranks they can be spread, and what that costs."""

from finetune.config.deepspeed_file import DeepSpeedFile
from finetune.config.schema import Recipe
from finetune.distributed.hardware import Hardware
from finetune.errors import UserError, counted
from finetune.kernels.experts import PIECE_ROWS
from finetune.models.moe import find_moe_blocks
from finetune.models.owned_experts import ExpertHome
from finetune.models.spec import ModelSpec
from finetune.planner.model_stats import ModelStats

_FP32 = 4
# A token's choices take this many bytes each while they are sorted.
_SORTING_BYTES = 40
# The hidden states travel twice in the forward pass. In the backward pass they travel once, and their gradients twice.
_EXCHANGES = 5


def expert_rank_choices(recipe: Recipe, model: ModelSpec, zero: DeepSpeedFile, ranks: int) -> list[int]:
    """Return the values of `parallel.experts` to choose from. Raise a `UserError` if the recipe's is impossible."""
    asked, blocks = recipe.parallel.experts, find_moe_blocks(model.family, model.meta_model)
    is_frozen = bool(blocks) and all(block.is_frozen for block in blocks)
    possible = [count for count in range(1, ranks + 1) if ranks % count == 0 and is_frozen and count <= blocks[0].count]
    if asked == "auto":
        # Whoever offloads to NVMe has no room for the experts on the host.
        return possible if possible and zero.offload("param") != "nvme" else [1]
    if asked == 1 or asked in possible:
        return [asked]
    if not blocks:
        reason = f"{model.path} has no routed experts that we can spread. Remove the key."
    elif not is_frozen:
        reason = "only frozen experts can be spread, and tune.language is full. Remove the key, or use lora."
    else:
        reason = (
            f"it must divide the {counted(ranks, 'rank')}, and not exceed the {blocks[0].count} experts of a layer. "
            f"The values that work are auto, {', '.join(map(str, possible))}."
        )
    raise UserError(f"parallel.experts is {asked}, but {reason}")


def owns_experts(zero: DeepSpeedFile, expert_ranks: int, ranks: int) -> bool:
    """Tell whether each rank owns its frozen experts. Otherwise they are held like the other frozen weights."""
    return expert_ranks > 1 or (ranks == 1 and zero.offload("param") == "cpu")


def exchanged_elements(stats: ModelStats, expert_ranks: int) -> float:
    """Return the elements that are sent for each token in a forward and a backward pass, if the routing is even."""
    other_ranks = (expert_ranks - 1) * (1 - (1 - 1 / expert_ranks) ** stats.experts_per_token)
    return _EXCHANGES * other_ranks * sum(block.hidden_size for block in stats.frozen_moe)


class ExpertMemory:
    """The memory of a model's frozen routed experts on the rank that has the most, under the worst routing."""

    def __init__(self, stats: ModelStats, expert_ranks: int, hardware: Hardware) -> None:
        self._stats, self._ranks, self._on_gpu = stats, expert_ranks, hardware.gpu_bytes is not None
        self._owns = bool(stats.frozen_moe) and owns_experts(stats.zero, expert_ranks, hardware.ranks)
        self._experts = stats.frozen_moe[0].count if stats.frozen_moe else 1
        self.owned_bytes = (
            stats.routed // self._experts * -(-self._experts // expert_ranks) * stats.itemsize * self._owns
        )

    def home(self, *, can_pin: bool, is_stored_dtype: bool) -> ExpertHome | None:
        """Say where a rank keeps the experts that it owns, if it owns any."""
        if not self._owns:
            return None
        if not self._stats.zero.offload("param"):
            return "device"
        if can_pin:
            return "pinned"
        kinds = {layout.kind for layout in self._stats.quantized.experts.values()}
        if kinds == {"FP8"} or (is_stored_dtype and not kinds):
            return "files"
        return "host" if self._on_gpu else "device"

    def working_bytes(self, tokens: int, home: ExpertHome | None) -> int:
        """Return the temporary memory of the backward pass, if all ranks' tokens choose this rank's experts."""
        block = self._stats.frozen_moe[0]
        stats, size, hidden, width = self._stats, self._stats.itemsize, block.hidden_size, block.intermediate_size
        received, is_spread = tokens * self._ranks, self._ranks > 1
        # The received inputs and gradients, and the fp32 sum of the results.
        lasting = received * (hidden * (2 * size * is_spread + _FP32) + stats.experts_per_token * _SORTING_BYTES)
        is_quantized, streams = bool(stats.quantized.experts), home not in (None, "device")
        at_once = block.at_once(copies=is_quantized or streams, on_gpu=self._on_gpu)
        stored = at_once * stats.routed // len(stats.frozen_moe) // block.count * size
        # A streamed piece arrives while the one before it is in use.
        weights = at_once * 3 * hidden * width * size * is_quantized + stored * streams * (2 - is_quantized)
        rows = min(received * min(stats.experts_per_token, at_once), PIECE_ROWS)
        piece = weights + rows * (hidden * (3 * size + _FP32 * (size < _FP32)) + 7 * width * size)
        return lasting + max(piece, received * hidden * size)
