"""GLM-5 to GLM-5.3, whose sparse attention (DSA) looks only at the top-k tokens that an indexer picks."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from transformers import PreTrainedConfig, PreTrainedModel, masking_utils

from finetune.data.batch import MicroBatch
from finetune.models.hf.text import TEXT, run_decoder


def _construct(config: PreTrainedConfig, dtype: torch.dtype) -> PreTrainedModel:
    model = TEXT.construct(config, dtype)
    for layer in model.get_decoder().layers:
        layer.self_attn.forward = partial(attend_by_sequence, layer.self_attn.forward, model.config)
    return model


def attend_by_sequence(
    forward: Callable[..., Any],
    config: PreTrainedConfig,
    hidden_states: torch.Tensor,
    sequence_lengths: Sequence[int] = (),
    **inputs: Any,
) -> Any:
    """Call attention once for each packed sequence, because the indexer scores every pair of tokens in its input."""
    if len(sequence_lengths) < 2:
        return forward(hidden_states, **inputs)
    outputs, start = [], 0
    for length in sequence_lengths:
        own = slice(start, start := start + length)
        hidden, earlier = hidden_states[:, own], inputs.get("prev_topk_indices")
        rotary = inputs["position_embeddings"]
        changes = {
            "position_embeddings": rotary and tuple(each[:, own] for each in rotary),
            "position_ids": inputs["position_ids"][:, own],
            "prev_topk_indices": None if earlier is None else earlier[:, own],
            "attention_mask": masking_utils.create_compression_mask(config, hidden, None),
        }
        outputs.append(forward(hidden, **inputs | changes))
    attended, _, topk_indices = zip(*outputs, strict=True)
    return torch.cat(attended, dim=1), None, None if topk_indices[0] is None else torch.cat(topk_indices, dim=1)


def _hidden_states(model: PreTrainedModel, batch: MicroBatch) -> torch.Tensor:
    return run_decoder(model.get_decoder(), batch, position_ids=batch.position_ids, sequence_lengths=batch.lengths)


SPARSE_ATTENTION = replace(
    TEXT,
    name="glm_moe_dsa",
    construct=_construct,
    hidden_states=_hidden_states,
    # Older releases of transformers describe the mask in another way.
    enable_packing=lambda _config, _max_length: hasattr(masking_utils, "create_compression_mask"),
    attention_shape=lambda _config: None,
    without_gradient=r"\.indexer\.",
    # Attention calls its layers once for each sequence, and the number of sequences differs between ranks.
    gathered_whole=r"\.self_attn$",
    has_prediction_layers=True,
    supports_batched_generation=False,
)
