"""The config of a model whose `model_type` is `chatglm`, and the checks on its config.json."""

from pathlib import Path
from typing import Any, ClassVar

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
# The authors' code has these switches, and every published model sets them like this. We implement nothing else.
_FIXED = {
    "rmsnorm": True,
    "post_layer_norm": True,
    "apply_residual_connection_post_layernorm": False,
    "fp32_residual_connection": False,
}


class ChatGLMConfig(PreTrainedConfig):
    """The fields of config.json. Those that code outside this folder reads also go by transformers' usual names."""

    model_type = "chatglm"
    attribute_map: ClassVar = {
        "vocab_size": "padded_vocab_size",
        "intermediate_size": "ffn_hidden_size",
        "max_position_embeddings": "seq_length",
    }

    def __init__(self, **fields: Any) -> None:
        # The authors' code never ties its embeddings.
        super().__init__(**{**_DEFAULTS, **fields, "tie_word_embeddings": False})

    @property
    def num_key_value_heads(self) -> int:
        """The number of KV heads."""
        return self.multi_query_group_num if self.multi_query_attention else self.num_attention_heads


def load_config(folder: Path, *, rope_interpolates: bool = False) -> ChatGLMConfig:
    """Read and check a folder's config.json.

    With `rope_interpolates`, `rope_ratio` divides the positions, as in ChatGLM2. Otherwise it multiplies RoPE's base.
    """
    path = folder / "config.json"
    fields = read_json(path)
    missing = [name for name in _REQUIRED if name not in fields]
    if vision := fields.get("vision_config"):
        missing += [f"vision_config.{name}" for name in _REQUIRED_VISION if name not in vision]
        fields["vision_config"] = _VISION_DEFAULTS | vision
    if missing:
        raise UserError(f"{path} lacks the fields {', '.join(missing)}. Copy it again from the model's repository.")
    for name, value in _FIXED.items():
        if fields.get(name, value) != value:
            raise UserError(f"{path}: {name} is {fields[name]}, but only {value} is supported. Restore that value.")
    for name in ("attn_implementation", "auto_map", "num_key_value_heads", *ChatGLMConfig.attribute_map):
        fields.pop(name, None)
    return ChatGLMConfig(**fields | {"rope_interpolates": rope_interpolates})
