"""DeepSeek sparse attention (DSA) for one sequence, a block of queries at a time, in memory linear in its length.

An indexer scores the earlier tokens for each query, and attention then looks only at the best `top_k` of them.
GLM-5.3-Flash's indexer has one key for each *pool* of consecutive tokens, and selects whole pools.
"""

from functools import partial

import torch
from torch.nn.functional import pad

from finetune.kernels.attention import masked_attention
from finetune.kernels.tiling import in_tiles

_MOST_SCORES = 1 << 28
_FEWEST_QUERIES = 32


def scored_at_once(hidden_size: int, heads: int, keys: int) -> int:
    """Return the queries in one of the indexer's blocks, whose scores take about the room of two hidden states."""
    return max(min(hidden_size // heads, _MOST_SCORES // (heads * keys)), _FEWEST_QUERIES)


def attended_at_once(hidden_size: int) -> int:
    """Return the queries in one of attention's blocks, whose mask takes less room than the hidden states do."""
    return max(hidden_size // 3, 2 * _FEWEST_QUERIES)


@torch.no_grad()
def best_keys(
    query: torch.Tensor,
    weights: torch.Tensor,
    keys: torch.Tensor,
    visible: range,
    top_k: int,
    at_once: int,
    pool: int = 1,
) -> torch.Tensor:
    """Return the indices of each query's best keys, as int32 [queries, top_k]. They are -1 where it sees too few.

    A key's score is the sum over the heads of `weights * relu(query @ key)`. `query` is [queries, heads, head_dim],
    `weights` is fp32 [queries, heads], and `keys` is [keys, head_dim]. `visible` has, for each query in turn, how many
    tokens it sees. A key stands for `pool` tokens, and a query sees it only if it sees them all.
    """
    best = torch.empty(len(query), min(top_k, len(keys)), dtype=torch.int32, device=query.device)
    keys, scale = keys.float(), query.shape[2] ** -0.5
    last_tokens = torch.arange(pool - 1, pool * len(keys), pool, device=query.device)
    counts = torch.arange(visible.start, visible.stop, device=query.device)[:, None]
    for start in range(0, len(query), at_once):
        block = slice(start, start + at_once)
        seen = visible[block]
        scored = seen[-1] // pool
        by_head = (query[block].float() @ keys[:scored].T).mul_(scale).relu_()
        # Which of several equal scores is chosen depends on the length of the row, so it has that of all the keys.
        scores = keys.new_empty(len(seen), len(keys))
        scores[:, :scored] = (weights[block, None] @ by_head)[:, 0]
        del by_head
        values, indices = scores.masked_fill_(last_tokens >= counts[block], -torch.inf).topk(best.shape[1])
        best[block] = indices.masked_fill_(values == -torch.inf, -1)
    return best if len(keys) >= top_k else pad(best, (0, top_k - len(keys)), value=-1)


def pooled_keys(keys_and_gates: torch.Tensor, bias: torch.Tensor) -> torch.Tensor:
    """Average the keys of each pool, weighted by the softmax of their gates, and return [pools, head_dim].

    `keys_and_gates` is [tokens, 2 * head_dim], and `bias` is [pool, head_dim]. No query sees an incomplete last pool.
    """
    missing = -len(keys_and_gates) % len(bias)
    padded = pad(keys_and_gates, (0, 0, 0, missing)) if missing else keys_and_gates
    keys, gates = padded.unflatten(0, (-1, len(bias))).chunk(2, dim=2)
    return ((gates.float() + bias).softmax(dim=1).to(keys.dtype) * keys).sum(dim=1)


def tokens_of_pools(pools: torch.Tensor, visible: range, pool: int, tail: int) -> torch.Tensor:
    """Turn the result of `best_keys` into indices of tokens, [queries, top_k * pool + tail], with -1 for none.

    The last `tail` columns, `pool - 1` or none, have the tokens that a query sees of its own incomplete pool.
    """
    arange = partial(torch.arange, dtype=pools.dtype, device=pools.device)
    counts, offsets = arange(visible.start, visible.stop)[:, None], arange(pool)
    latest = offsets[:tail].add(counts // pool, alpha=pool)
    tokens = offsets.add(pools[..., None], alpha=pool).flatten(1).clamp_min_(-1)
    return torch.cat([tokens, latest.masked_fill_(latest >= counts, -1)], dim=1)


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
