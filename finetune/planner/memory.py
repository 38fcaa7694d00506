"""The memory model: how many bytes of tensors a rank holds at the fullest moment of a step."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

from finetune.distributed.hardware import GIB, Hardware
from finetune.distributed.parallel_dims import ParallelDims
from finetune.kernels import FastKernels
from finetune.kernels.cross_entropy import FP32_PIECES
from finetune.models.frozen_encoder import SWEEP_IMAGES, EncoderWeights
from finetune.models.frozen_inputs import WAITING_BYTES
from finetune.models.lm_head import chunk_elements
from finetune.planner.block_memory import BlockMemory, BlockRun, block_memory, forward_bytes
from finetune.planner.experts import ExpertMemory
from finetune.planner.frozen import FrozenPlan
from finetune.planner.model_stats import Block, ModelStats
from finetune.planner.rollouts import RolloutMemory, RolloutStrategy
from finetune.planner.workload import MicroBatchShape

PARTS = ("weights", "gradients", "optimizer", "activations", "logits", "buffers")
Bytes = Counter[str]
"""Bytes by the names in `PARTS`."""
# A vision encoder works on four patches for each image token that it gives the decoder.
_PATCHES = 4
_FP32 = 4
# DeepSpeed's CPU Adam sends bf16 weights to the GPU through two pinned buffers of 2**26 elements.
_ADAM_STAGING = 2 * 2 * 2**26
# The elements of one all-gather message, which is unpacked into a second copy.
_GATHERED_AT_ONCE = 50_000_000


@dataclass(frozen=True)
class MemoryStrategy:
    """The choices that trade memory for time."""

    micro_batch_tokens: int
    """The most tokens of a micro-batch on one rank."""
    recomputed: int
    """How many blocks have activation checkpointing, counted from the first that has a backward pass."""
    sequence_ranks: int
    """The number of ranks that share each micro-batch."""
    keeps_gathered: bool
    """Whether each rank keeps the frozen weights whole, although the stage is 3."""
    expert_ranks: int
    """The number of ranks over which the frozen routed experts are spread."""
    keeps_encoder: bool
    """Whether a frozen vision encoder stays on the GPU."""
    tiles: bool = False
    """Whether blocks run in tiles, and their attention a few heads at a time."""
    offloads_activations: bool = False

    @property
    def is_costly(self) -> bool:
        """Whether it spends time on saving activation memory."""
        return bool(self.recomputed) or self.sequence_ranks > 1

    def dims(self, ranks: int) -> ParallelDims:
        """Return how a job of that many ranks divides a step."""
        return ParallelDims(ranks // self.sequence_ranks, self.sequence_ranks, self.expert_ranks)


@dataclass(frozen=True)
class Memory:
    """A prediction, in bytes."""

    device: dict[str, int]
    """One device's tensors, by the names in `PARTS`. On the CPU, those are all of a rank's tensors."""
    host_bytes: int
    """The memory of one machine, with the processes of all its ranks."""
    mapped_bytes: int
    """Weights that are read from the model's files. The kernel keeps as many of them in memory as it has room for."""
    pinned_bytes: int
    """The part of one rank's host memory that is page-locked."""

    @property
    def device_bytes(self) -> int:
        """The total of `device`."""
        return sum(self.device.values())


def _rounded(size: int) -> int:
    """Round up to a power of two, as torch does with each pinned allocation."""
    return 1 << (size - 1).bit_length() if size else 0


