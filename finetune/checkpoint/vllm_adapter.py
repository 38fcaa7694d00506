"""Writes a LoRA adapter in the form that vLLM loads: peft's files, under vLLM's names for the layers."""

import json
from collections.abc import Iterator, Mapping
from pathlib import Path

import torch
from torch.nn.functional import pad

from finetune.models.adapter import PEFT_PREFIX
from finetune.models.family import Family
from finetune.storage.tensors import TensorSpec, write_safetensors


def write_vllm_adapter(
    folder: Path, tensors: Mapping[str, torch.Tensor], scales: Mapping[str, float], family: Family
) -> None:
    """Write whole LoRA tensors, named as in a checkpoint, into an existing folder.

    `scales` has the factor on each LoRA layer's output, by the layer's name. It is multiplied into B, and every layer
    is padded with zeros to the largest rank, so the config needs no per-layer patterns, which would have to be renamed.
    """
    rank = max(len(tensors[f"{layer}.lora_A.weight"]) for layer in scales)
    converted: dict[str, torch.Tensor] = {}
    targets = []
    for layer, scale in scales.items():
        a, b = (tensors[f"{layer}.lora_{side}.weight"].detach().to("cpu", torch.float32) for side in "AB")
        a, b = pad(a, (0, 0, 0, rank - len(a))), pad(b * scale, (0, rank - len(a)))
        for name, rows in _vllm_layers(layer, b, family):
            converted |= {f"{PEFT_PREFIX}{name}.lora_A.weight": a, f"{PEFT_PREFIX}{name}.lora_B.weight": rows}
            targets.append(name)
    specs = {name: TensorSpec(tuple(tensor.shape), tensor.dtype) for name, tensor in converted.items()}
    write_safetensors(folder / "adapter_model.safetensors", specs, converted.values())
    config = {"peft_type": "LORA", "task_type": "CAUSAL_LM", "r": rank, "lora_alpha": rank, "target_modules": targets}
    (folder / "adapter_config.json").write_text(json.dumps(config, indent=2) + "\n", encoding="utf-8")


def _vllm_layers(layer: str, b: torch.Tensor, family: Family) -> Iterator[tuple[str, torch.Tensor]]:
    """Yield the layers that vLLM has in place of one of ours, each with its rows of B, [out_features, rank]."""
    parent, _, name = layer.rpartition(".")
    if name == "gate_up_proj" and family.vllm_splits_gate_up:
        yield from zip((f"{parent}.gate_proj", f"{parent}.up_proj"), b.chunk(2), strict=True)
    else:
        yield layer, b
