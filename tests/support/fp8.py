"""FP8 checkpoints in both published schemes, quantized and dequantized block by block in plain torch."""

import json
import re
import shutil

import torch
from safetensors.torch import save_file

from tests.support.family_case import Case
from tests.support.results import tensors_in

FP8 = torch.float8_e4m3fn
BLOCK = (6, 10)
"""No width of a tiny model divides by both of these."""
PER_CHANNEL = None
_KEPT = r"embed|lm_head|mlp\.gate\.|weights_proj|output_layer"


def fp8_config(block):
    if block:
        return {"quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic", "weight_block_size": list(block)}
    weights = {"num_bits": 8, "type": "float", "strategy": "channel", "symmetric": True, "dynamic": False}
    groups = {"group_0": {"targets": ["Linear"], "weights": weights}}
    stated = {"quant_method": "compressed-tensors", "format": "float-quantized", "config_groups": groups}
    return stated | {"ignore": ["lm_head", r"re:.*mlp\.gate$"]}


def spread_out(scales, shape, block):
    height, breadth = block or (1, shape[1])
    return scales.float().repeat_interleave(height, 0).repeat_interleave(breadth, 1)[: shape[0], : shape[1]]


def quantized(weight, block, scale_dtype=torch.float32):
    height, breadth = block or (1, weight.shape[1])
    largest = [[part.abs().max() for part in rows.split(breadth, 1)] for rows in weight.float().split(height)]
    scales = (torch.tensor(largest) / 448).to(scale_dtype)
    return (weight / spread_out(scales, weight.shape, block)).nan_to_num().clamp(-448, 448).to(FP8), scales


def dequantized(tensors, block):
    """Plain weights, with no scales."""
    plain, suffix = {}, "_scale_inv" if block else "_scale"
    for name, tensor in tensors.items():
        if tensor.dtype == FP8:
            plain[name] = tensor.float() * spread_out(tensors[name + suffix], tensor.shape, block)
        elif not re.search(r"\.(weight_scale(_inv)?|input_scale)$", name):
            plain[name] = tensor
    return plain


def write_fp8(twin, folder, block, *, nested=False, others=torch.float32):
    """Copies a model to `folder` in FP8, and leaves the dequantized weights in `twin`.

    Scales for each channel are in bf16, and come with input scales. The shards part some weights from their scales.
    """
    shutil.copytree(twin, folder, ignore=shutil.ignore_patterns("*.safetensors"))
    tensors = {}
    for name, tensor in tensors_in(twin).items():
        if tensor.ndim != 2 or not name.endswith(".weight") or re.search(_KEPT, name):
            tensors[name] = tensor if "e_score" in name else tensor.to(others)
        elif block:
            tensors[name], tensors[f"{name}_scale_inv"] = quantized(tensor, block)
        else:
            tensors[name], tensors[f"{name}_scale"] = quantized(tensor, block, torch.bfloat16)
            tensors[name.removesuffix("weight") + "input_scale"] = torch.ones(1)
    save_file(dequantized(tensors, block), twin / "model.safetensors", {"format": "pt"})
    files = {name: f"model-0000{1 + ('down_proj.weight_scale' in name)}-of-00002.safetensors" for name in tensors}
    for file in set(files.values()):
        save_file({name: t for name, t in tensors.items() if files[name] == file}, folder / file, {"format": "pt"})
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": files}))
    config = json.loads((folder / "config.json").read_text())
    (config["text_config"] if nested else config)["quantization_config"] = fp8_config(block)
    (folder / "config.json").write_text(json.dumps(config))
    return folder


class Fp8Case(Case):
    """A run trains the model in `fp8`, and `load` gives its dequantized twin."""

    def __init__(self, folder, model_type, block=BLOCK, *, nested=False, others=torch.float32, **fields):
        super().__init__(folder, model_type, **fields)
        self.block, self.fp8 = block, write_fp8(self.base, folder / "fp8", block, nested=nested, others=others)
        self.settings["model.path"] = self.fp8
