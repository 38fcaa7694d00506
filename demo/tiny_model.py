"""Writes a small random model in the on-disk layout of glm-4v-9b or, without a vision encoder, of glm-4-9b."""

import base64
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file

from finetune.config.schema import ModelSection
from finetune.models.spec import ModelSpec

_CONTROLS = (
    *("<|endoftext|>", "[MASK]", "[gMASK]", "[sMASK]", "<sop>", "<eop>"),
    *("<|system|>", "<|user|>", "<|assistant|>", "<|observation|>", "<|begin_of_image|>", "<|end_of_image|>"),
)
DECODER = {
    "num_layers": 2,
    "hidden_size": 64,
    "ffn_hidden_size": 128,
    "num_attention_heads": 4,
    "kv_channels": 16,
    "multi_query_attention": True,
    "multi_query_group_num": 2,
    "add_qkv_bias": True,
    "layernorm_epsilon": 1.5625e-7,
    "seq_length": 512,
}
ENCODER = {
    "num_hidden_layers": 2,
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_heads": 4,
    "patch_size": 7,
    "image_size": 28,
    "layer_norm_eps": 1e-6,
    "scaling_factor": 1,
}


def write_config(folder: Path, fields: dict[str, Any], words: Sequence[str] = ()) -> None:
    """Write config.json, with `fields`, and a tokenizer of the 256 bytes, `words` and the control tokens."""
    folder.mkdir(parents=True, exist_ok=True)
    ids = _write_tokenizer(folder, words)
    config = {
        "model_type": "chatglm",
        "architectures": ["ChatGLMModel"],
        "torch_dtype": "bfloat16",
        "padded_vocab_size": -(-(max(ids.values()) + 1) // 32) * 32,
        "eos_token_id": [ids[name] for name in ("<|endoftext|>", "<|user|>", "<|observation|>")],
        "pad_token_id": ids["<|endoftext|>"],
    }
    _write_json(folder / "config.json", config | fields)


def write_model(folder: Path, fields: dict[str, Any], words: Sequence[str] = (), seed: int = 0) -> None:
    """Write what `write_config` does, and random bf16 weights in two shards."""
    write_config(folder, fields, words)
    generator = torch.Generator().manual_seed(seed)
    shapes = ModelSpec.open(ModelSection(path=str(folder))).base.state_dict()
    names = list(shapes)
    weight_map: dict[str, str] = {}
    for number, shard in enumerate((names[: len(names) // 2], names[len(names) // 2 :]), 1):
        file_name = f"model-{number:05}-of-00002.safetensors"
        tensors = {name: _random(name, shapes[name].shape, generator).bfloat16() for name in shard}
        save_file(tensors, folder / file_name, metadata={"format": "pt"})
        weight_map |= dict.fromkeys(shard, file_name)
    total_size = sum(2 * tensor.numel() for tensor in shapes.values())
    _write_json(
        folder / "model.safetensors.index.json", {"metadata": {"total_size": total_size}, "weight_map": weight_map}
    )


def _write_tokenizer(folder: Path, words: Sequence[str]) -> dict[str, int]:
    vocabulary = [*(bytes([byte]) for byte in range(256)), *(word.encode() for word in words)]
    lines = [f"{base64.b64encode(token).decode()} {rank}\n" for rank, token in enumerate(vocabulary)]
    (folder / "tokenizer.model").write_text("".join(lines))
    ids = {name: len(vocabulary) + index for index, name in enumerate(_CONTROLS)}
    added = {index: {"content": name, "special": True} for name, index in ids.items()}
    _write_json(folder / "tokenizer_config.json", {"added_tokens_decoder": added, "eos_token": "<|endoftext|>"})
    return ids


def _random(name: str, shape: torch.Size, generator: torch.Generator) -> torch.Tensor:
    """Make a random weight, scaled so that activations keep their size from layer to layer."""
    noise = torch.randn(shape, generator=generator)
    if len(shape) == 1:
        return noise * 0.02 + name.endswith("weight")
    return noise if "word_embeddings" in name else noise / noise[0].numel() ** 0.5


def _write_json(path: Path, content: dict[str, Any]) -> None:
    path.write_text(json.dumps(content, indent=2) + "\n")
