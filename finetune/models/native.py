"""Decoder-only models that transformers implements: `glm`, `glm4` and any other."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import nn
from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    AttentionInterface,
    AutoConfig,
    AutoModelForCausalLM,
    PreTrainedConfig,
    PreTrainedModel,
)

from finetune.chat.codec import ChatCodec
from finetune.chat.jinja import find_template
from finetune.chat.template import TemplateFormat
from finetune.chat.tokenizers import NativeTokenizer
from finetune.data.batches import Batch
from finetune.errors import UserError
from finetune.models.attention import attend_within
from finetune.models.family import Family, stop_ids

# transformers builds no mask for an attention implementation that registers none.
_PACKED_ATTENTION = "finetune_packed"


def _load_config(folder: Path) -> PreTrainedConfig:
    try:
        config = AutoConfig.from_pretrained(folder, trust_remote_code=False)
    except Exception as error:
        # Config validation raises ValueError, TypeError, KeyError and types of huggingface_hub's own.
        raise UserError(f"transformers cannot read {folder / 'config.json'}: {str(error).strip()}") from error
    if type(config) not in MODEL_FOR_CAUSAL_LM_MAPPING or config.is_encoder_decoder or hasattr(config, "vision_config"):
        raise UserError(
            f"{folder} holds a {config.model_type} model, which is not a decoder-only text model. "
            "For images, use zai-org/glm-4v-9b."
        )
    return config


def _load_codec(folder: Path, config: PreTrainedConfig, template: str | None) -> ChatCodec:
    template = template or find_template(folder)
    tokenizer = NativeTokenizer(folder, template or "")
    if not (stops := stop_ids(folder, config, tokenizer.eos)):
        raise UserError(f"{folder} names no stop token. Set eos_token_id in its generation_config.json.")
    return ChatCodec(tokenizer, TemplateFormat(tokenizer, template, stops) if template else None, stops)


def _enable_packing(config: PreTrainedConfig, max_length: int) -> bool:
    """Only plain causal attention can be run per sequence: no window, no recurrence, no length-dependent rotary."""
    model_class = MODEL_FOR_CAUSAL_LM_MAPPING[type(config)]
    windows = [getattr(config, name, None) or max_length for name in ("sliding_window", "attention_chunk_size")]
    rotary = str(getattr(config, "rope_parameters", ""))
    packs = (
        model_class._supports_attention_backend
        and model_class._supports_sdpa
        and not getattr(model_class, "_is_stateful", False)
        and set(getattr(config, "layer_types", None) or ()) <= {"full_attention", "sliding_attention"}
        and min(windows) >= max_length
        and not any(kind in rotary for kind in ("dynamic", "longrope"))
    )
    if packs:
        AttentionInterface.register(_PACKED_ATTENTION, _packed_attention)
        config._attn_implementation = _PACKED_ATTENTION
    return packs


def _packed_attention(
    _module: nn.Module,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    _mask: None = None,
    *,
    sequence_lengths: list[int],
    scaling: float | None = None,
    dropout: float = 0.0,
    **_others: Any,
) -> tuple[torch.Tensor, None]:
    return attend_within(query, key, value, sequence_lengths, scaling, dropout).contiguous(), None


def _construct(config: PreTrainedConfig, dtype: torch.dtype) -> PreTrainedModel:
    return AutoModelForCausalLM.from_config(config, dtype=dtype, trust_remote_code=False)


def _hidden_states(model: PreTrainedModel, batch: Batch) -> torch.Tensor:
    packed = {}
    if model.config._attn_implementation == _PACKED_ATTENTION:
        packed = {"position_ids": batch.positions[None], "sequence_lengths": batch.lengths}
    return model.get_decoder()(input_ids=batch.input_ids[None], use_cache=False, **packed)[0][0]


_GLM = Family("glm", _load_config, _load_codec, _construct, _hidden_states, _enable_packing)
NATIVE_FAMILIES = (_GLM, replace(_GLM, name="glm4"), replace(_GLM, name="transformers", verified=False))
