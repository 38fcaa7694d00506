"""Makes up the routing of a mixture of experts, whose counts would otherwise read as zeros.

Each token chooses its experts uniformly at random. In the step that `--skewed-step` names, all choose the first ones,
which under expert parallelism belong to this rank.
"""

import functools
import os
from typing import Any

from benchmarks.nullgpu import counters
from benchmarks.nullgpu.steps import recorder


def make_up_routing(expert_parallel: Any) -> None:
    """Let the module's `count_choices` launch its kernels as usual, and then give its result made-up values."""
    import torch

    count_choices = expert_parallel.count_choices

    @functools.cache
    def on_host(tokens: int, top_k: int, experts: int, ranks: int, is_skewed: bool) -> torch.Tensor:
        scores = torch.rand(tokens, experts, generator=torch.Generator().manual_seed(0))
        choices = torch.arange(top_k).repeat(tokens, 1) if is_skewed else scores.topk(top_k).indices
        return count_choices(choices, experts, ranks)

    def count_made_up_choices(choices: torch.Tensor, experts: int, ranks: int) -> torch.Tensor:
        counts = count_choices(choices, experts, ranks)
        made_up = on_host(*choices.shape, experts, ranks, recorder().step == int(os.environ["NULLGPU_SKEWED_STEP"]))
        counters.write(counts.data_ptr(), made_up.data_ptr(), made_up.nbytes)
        return counts

    expert_parallel.count_choices = count_made_up_choices
