"""The search for the fastest memory strategy that fits, among those that the recipe leaves open."""

from bisect import bisect_left
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from finetune.config.schema import TrainSection
from finetune.distributed.hardware import Hardware
from finetune.models.frozen_encoder import SWEEP_IMAGES
from finetune.planner.experts import exchanged_elements
from finetune.planner.memory import Memory, MemoryModel, MemoryStrategy
from finetune.planner.workload import Workload

_MICRO_BATCH_SIZES = tuple(size << shift for shift in range(8) for size in (192, 256))
# The fixed cost of a micro-batch, in tokens, by where the weights are. These only rank settings, so their order of
# magnitude is enough.
_MICRO_BATCH_COST = {"gathered": 200, "partitioned": 2000, "cpu": 8000, "nvme": 30_000}
_CPU_OVERHEAD_SHARE = 0.1
# Most of the time that a streamed vision encoder's weights take to arrive is hidden behind its computation.
_STREAMED_SHARE = 0.25
# In forward passes: tiles run attention's projections once more, and are smaller products.
_TILING_COST = 0.5
# Memory is not spent on a smaller gain in speed than this.
_WORTHWHILE = 1.01
CPU_SHARE = 0.25
"""On the CPU, `auto` spends only this share of the machine: other programs live there too."""


class Sharding(NamedTuple):
    """The choices that say where the weights are, and so hold for the whole run."""

    keeps_gathered: bool
    expert_ranks: int
    keeps_encoder: bool


class _Option(NamedTuple):
    strategy: MemoryStrategy
    memory: Memory
    """For the fullest micro-batch that any order of the data could bring."""