class MemoryModel:
    """Counts the tensors that last through a run once, and adds those of a micro-batch for each prediction."""

    def __init__(
        self,
        stats: ModelStats,
        engine_config: dict[str, Any],
        hardware: Hardware,
        fast: FastKernels,
        keeps_gathered: bool,
        expert_ranks: int,
        *,
        is_stored_dtype: bool,
    ) -> None:
        """`is_stored_dtype` says that the files hold the weights in the dtype of the run."""
        self.stats, self._hardware, self._fast, self._size = stats, hardware, fast, stats.itemsize
        self._zero, ranks = engine_config["zero_optimization"], hardware.ranks
        self._on_gpu, self._gathers = hardware.gpu_bytes is not None, stats.zero.stage == 3 and not keeps_gathered
        self._offloads_weights, self._offloads_optimizer = stats.zero.offload("param"), stats.zero.offload("optimizer")
        frozen_share = int(stats.frozen.sum()) * self._size // ranks
        # A GPU reads a pinned copy several times as fast as a file's pages.
        pinnable = (hardware.host_bytes or float("inf")) / 2
        pins = self._pins("param") and frozen_share * hardware.local_ranks < pinnable
        can_map = is_stored_dtype and not stats.quantized.linears
        self.maps_weights = self._offloads_weights == "cpu" and can_map and not pins
        self._experts = ExpertMemory(stats, expert_ranks, hardware)
        pinned_share = frozen_share * pins
        has_room = self._pins("param") and (pinned_share + self._experts.owned_bytes) * hardware.local_ranks < pinnable
        self.expert_home = self._experts.home(can_pin=has_room, is_stored_dtype=is_stored_dtype)
        """Where a rank keeps the frozen routed experts that it owns, or None if ZeRO holds them."""
        self._experts_bytes = cache(partial(self._experts.working_bytes, home=self.expert_home))
        pinned_share += self._experts.owned_bytes * (self.expert_home == "pinned")
        encoder = sum(stats.stages) * self._size
        self._pins_encoder = self._on_gpu and (encoder + pinned_share) * hardware.local_ranks < pinnable
        self._largest_block = max((block.weights for block in stats.blocks), default=0)
        # Fetching ahead stops at the end of a tensor, not at the limit. A block's experts come late in it.
        self._overshoot = max((block.weights - block.stored_experts for block in stats.blocks), default=0) // 2
        self._pinned = 0
        self._device: Bytes = Counter()
        self._host: Bytes = Counter() if self._on_gpu else self._device
        self._mapped = self._size * stats.embedding.numel() * bool(stats.spec.frozen_modules.embedding)
        self._device["weights"] += sum(buffer.nbytes for buffer in stats.spec.meta_model.buffers())
        self._place_weights(keeps_gathered)
        self._place_experts()
        self._place_optimizer()
        self.rollouts: RolloutMemory | None = None
        """The sizes of a rollout, if the ranks sample it themselves."""
        self.frozen: FrozenPlan | None = None

    def add_frozen(self, frozen: FrozenPlan) -> None:
        """Count a teacher or a reference model too."""
        self.frozen = frozen
        self._device["weights"] += frozen.device_bytes
        self._host["weights"] += frozen.host_bytes

    def _place_weights(self, keeps_gathered: bool) -> None:
        stats, size, ranks = self.stats, self._size, self._hardware.ranks
        trained, frozen = int(stats.trained.sum()) * size, int(stats.frozen.sum()) * size
        flat = stats.flat * size
        if not self._gathers:
            # Beside the whole copy lies this rank's slice of what ZeRO-3 partitions.
            sliced = trained if keeps_gathered and ranks > 1 else flat
            self._device["weights"] += frozen + trained + sliced // ranks
            return
        threshold = self._zero["stage3_param_persistence_threshold"]
        resident = sum(int(each[each <= threshold].sum()) for each in (stats.trained, stats.frozen)) * size
        self._device["weights"] += max(resident - flat, 0) * self._copies_to_gather + flat
        if group := stats.zero.secondary_ranks(ranks):
            (self._host if self._offloads_weights else self._device)["weights"] += (frozen + trained) // group
        if not self._offloads_weights:
            self._device["weights"] += (frozen + trained) // ranks
        elif self._offloads_weights == "nvme":
            swap = self._zero["offload_param"]
            self._host["buffers"] += int(swap.get("buffer_count", 5) * swap["buffer_size"]) * size
            self._host["weights"] += min(trained // ranks, int(swap.get("max_in_cpu", 1e9)) * size)
        else:
            # Experts are stored apart, and so cannot be mapped.
            experts = sum(block.stored_experts for block in stats.blocks) * size
            mapped = max(frozen - experts, 0) * self.maps_weights
            self._host["weights"] += (frozen - mapped + trained) // ranks
            self._mapped += mapped
            if self._pins("param") and not mapped:
                for each in (*(int(elements) * size for elements in stats.frozen), trained):
                    self._pin(each // ranks)

    def _place_experts(self) -> None:
        owned = self._experts.owned_bytes
        if self.expert_home == "files":
            self._mapped += self.stats.routed * self._size
        else:
            (self._device if self.expert_home == "device" else self._host)["weights"] += owned
            self._pinned += owned * (self.expert_home == "pinned")

    def _place_optimizer(self) -> None:
        share, offload = int(self.stats.trained.sum()) // self._hardware.ranks, self._offloads_optimizer
        place = self._host if offload else self._device
        group = min(share, int(self._zero.get("sub_group_size", share)))
        place["optimizer"] += 3 * _FP32 * (group if offload == "nvme" else share)
        # With offload, the optimizer has a copy of its own of the summed gradients.
        place["gradients"] += _FP32 * (share + (group if offload == "nvme" else share) * bool(offload))
        if offload == "cpu" and self._pins("optimizer"):
            # The summed gradients are one pinned buffer. Each group's weights and gradients are two more.
            self._pin(_FP32 * share)
            self._pin(_FP32 * group, times=2 * share / max(group, 1))
            sends_bf16 = self._size < _FP32 and self._hardware.cpu_adam_writes_bf16
            if self._zero["stage"] == 3 and sends_bf16 and not self._offloads_weights:
                self._host["buffers"] += _ADAM_STAGING
                self._pinned += _ADAM_STAGING
        # Each rank sums the flat adapters' gradients whole.
        self._device["gradients"] += self.stats.flat * _FP32
        self._device["buffers"] += int(self._zero["reduce_bucket_size"]) * self._size

    def _pin(self, size: int, times: float = 1) -> None:
        """Note that a tensor which has been counted on the host is pinned by torch."""
        self._host["buffers"] += int((_rounded(size) - size) * times)
        self._pinned += int(_rounded(size) * times)

    def encoder_weights(self, strategy: MemoryStrategy) -> EncoderWeights:
        """Say where a frozen vision encoder's weights are kept between steps."""
        return "device" if strategy.keeps_encoder else "pinned" if self._pins_encoder else "files"

    def _pins(self, what: str) -> bool:
        # DeepSpeed pins what it offloads unless the file says otherwise.
        section = self._zero.get(f"offload_{what}")
        return self._on_gpu and section is not None and section.get("pin_memory", True)

    @property
    def _copies_to_gather(self) -> bool:
        """Whether gathering allocates. It does not if a single rank has the whole weight on the device already."""
        is_elsewhere = self._offloads_weights == "nvme" or (self._on_gpu and bool(self._offloads_weights))
        return self._gathers and (self._hardware.ranks > 1 or is_elsewhere)

    def predict(
        self, strategy: MemoryStrategy, shape: MicroBatchShape, rollout: RolloutStrategy | None = None
    ) -> Memory:
        """Return the peak memory of a step whose fullest micro-batch has that shape. By default its rollout is lean."""
        stats, size = self.stats, self._size
        peak = max(self._moments(strategy, shape), key=Counter.total) + self._from_the_teacher(shape)
        peak = max([peak, *self._before_training(strategy, shape, rollout)], key=Counter.total)
        # The input embeddings of this step and of the next one wait on the host, unless they are too large for that.
        embedding = stats.hidden_size * size * bool(stats.spec.frozen_modules.modules)
        waiting = 2 * min(shape.step_tokens * embedding, max(WAITING_BYTES, shape.tokens * embedding // 2))
        if self.frozen and self.frozen.frozen.role == "teacher":
            waiting += shape.step_tokens * self.frozen.stats.hidden_size * size
        offloaded = sum(self._input_of(block, shape) for block in stats.blocks if block.has_backward)
        device = {part: int(self._device[part] + peak[part]) for part in PARTS}
        encoder = Counter({self.encoder_weights(strategy): sum(stats.stages) * size * bool(shape.step_images)})
        device["weights"] += encoder["device"]
        pinned = 0
        if self._on_gpu:
            # A micro-batch's input embeddings go through a pinned buffer.
            staged = (shape.tokens + shape.image_tokens) * embedding
            pinned = _rounded(staged) + encoder["pinned"] + offloaded * strategy.offloads_activations
            rank = 3 * GIB + self._host.total() + waiting + pinned
        else:
            device["buffers"] += waiting
            rank = GIB + sum(device.values())
        mapped = self._mapped + encoder["files"]
        return Memory(device, int(rank) * self._hardware.local_ranks, mapped, self._pinned + pinned)

    def _moments(self, strategy: MemoryStrategy, shape: MicroBatchShape) -> Iterator[Bytes]:
        """Yield what comes on top of the lasting tensors, at each moment that could be the fullest."""
        stats, size = self.stats, self._size
        stream = shape.tokens * stats.hidden_size * size
        # In tiles, the input embeddings are counted as the first block's input, or are freed with the forward pass.
        embeddings = stream * self._on_gpu
        saved = shape.image_tokens * stats.projector_activations * size + embeddings * (not strategy.tiles)
        held, recomputed = 0, set(stats.recomputable[: strategy.recomputed])
        # Gradients come in from the top, and are sent whenever they fill the bucket.
        arrived = sum(block.trained for block in stats.blocks) + stats.head.numel() * stats.head.requires_grad
        for block in stats.blocks:
            tokens, ranks = self._tokens_in(block, shape), 1 if block.in_vision_encoder else strategy.sequence_ranks
            run = BlockRun(tokens, shape.longest, ranks, strategy.tiles, strategy.offloads_activations, self._on_gpu)
            own = self._block_memory(block, run)
            # These run in transformers. peft adds an adapter to a copy of them, and needs that copy's gradient.
            stock_experts = 0 if block.moe else block.experts * size
            buffers = held + 3 * stock_experts * stats.adapts_experts + self._gathered(block.weights)
            buffers += stats.largest_quantized * size
            gradients = self._reducing(block.trained, sends=arrived > self._zero["reduce_bucket_size"])
            yield Counter(activations=saved + own.at_work, buffers=buffers, gradients=gradients)
            if block is stats.blocks[-1] and self._copies_to_gather:
                # The head is fetched ahead, and whole, during the last block's forward pass.
                forward = max(own.at_work - own.saved * (block.name in recomputed), 0)
                yield Counter(activations=saved + forward, buffers=held + self._gathered(stats.head.numel()))
            arrived -= block.trained
            saved += own.carried
            if block.name in recomputed:
                saved += self._input_of(block, shape) * (not (strategy.offloads_activations and self._on_gpu))
            elif block.has_backward:
                saved += own.saved
                # Autograd keeps views of the gathered experts. The last block's are gathered for the head anyway.
                stays = self._copies_to_gather and block is not stats.blocks[-1]
                held += stock_experts * (stays + stats.adapts_experts)
        yield from self._at_the_head(shape, saved + stream + embeddings * strategy.tiles, held)
        table = 0 if stats.spec.frozen_modules.embedding else stats.embedding.numel()
        reducing = self._reducing(table * stats.embedding.requires_grad, sends=True)
        yield Counter(activations=stream, buffers=self._gathered(table), gradients=reducing)
        if stats.streamed and shape.step_images:
            yield self._in_the_vision_encoder(strategy, shape)
        # DeepSpeed takes the norm of the flat adapters' gradient in fp64.
        yield Counter(gradients=3 * _FP32 * stats.flat // self._hardware.ranks)
        if not self._offloads_optimizer:
            share = int(stats.trained.sum()) // self._hardware.ranks
            yield Counter(gradients=_FP32 * min(share, int(self._zero.get("sub_group_size", share))))

    def _from_the_teacher(self, shape: MicroBatchShape) -> Bytes:
        """Count what a teacher leaves on the device for the student's passes: its head, and that head's inputs."""
        if not (self.frozen and self.frozen.frozen.role == "teacher"):
            return Counter()
        inputs = shape.supervised * self.frozen.stats.hidden_size * self._size
        return Counter(activations=inputs, buffers=self.frozen.held_head_bytes(lender_gathers=self._copies_to_gather))

    def _before_training(
        self, strategy: MemoryStrategy, shape: MicroBatchShape, rollout: RolloutStrategy | None
    ) -> Iterator[Bytes]:
        """Yield the fullest moments of a frozen model's forward pass, and of a rollout."""
        stats, size = self.stats, self._size
        if self.frozen:
            run = BlockRun(shape.tokens, shape.longest, strategy.sequence_ranks, strategy.tiles, False, self._on_gpu)
            activations, gathered = self.frozen.forward_bytes(run, lender_gathers=self._copies_to_gather)
            yield Counter(activations=activations, buffers=gathered)
        if not self.rollouts:
            return
        rollout, prompt = rollout or self.rollouts.leanest, self.rollouts.prefill_tokens
        run = BlockRun(prompt, self.rollouts.longest_prompt, 1, False, False, self._on_gpu)
        prefill = max(forward_bytes(b, run, size, self._experts_bytes(prompt) if b.moe else 0) for b in stats.blocks)
        gathered = self._gathered(max(self._largest_block, stats.head.numel()))
        if rollout.gathers_once and self._copies_to_gather:
            gathered = (stats.elements + _GATHERED_AT_ONCE) * size
        yield Counter(
            activations=self.rollouts.kv_cache_bytes(rollout) + prefill,
            logits=self.rollouts.logit_bytes(rollout),
            buffers=gathered + stats.largest_quantized * size,
        )

    def _block_memory(self, block: Block, run: BlockRun) -> BlockMemory:
        tiles_mlp = not (block.moe and self.expert_home)
        routed = min(run.tokens, block.tile) if run.tiles and block.can_tile and tiles_mlp else run.tokens
        experts = self._experts_bytes(routed) if block.moe else 0
        return block_memory(block, run, self._size, experts, tiles_mlp=tiles_mlp)

    def _at_the_head(self, shape: MicroBatchShape, saved: int, held: int) -> Iterator[Bytes]:
        stats, size = self.stats, self._size
        elements, vocab_size = stats.head.numel(), len(stats.head)
        saved += 2 * shape.supervised * stats.hidden_size * size
        most = chunk_elements(*stats.head.shape)
        chunk = min(most, shape.supervised * vocab_size)
        logits = chunk * size + 2 * min(most // FP32_PIECES, chunk) * _FP32 * (size < _FP32)
        if "cross_entropy" in self._fast:
            logits = 2 * chunk * size
        if self.frozen and self.frozen.frozen.role == "teacher":
            # The teacher's logits are one more chunk, and the divergence takes three pieces in fp32.
            logits = 2 * chunk * size + 3 * chunk // FP32_PIECES * _FP32
        if stats.spec.family.remote_logits:
            logits = vocab_size * (shape.tokens * size + 3 * shape.supervised * _FP32)
        yield Counter(activations=saved, buffers=held + self._gathered(elements))
        buffers = held + self._gathered(elements, arriving=False)
        yield Counter(activations=saved, logits=logits, buffers=buffers)
        if stats.head.requires_grad:
            is_large = elements > self._zero["reduce_bucket_size"]
            yield Counter(activations=saved, buffers=buffers, gradients=self._reducing(elements, sends=is_large))

    def _in_the_vision_encoder(self, strategy: MemoryStrategy, shape: MicroBatchShape) -> Bytes:
        own, images = self.stats.streamed[0].activations, min(shape.step_images, SWEEP_IMAGES)
        patches = _PATCHES * shape.largest_image
        features = shape.largest_image * self.stats.hidden_size * self._size
        activations = images * max(patches * own.input_bytes, features) + patches * (own.saved_bytes + own.input_bytes)
        stages = sorted(self.stats.stages, reverse=True)
        present = {"device": 0, "pinned": 2, "files": int(self._on_gpu)}[self.encoder_weights(strategy)]
        return Counter(activations=activations, buffers=sum(stages[:present]) * self._size)

    def _gathered(self, elements: int, *, arriving: bool = True) -> int:
        """Count a gathered module of that size, its all-gather message, and the neighbours that are held with it."""
        if not self._copies_to_gather:
            return 0
        stats, ranks = self.stats, self._hardware.ranks
        block = self._largest_block
        near = max(self._zero["stage3_max_live_parameters"] - block, self._zero["stage3_max_reuse_distance"])
        others = min(near + self._overshoot, stats.elements - elements)
        if arriving and ranks > 1 and not (self._on_gpu and self._zero["stage3_allgather_sequential"]):
            # gloo receives a message into another copy, and is given this rank's part in a third.
            return int(2 * elements + others * (1 if self._on_gpu else 2 + 1 / ranks)) * self._size
        return int(elements + others) * self._size

    def _reducing(self, elements: int, *, sends: bool) -> int:
        """Count whole gradients, the copy that is sent, and this rank's share of their sum in fp32."""
        sent = max(elements, int(self._zero["reduce_bucket_size"])) * sends
        return (elements + sent) * self._size + sent // self._hardware.ranks * _FP32

    def _input_of(self, block: Block, shape: MicroBatchShape) -> int:
        return block.activations.input_bytes * self._tokens_in(block, shape)

    @staticmethod
    def _tokens_in(block: Block, shape: MicroBatchShape) -> int:
        return _PATCHES * shape.image_tokens if block.in_vision_encoder else shape.tokens
