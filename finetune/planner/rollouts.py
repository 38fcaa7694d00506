"""The memory of sampling a rollout, and the ways to sample one."""

from typing import NamedTuple

from finetune.config.schema import Recipe
from finetune.data.dataset import Dataset
from finetune.models.kv_cache import PREFILL_TOKENS, kv_cache_bytes
from finetune.planner.model_stats import ModelStats

# A decoding step is bound by reading the weights until it has about this many tokens. Past that, more gain little.
_MOST_SLOTS = 256
# Rather than decode fewer replies than this at a time, the plan saves memory elsewhere.
_FEWEST_SLOTS = 8
# The sampler holds the logits in fp32, and this many tensors of their size.
_LOGIT_COPIES = 3


class RolloutStrategy(NamedTuple):
    """How a rank samples its share of a rollout."""

    slots: int
    """The number of replies that are decoded together."""
    gathers_once: bool = False
    """Whether partitioned weights are gathered for the whole rollout. Otherwise they are for each token."""


class RolloutMemory:
    """The sizes of the largest rollout on one rank."""

    def __init__(self, stats: ModelStats, recipe: Recipe, dataset: Dataset, ranks: int) -> None:
        """`dataset` has the longest replies that there can be."""
        self._stats, self._longest = stats, int(dataset.lengths.max())
        self.longest_prompt = int((dataset.lengths - dataset.supervised).max())
        self.prefill_tokens = max(
            self.longest_prompt, min(PREFILL_TOKENS, self.longest_prompt * recipe.train.batch_size)
        )
        """The most tokens of the prompts that are computed together."""
        replies = min(recipe.train.batch_size, len(dataset)) * recipe.rollout.samples
        self._most_slots = stats.spec.generation_slots(min(-(-replies // ranks), _MOST_SLOTS))
        self.leanest = RolloutStrategy(min(self._most_slots, _FEWEST_SLOTS))

    def strategies(self, *, can_gather: bool) -> list[RolloutStrategy]:
        """List the strategies from the fastest to the leanest."""
        counts = range(self._most_slots, self.leanest.slots - 1, -1)
        slots = [count for count in counts if count in (counts[0], counts[-1]) or count % _FEWEST_SLOTS == 0]
        return [RolloutStrategy(count, once) for once in ([True, False] if can_gather else [False]) for count in slots]

    def kv_cache_bytes(self, strategy: RolloutStrategy) -> int:
        """Return the size of the KV cache when every slot is full."""
        return kv_cache_bytes(self._stats.spec, strategy.slots, self._longest, self._stats.itemsize)

    def logit_bytes(self, strategy: RolloutStrategy) -> int:
        """Return the memory of choosing a token in each slot."""
        return strategy.slots * len(self._stats.head) * 4 * _LOGIT_COPIES
