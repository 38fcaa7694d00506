"""DeepSeek sparse attention (DSA) for one sequence, a block of queries at a time, in memory linear in its length.

An indexer scores the earlier tokens for each query, and attention then looks only at the best `top_k` of them.
"""

from functools import partial

import torch

from finetune.kernels.attention import masked_attention
from finetune.kernels.tiling import in_tiles

_MOST_SCORES = 1 << 28
_FEWEST_QUERIES = 16


def scored_at_once(hidden_size: int, heads: int, keys: int) -> int:
    """Return the queries in one of the indexer's blocks, whose scores take about the room of two hidden states."""
    return max(min(hidden_size // heads, _MOST_SCORES // (heads * keys)), _FEWEST_QUERIES)


def attended_at_once(hidden_size: int) -> int:
    """Return the queries in one of attention's blocks, whose mask takes less room than the hidden states do."""
    return max(hidden_size // 3, 2 * _FEWEST_QUERIES)


@torch.no_grad()
def best_keys(
    query: torch.Tensor, weights: torch.Tensor, keys: torch.Tensor, visible: range, top_k: int, at_once: int
) -> torch.Tensor:
    """Return the indices of each query's best keys, as int32 [queries, top_k]. They are -1 where it sees too few.

    A key's score is the sum over the heads of `weights * relu(query @ key)`. `query` is [queries, heads, head_dim],
    `weights` is fp32 [queries, heads], and `keys` is [keys, head_dim], with more than `top_k` of them. `visible` has,
    for each query in turn, how many of the keys it sees.
    """
    best = torch.empty(len(query), top_k, dtype=torch.int32, device=query.device)
    keys, scale, positions = keys.float(), query.shape[2] ** -0.5, torch.arange(len(keys), device=query.device)
    for start in range(0, len(query), at_once):
        block = slice(start, start + at_once)
        seen = visible[block]
        by_head = (query[block].float() @ keys[: seen[-1]].T).mul_(scale).relu_()
        # Which of several equal scores is chosen depends on the length of the row, so it has that of all the keys.
        scores = keys.new_empty(len(seen), len(keys))
        scores[:, : seen[-1]] = (weights[block, None] @ by_head)[:, 0]
        del by_head
        counts = torch.arange(seen.start, seen.stop, device=query.device)
        values, indices = scores.masked_fill_(positions >= counts[:, None], -torch.inf).topk(top_k)
        best[block] = indices.masked_fill_(values == -torch.inf, -1)
    return best


def sparse_attention(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    selected: torch.Tensor,
    at_once: int,
    scale: float | None = None,
    dropout: float = 0.0,
) -> torch.Tensor:
    """Let each query attend to the tokens that `selected`, [1, tokens, top_k], lists for it. -1 stands for none.

    The other tensors and the result are [1, tokens, heads, head_dim].
    """
    return in_tiles(partial(_attend_in_block, scale, dropout), [query, selected], at_once, shared=[key, value])[0]


def _attend_in_block(
    scale: float | None,
    dropout: float,
    block: slice,
    query: torch.Tensor,
    selected: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
) -> list[torch.Tensor]:
    # The first column takes the entries that are -1.
    mask = torch.zeros(query.shape[1], 1 + block.stop, dtype=torch.bool, device=query.device)
    mask.scatter_(1, selected[0].long() + 1, True)
    return [masked_attention(query, key[:, : block.stop], value[:, : block.stop], mask[:, 1:], scale, dropout)]
