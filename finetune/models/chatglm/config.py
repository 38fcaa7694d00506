"""The fields of a `chatglm` config.json that shape the model."""

from pathlib import Path
from typing import Any

from transformers import PreTrainedConfig

from finetune.errors import UserError
from finetune.storage.text import read_json

_REQUIRED = ("num_layers", "hidden_size", "ffn_hidden_size", "num_attention_heads", "kv_channels", "padded_vocab_size")
_REQUIRED_VISION = ("num_hidden_layers", "hidden_size", "num_heads", "intermediate_size", "patch_size", "image_size")
_DEFAULTS = {
    "seq_length": 2048,
    "layernorm_epsilon": 1e-5,
    "rope_ratio": 1,
    "add_qkv_bias": False,
    "add_bias_linear": False,
    "multi_query_attention": False,
    "multi_query_group_num": 1,
    "attention_dropout": 0.0,
    "hidden_dropout": 0.0,
    "vision_config": None,
    "rope_interpolates": False,
}
_VISION_DEFAULTS = {"in_channels": 3, "layer_norm_eps": 1e-6, "hidden_act": "gelu", "scaling_factor": 1}
# Switches that the original code has, and that every published model leaves like this.
_FIXED = {
    "rmsnorm": True,
    "post_layer_norm": True,
    "apply_residual_connection_post_layernorm": False,
    "fp32_residual_connection": False,
}


class ChatGLMConfig(PreTrainedConfig):
    model_type = "chatglm"

    def __init__(self, **fields: Any) -> None:
        # The original code never ties its embeddings.
        super().__init__(**{**_DEFAULTS, **fields, "tie_word_embeddings": False})

    @property
    def kv_groups(self) -> int:
        return self.multi_query_group_num if self.multi_query_attention else self.num_attention_heads

    @property
    def vocab_size(self) -> int:
        return self.padded_vocab_size

    @property
    def max_position_embeddings(self) -> int:
        return self.seq_length


def load_config(folder: Path, *, rope_interpolates: bool = False) -> ChatGLMConfig:
    """With `rope_interpolates`, `rope_ratio` divides the positions (ChatGLM2) instead of multiplying the base."""
    path = folder / "config.json"
    fields = read_json(path)
    missing = [name for name in _REQUIRED if name not in fields]
    if vision := fields.get("vision_config"):
        missing += [f"vision_config.{name}" for name in _REQUIRED_VISION if name not in vision]
        fields["vision_config"] = _VISION_DEFAULTS | vision
    if missing:
        raise UserError(f"{path} lacks {', '.join(missing)}. Copy it again from the model's repository.")
    for name, value in _FIXED.items():
        if fields.get(name, value) != value:
            raise UserError(f"{path}: {name} is {fields[name]}, unlike in any published model. It must be {value}.")
    for name in ("attn_implementation", "auto_map", "vocab_size", "max_position_embeddings"):
        fields.pop(name, None)
    return ChatGLMConfig(**fields | {"rope_interpolates": rope_interpolates})
