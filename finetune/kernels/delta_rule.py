"""The gated delta rule of Kimi Delta Attention (KDA), in chunks and in plain torch operations.

Each head has a state, [head_dim, head_dim], which one token changes and then reads like this:

    state = exp(log_decay)[:, None] * state
    state = state + outer(key, beta * (value - key @ state))
    output = query @ state

Within a chunk, that recurrence is a triangular system, and so a few matrix products. transformers' plain version holds
the decay between every two tokens of a chunk in every channel, which is 64 times the size of the keys. Here no tensor
is more than twice their size.
"""

from collections.abc import Container

import torch
from torch.nn.functional import pad

CHUNK = 64
"""The tokens of a chunk. It must be a power of two."""


def chunked_delta_rule(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    log_decay: torch.Tensor,
    beta: torch.Tensor,
    state: torch.Tensor,
    restarts: Container[int] = (),
) -> tuple[torch.Tensor, torch.Tensor]:
    """Return the output for each token, in the shape of `value`, and the state after the last one.

    The first four arguments are [chunks, heads, CHUNK, head_dim], `beta` is [chunks, heads, CHUNK, 1], and `state` is
    [heads, head_dim, head_dim]. `restarts` has the indices of the chunks that begin another sequence, from a state of
    zeros.
    """
    decayed, weighted_key = log_decay.cumsum(-2), key * beta
    scores, solver = _within_chunks(query, weighted_key, key, decayed)
    since_start, until_end = decayed.exp(), (decayed[..., -1:, :] - decayed).exp()
    by_chunk = solver @ (value * beta), solver @ (weighted_key * since_start), (key * until_end).mT
    states, updates = [], []
    for index, (own, recalled, written, kept) in enumerate(zip(*by_chunk, since_start[..., -1, :, None], strict=True)):
        states.append(torch.zeros_like(state) if index in restarts else state)
        updates.append(torch.baddbmm(own, recalled, states[-1], alpha=-1))
        state = torch.baddbmm(states[-1] * kept, written, updates[-1])
    return (query * since_start) @ torch.stack(states) + scores @ torch.stack(updates), state


def _within_chunks(
    query: torch.Tensor, weighted_key: torch.Tensor, key: torch.Tensor, decayed: torch.Tensor
) -> tuple[torch.Tensor, ...]:
    """Return two lower-triangular matrices for each chunk and head, [chunks, heads, CHUNK, CHUNK].

    The first has the product of each query with each key up to it, after that key's decay. The second is the inverse of
    the identity plus the same products of `weighted_key` with the earlier keys. `decayed` is the cumulative log decay.

    Both are built from their diagonal blocks, which double in size in each round. The decay from a key in one block to
    a token in the next is split at the border between them. Both factors are then at most 1, and cannot overflow.
    """
    readers, diagonal = torch.stack([query, weighted_key]), (query * key).sum(-1)
    blocks = torch.stack([diagonal, torch.ones_like(diagonal)])[..., None, None]
    while (size := blocks.shape[-1]) < CHUNK:
        before, after = _in_pairs(decayed, size)
        border = before[..., -1:, :]
        keys = _in_pairs(key, size)[0] * (border - before).exp()
        scores, products = (_in_pairs(readers, size)[1] * (after - border).exp()) @ keys.mT
        first, second = blocks.unflatten(-3, (-1, 2)).unbind(-3)
        # The inverse of [[A, 0], [C, B]] has -inverse(B) @ C @ inverse(A) in place of C.
        corner = torch.stack([scores, -second[1] @ products @ first[1]])
        blocks = torch.cat([pad(first, (0, size)), torch.cat([corner, second], dim=-1)], dim=-2)
    return blocks.squeeze(-3).unbind()


def _in_pairs(values: torch.Tensor, size: int) -> tuple[torch.Tensor, ...]:
    """Cut [..., CHUNK, head_dim] into blocks, and return the even and the odd ones, [..., pairs, size, head_dim]."""
    return values.unflatten(-2, (-1, 2, size)).unbind(-3)
