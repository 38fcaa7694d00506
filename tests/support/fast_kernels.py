"""Turning the fast kernels on for CPU ranks. Give a function here to `train` as `prepare`."""

import os
import warnings
from typing import get_args

import torch

from finetune.kernels import KernelName, selection

_LIBRARIES = []


def _flash_attention(query, key, value, cu_q, cu_k, max_q, max_k, dropout, is_causal, _debug, *, scale=None, **_others):
    """What torch documents for its CUDA kernel, as one masked softmax over all the packed tokens."""
    assert cu_q.dtype == torch.int32 and torch.equal(cu_q, cu_k) and not dropout and is_causal
    assert max_q == max_k == cu_q.diff().max() and cu_q[0] == 0 and cu_q[-1] == len(query)
    sequence = torch.repeat_interleave(cu_q.diff())
    visible = (sequence[:, None] == sequence).tril()
    key, value = (each.repeat_interleave(query.shape[1] // key.shape[1], dim=1) for each in (key, value))
    scores = torch.einsum("qhd,khd->hqk", query, key) * (scale or query.shape[2] ** -0.5)
    output = torch.einsum("hqk,khd->qhd", scores.masked_fill(~visible, -torch.inf).softmax(2), value)
    return output, *(torch.empty(0) for _ in range(4))


def give_the_cpu_flash_attention():
    if not _LIBRARIES:
        _LIBRARIES.append(torch.library.Library("aten", "IMPL"))
        with warnings.catch_warnings(action="ignore"):
            for key in ("CPU", "AutogradCPU"):
                _LIBRARIES[0].impl("_flash_attention_forward", _flash_attention, key)


def force_fast_kernels(*, through_inductor):
    """Without Inductor, the functions that it would compile run as they are, which takes no time to start."""
    give_the_cpu_flash_attention()
    selection.offered_kernels = lambda *_: frozenset(get_args(KernelName))
    if not through_inductor:
        torch.compiler.set_stance("force_eager")


def spoil_kernels_on_rank_one():
    """Each kernel goes wrong in another way, on one rank only."""
    from finetune.kernels import cross_entropy, probes, rms_norm, rotary, swiglu

    force_fast_kernels(through_inductor=False)
    if os.environ["RANK"] != "1":
        return

    def spoil(module, name, change):
        kernel = getattr(module, name)
        setattr(module, name, lambda *arguments: change(kernel(*arguments)))

    def last_token_lost(output):
        output[-1] = 0
        return output

    def does_not_compile(_output):
        raise RuntimeError("Failed to find C compiler")

    spoil(rms_norm, "_backward", lambda grads: (grads[0] * 1.01, grads[1]))
    spoil(rotary, "_fused", last_token_lost)
    spoil(swiglu, "_fused_forward", does_not_compile)
    spoil(cross_entropy, "_fused", lambda found: (found[0] * torch.nan, *found[1:]))
    varlen = probes.varlen_attention
    probes.varlen_attention = lambda q, k, v, offsets, _longest: varlen(q, k, v, offsets[[0, -1]], q.shape[1])
