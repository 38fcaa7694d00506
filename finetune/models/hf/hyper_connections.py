"""The forward pass of GLM-5.3-Flash's hyper-connections (mHC), which mix its residual streams around each branch.

It computes what transformers' does. But that one saves the streams for the backward pass in fp32, and under ZeRO-3 also
their normalized copy. Together those are nearly half of what a block saves.
"""

from typing import Any

import torch
from torch.utils.checkpoint import checkpoint


def mix_streams(module: Any, streams: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """Run a hyper-connection on [batch, tokens, streams, hidden_size].

    The results are each stream's share of the branch's output, [batch, tokens, streams], the matrix that mixes the
    streams, [batch, tokens, streams, streams], and the branch's input, [batch, tokens, hidden_size].
    """
    count, epsilon = module.hc_mult, module.hc_eps
    projected = checkpoint(_project, module, streams, use_reentrant=False, preserve_rng_state=False)
    sizes = [count, count, count * count]
    parts = zip(projected.split(sizes, dim=-1), module.scale, module.base.split(sizes), strict=True)
    before, after, mixing = (values * scale + base for values, scale, base in parts)
    mixing = mixing.unflatten(-1, (count, count)).softmax(-1) + epsilon
    # Sinkhorn-Knopp normalizes the columns and the rows in turn, which makes the matrix nearly doubly stochastic.
    for dim in (-2, *(-1, -2) * (module.hc_sinkhorn_iters - 1)):
        mixing = mixing / (mixing.sum(dim, keepdim=True) + epsilon)
    collapsed = ((before.sigmoid() + epsilon)[..., None] * streams).sum(2)
    return 2 * after.sigmoid(), mixing, collapsed.to(streams.dtype)


def _project(module: Any, streams: torch.Tensor) -> torch.Tensor:
    return module.input_norm(streams.flatten(2).float()) @ module.fn.float().T