@dataclass(frozen=True)
class StrategySearch:
    """Chooses a strategy for the steps whose conversations are all within some length."""

    train: TrainSection
    hardware: Hardware
    usable_bytes: float
    memory_models: Mapping[tuple[bool, int], MemoryModel]
    """These are by `keeps_gathered` and `expert_ranks`."""
    workload: Callable[[int], Workload]
    """Returns those steps, for a number of ranks that share each micro-batch."""
    shardings: Sequence[Sharding]
    sequence_ranks: Sequence[int]
    """The values of `parallel.sequence` to choose from, in ascending order."""

    def choose(self) -> MemoryStrategy:
        """Return the fastest strategy that fits or, if none does, the most frugal one."""
        options = self._with_sharing_if_needed(list(self._options(self.sequence_ranks[0])))
        if affordable := [option for option in options if self.is_affordable(option.memory)]:
            fastest = min(self.cost(option.strategy) for option in affordable)
            options = [option for option in affordable if self.cost(option.strategy) <= _WORTHWHILE * fastest]
        else:
            # Offloading and tiles are slow, and on the CPU the run may well fit without them.
            plain = [option for option in options if not option.strategy.tiles]
            last_resorts = [option for option in options if option.strategy.offloads_activations]
            options = [option for option in plain if self.fits(option.memory)] or last_resorts or options
        # A cost takes packing to find, so it is asked only of the strategies that are still in the running.
        least = min(option.memory.device_bytes for option in options)
        return min((option.strategy for option in options if option.memory.device_bytes == least), key=self.cost)

    def fits(self, memory: Memory) -> bool:
        """Tell whether both the device and the host have room."""
        host = self.hardware.host_bytes
        return memory.device_bytes <= self.usable_bytes and (host is None or memory.host_bytes <= host)

    def is_affordable(self, memory: Memory) -> bool:
        """Tell whether `auto` may spend that much memory."""
        if self.hardware.gpu_bytes or self.train.device_memory_gib:
            return memory.device_bytes <= self.usable_bytes
        return memory.device_bytes * self.hardware.local_ranks <= CPU_SHARE * (self.hardware.host_bytes or 0)

    def _with_sharing_if_needed(self, unshared: list[_Option]) -> list[_Option]:
        """If a conversation fits a device only by offloading, or not at all, turn to ranks that share it.

        Sharing is preferred to offloading, and among the numbers of ranks, the one that needs the least host memory.
        """

        def offloads_unasked(option: _Option) -> bool:
            return option.strategy.offloads_activations and self.train.activation_checkpointing != "offload"

        def fitting(options: list[_Option]) -> list[_Option]:
            return [option for option in options if option.memory.device_bytes <= self.usable_bytes]

        if len(self.sequence_ranks) == 1 or not all(map(offloads_unasked, fitting(unshared))):
            return unshared
        options = unshared + [option for count in self.sequence_ranks[1:] for option in self._options(count)]
        if not fitting(options):
            return options
        best = min(fitting(options), key=lambda option: (offloads_unasked(option), option.memory.host_bytes))
        same = [option for option in options if option.strategy.sequence_ranks == best.strategy.sequence_ranks]
        return [option for option in same if offloads_unasked(option) == offloads_unasked(best)]

    def _options(self, sequence_ranks: int) -> Iterator[_Option]:
        """Yield the options for ever larger micro-batches, with each sharding until none of them fits the device."""
        sizes, shardings = self._micro_batch_sizes(sequence_ranks), list(self.shardings)
        for max_tokens in sizes:
            for sharding in shardings.copy():
                blocks = len(self.memory_models[sharding[:2]].stats.recomputable)
                strategy = MemoryStrategy(max_tokens, blocks, sequence_ranks, **sharding._asdict())
                options = list(self._ways_to_recompute(strategy, is_smallest=max_tokens == sizes[0]))
                yield from options
                if all(option.memory.device_bytes > self.usable_bytes for option in options):
                    shardings.remove(sharding)

    def _ways_to_recompute(self, strategy: MemoryStrategy, *, is_smallest: bool) -> Iterator[_Option]:
        asked, stats = self.train.activation_checkpointing, self._memory_model(strategy).stats
        if asked in ("auto", "offload"):
            yield self._option(replace(strategy, tiles=True, offloads_activations=True))
        # On the CPU there is nowhere to offload to, so the option above is just this one.
        if asked in ("auto", True) and is_smallest and stats.can_tile and self.hardware.gpu_bytes:
            yield self._option(replace(strategy, tiles=True))
        if asked == "auto":
            yield self._recomputing_least(strategy)
        elif asked != "offload":
            yield self._option(strategy if asked else replace(strategy, recomputed=0))

    def _recomputing_least(self, strategy: MemoryStrategy) -> _Option:
        def option(count: int) -> _Option:
            return self._option(replace(strategy, recomputed=count))

        if not self.is_affordable((leanest := self._option(strategy)).memory):
            return leanest
        counts = range(strategy.recomputed)
        return option(bisect_left(counts, True, key=lambda count: self.is_affordable(option(count).memory)))

    def _micro_batch_sizes(self, sequence_ranks: int) -> list[int]:
        """List the limits to try on a rank's tokens."""
        workload, asked = self.workload(sequence_ranks), self.train.micro_batch_tokens
        longest, most = (-(-tokens // sequence_ranks) for tokens in (workload.longest, workload.step_tokens))
        if not workload.packs:
            return [longest]
        if asked != "auto":
            return [asked]
        return sorted({longest, *(min(size, most) for size in _MICRO_BATCH_SIZES if size > longest)})

    def _option(self, strategy: MemoryStrategy) -> _Option:
        shape = self.workload(strategy.sequence_ranks).bound(strategy.micro_batch_tokens)
        return _Option(strategy, self._memory_model(strategy).predict(strategy, shape))

    def _memory_model(self, strategy: MemoryStrategy) -> MemoryModel:
        return self.memory_models[strategy.keeps_gathered, strategy.expert_ranks]

    def cost(self, strategy: MemoryStrategy) -> float:
        """Estimate the time of a step, where one token's forward and backward pass takes 1."""
        memory_model, workload = self._memory_model(strategy), self.workload(strategy.sequence_ranks)
        stats, (micro_batches, tokens) = memory_model.stats, workload.typical(strategy.micro_batch_tokens)
        # The forward pass is half the work for a frozen weight, and a third for a trained one.
        forward = 1 / 3 if stats.trained.sum() > stats.frozen.sum() + stats.routed else 1 / 2
        again = strategy.recomputed / max(len(stats.recomputable), 1)
        again += 1 if strategy.offloads_activations else _TILING_COST * strategy.tiles
        is_whole = strategy.keeps_gathered or stats.zero.stage < 3
        each = _MICRO_BATCH_COST[stats.zero.offload("param") or ("gathered" if is_whole else "partitioned")]
        # A micro-batch reads all experts, while a token is routed to a few.
        reading: float = each * sum(block.operands for block in stats.blocks)
        if home := memory_model.expert_home:
            own = _MICRO_BATCH_COST["gathered" if home == "device" else "cpu"] / strategy.expert_ranks
            reading += (own - each) * sum(block.experts for block in stats.blocks)
        # A partitioned weight travels twice in a micro-batch.
        exchanging = tokens * exchanged_elements(stats, strategy.expert_ranks) * _MICRO_BATCH_COST["partitioned"] / 2
        sweeps = 0 if strategy.keeps_encoder else -(-workload.step_images // SWEEP_IMAGES)
        streaming = sweeps * _STREAMED_SHARE * _MICRO_BATCH_COST["cpu"] * sum(stats.stages)
        overhead = (micro_batches * reading + exchanging + streaming) / stats.active_weights
        return tokens * (1 + forward * again) + overhead * (1 if self.hardware.gpu_bytes else _CPU_OVERHEAD_SHARE)
