"""The forward pass of GLM-5.3-Flash's linear attention, over packed sequences and in bounded memory.

The projections take all tokens at once. What lies between them is in fp32 and is many times larger: a short causal
convolution, the delta rule and a gated norm. That runs on one *segment* of tokens at a time, under activation
checkpointing. A segment holds a part of a long sequence, or several short ones. Each of these *pieces* is padded to
whole chunks, with room for the convolution to forget it, so no sequence sees another.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

import torch
from torch.nn.functional import conv1d
from torch.utils.checkpoint import checkpoint
from transformers.activations import ACT2FN
from transformers.utils.import_utils import is_flash_linear_attention_available

from finetune.data.batch import PackedSequences
from finetune.kernels.delta_rule import CHUNK, chunked_delta_rule

SEGMENT = 1024
"""The most tokens of a segment, with their padding."""
# transformers' plain delta rule takes 6 MiB for each token at the real size.
_PROMPT_TOKENS_AT_ONCE = 256
_NORM_EPSILON = 1e-6


@dataclass
class _Segment:
    continues: bool
    """Whether its first piece continues the sequence of the segment before."""
    lengths: list[int]
    padded: list[int]
    """The length of each piece with its padding."""

    def pad(self, values: torch.Tensor) -> torch.Tensor:
        """Put zeros after each piece of `values`, [tokens, ...]."""
        if self.lengths == self.padded:
            return values
        zero = values.new_zeros(1, *values.shape[1:])
        gaps = (zero.expand(room - length, *values.shape[1:]) for length, room in self._pieces)
        return torch.cat([part for both in zip(values.split(self.lengths), gaps, strict=True) for part in both])

    def unpad(self, values: torch.Tensor) -> torch.Tensor:
        """Undo `pad`."""
        sizes = [size for length, room in self._pieces for size in (length, room - length)]
        return torch.cat(values.split(sizes)[::2])

    @property
    def _pieces(self) -> list[tuple[int, int]]:
        return list(zip(self.lengths, self.padded, strict=True))


def _segments(lengths: Sequence[int], gap: int) -> list[_Segment]:
    """Divide sequences into segments, in which at least `gap` tokens of padding lie between two pieces."""
    segments: list[_Segment] = []
    for length in lengths:
        for start in range(0, length, SEGMENT):
            piece = min(length - start, SEGMENT)
            padded = min(-(-(piece + gap) // CHUNK) * CHUNK, SEGMENT)
            if not segments or sum(segments[-1].padded) + padded > SEGMENT:
                segments.append(_Segment(continues=start > 0, lengths=[], padded=[]))
            segments[-1].lengths.append(piece)
            segments[-1].padded.append(padded)
    return segments


def attend_linearly(
    module: Any,
    stock_forward: Callable[..., torch.Tensor],
    hidden_states: torch.Tensor,
    sequences: PackedSequences | None = None,
    **inputs: Any,
) -> torch.Tensor:
    """Run a linear attention module on [1, tokens, hidden_size], which holds those sequences, or else one.

    Generation uses `stock_forward`, which knows transformers' cache, and gives it a prompt a little at a time.
    """
    if cache := {name: inputs[name] for name in ("cache", "cache_params") if inputs.get(name) is not None}:
        parts = hidden_states.split(_PROMPT_TOKENS_AT_ONCE, dim=1)
        return torch.cat([stock_forward(part, **cache) for part in parts], dim=1)
    hidden, history = hidden_states[0], module.conv_kernel_size - 1
    qkv = torch.cat([layer(hidden) for layer in (module.q_proj, module.k_proj, module.v_proj)], dim=-1)
    log_decay, beta = module.forget_gate(hidden_states)[0], module.b_proj(hidden).sigmoid()
    gate = module.g_b_proj(module.g_a_proj(hidden)).view(log_decay.shape)
    segments = _segments(sequences.lengths if sequences else [len(hidden)], history)
    sizes = [sum(segment.lengths) for segment in segments]
    at_start = qkv.new_zeros(history, qkv.shape[1]), log_decay.new_zeros(*log_decay.shape[1:], module.head_dim)
    outputs, carried = [], at_start
    for segment, *own in zip(segments, *(each.split(sizes) for each in (qkv, log_decay, beta, gate)), strict=True):
        arguments = module, segment, *(carried if segment.continues else at_start), *own
        output, state = checkpoint(_run_segment, *arguments, use_reentrant=False, preserve_rng_state=False)
        outputs.append(output)
        carried = own[0][SEGMENT - history :], state
    return module.o_proj(torch.cat(outputs).flatten(1))[None]


def _run_segment(
    module: Any,
    segment: _Segment,
    earlier_qkv: torch.Tensor,
    state: torch.Tensor,
    qkv: torch.Tensor,
    log_decay: torch.Tensor,
    beta: torch.Tensor,
    gate: torch.Tensor,
) -> tuple[torch.Tensor, torch.Tensor]:
    """Return a segment's input to the output projection, [tokens, heads, head_dim], and the state at its end.

    `qkv` is [tokens, 3 * heads * head_dim], and `earlier_qkv` has the few tokens before it that the convolution sees.
    `log_decay` and `gate` are [tokens, heads, head_dim], and `beta` is [tokens, heads].
    """
    signal = torch.cat([earlier_qkv, segment.pad(qkv)]).T.to(torch.float32, memory_format=torch.contiguous_format)
    mixed = ACT2FN[module.activation](conv1d(signal, module.conv1d.weight.float(), groups=len(signal)))
    query, key, value = mixed.T.unflatten(1, (3, -1, module.head_dim)).unbind(1)
    rule = _delta_rule_of_transformers if has_fast_delta_rule(qkv.device) else _plain_delta_rule
    output, state = rule(query, key, value, segment.pad(log_decay), segment.pad(beta), state, segment.padded)
    return module.o_norm(segment.unpad(output.to(qkv.dtype)), gate), state


def has_fast_delta_rule(device: torch.device) -> bool:
    """Tell whether transformers runs the delta rule with the kernels of an installed flash-linear-attention."""
    return device.type == "cuda" and is_flash_linear_attention_available()


def _plain_delta_rule(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    log_decay: torch.Tensor,
    beta: torch.Tensor,
    state: torch.Tensor,
    lengths: Sequence[int],
) -> tuple[torch.Tensor, torch.Tensor]:
    """Run the delta rule on pieces of whole chunks, [tokens, heads, head_dim]. Only the first begins from `state`."""
    query, key, value, log_decay, beta = (
        each.unflatten(0, (-1, CHUNK)).transpose(1, 2).contiguous()
        for each in (query, key, value, log_decay, beta.float()[..., None])
    )
    query, key = (each * (each.square().sum(-1, keepdim=True) + _NORM_EPSILON).rsqrt() for each in (query, key))
    restarts = {end // CHUNK for end in accumulate(lengths)}
    output, state = chunked_delta_rule(query * query.shape[-1] ** -0.5, key, value, log_decay, beta, state, restarts)
    return output.transpose(1, 2).flatten(0, 1), state


def _delta_rule_of_transformers(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    log_decay: torch.Tensor,
    beta: torch.Tensor,
    state: torch.Tensor,
    lengths: Sequence[int],
) -> tuple[torch.Tensor, torch.Tensor]:
    """Do what `_plain_delta_rule` does, with one call for each piece, and with inputs in the model's dtype."""
    from transformers.models.glm5_next.modeling_glm5_next import chunk_kimi_delta_attention

    tensors = *(each.to(beta.dtype).contiguous() for each in (query, key, value)), log_decay, beta
    outputs: list[torch.Tensor] = []
    options = {"output_final_state": True, "use_qk_l2norm_in_kernel": True}
    for *qkv, g, own_beta in zip(*(each[None].split(list(lengths), dim=1) for each in tensors), strict=True):
        initial = None if outputs else state[None]
        output, final = chunk_kimi_delta_attention(*qkv, g=g, beta=own_beta, initial_state=initial, **options)
        outputs.append(output[0])
    return torch.cat(outputs), final[0]
