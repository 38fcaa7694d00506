"""Writes random models of any size, and conversations of chosen lengths for them."""

import json
import math
import random
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from tokenizers import Regex, Tokenizer, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

from demo.tiny_model import DECODER, write_config
from finetune.config.schema import ModelSection
from finetune.models.spec import ModelSpec
from finetune.storage.tensors import TensorSpec, write_safetensors

# These are sizes of decoders, with the keys of a transformers config.
SMALL = {"num_hidden_layers": 4, "hidden_size": 512, "intermediate_size": 1712, "vocab_size": 18_944}
SMALL |= {"num_attention_heads": 8, "num_key_value_heads": 2, "head_dim": 64}
GLM_4_9B = {"num_hidden_layers": 40, "hidden_size": 4096, "intermediate_size": 13_696, "vocab_size": 151_552}
GLM_4_9B |= {"num_attention_heads": 32, "num_key_value_heads": 2, "head_dim": 128}
GLM_4_9B_1M = GLM_4_9B | {"num_key_value_heads": 4, "seq_length": 1 << 20}
EXPERTS = {"n_routed_experts": 16, "num_experts_per_tok": 4, "moe_intermediate_size": 512, "first_k_dense_replace": 1}
# transformers' defaults for `glm5_next` are GLM-5.3-Flash's sizes, except for this one.
GLM_53_FLASH = {"index_kpool": 4, "hidden_size": 4096}
SMALL_ENCODER = {"num_hidden_layers": 6, "hidden_size": 224, "intermediate_size": 1920, "num_heads": 2}
SMALL_ENCODER |= {"patch_size": 14, "image_size": 392, "scaling_factor": 8}
GLM_4V_ENCODER = {"num_hidden_layers": 63, "hidden_size": 1792, "intermediate_size": 15_360, "num_heads": 16}
GLM_4V_ENCODER |= {"patch_size": 14, "image_size": 1120, "scaling_factor": 8}

_CONTROLS = ["<|endoftext|>", "[gMASK]", "<sop>", "<|system|>", "<|user|>", "<|assistant|>", "<|observation|>"]
_CONTROLS += ["<|begin_of_image|>", "<|image|>", "<|end_of_image|>"]
_TEMPLATE = (
    "[gMASK]<sop>{% for m in messages %}<|{{ m.role }}|>\n{% if m.content is string %}{{ m.content }}{% else %}"
    "{% for part in m.content %}{{ part.text or '" + "".join(_CONTROLS[-3:]) + "' }}{% endfor %}{% endif %}"
    "{% endfor %}{% if add_generation_prompt %}<|assistant|>{% endif %}"
)
_LETTERS = "abcdefghijklmnopqrstuvwxyz"
# What the chat format adds to the question, and to the answer.
_AROUND_QUESTION, _AROUND_ANSWER = 5, 2
ANSWER_SHARE = 0.4
_SHARD_BYTES = 2 << 30
_POOL = 1 << 22
_FP8_BLOCK = 128


def write_native(folder: Path, sizes: Mapping[str, int], model_type: str = "glm", *, weights: bool = True) -> Path:
    """Write a model in the layout of transformers, whose tokenizer has a token for each letter."""
    words = [*_CONTROLS, "\n", *_LETTERS]
    backend = Tokenizer(models.WordLevel({word: index for index, word in enumerate(words)}, _CONTROLS[0]))
    backend.pre_tokenizer = pre_tokenizers.Split(Regex(r"[\s\S]"), "isolated")
    backend.add_special_tokens(_CONTROLS)
    ends = {"eos_token": _CONTROLS[0], "pad_token": _CONTROLS[0]}
    PreTrainedTokenizerFast(tokenizer_object=backend, chat_template=_TEMPLATE, **ends).save_pretrained(folder)
    stops = [words.index(name) for name in ("<|endoftext|>", "<|user|>", "<|observation|>")]
    fields = {"dtype": "bfloat16", "pad_token_id": 0, "eos_token_id": stops, **sizes}
    if hasattr(AutoConfig.for_model(model_type), "vision_config"):
        fields = {"dtype": "bfloat16", "text_config": fields, "image_token_id": words.index("<|image|>")}
        if "hidden_size" in sizes:
            fields["vision_config"] = {"out_hidden_size": sizes["hidden_size"]}
    (config := AutoConfig.for_model(model_type, **fields)).save_pretrained(folder)
    if weights and "n_routed_experts" in sizes:
        # Files hold the experts apart, and transformers knows how.
        AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    elif weights:
        write_weights(folder)
    return folder


def write_legacy(
    folder: Path, sizes: Mapping[str, int], encoder: Mapping[str, Any] | None = None, *, weights: bool = True
) -> Path:
    """Write a model in the layout of glm-4-9b or, given a vision encoder, of glm-4v-9b. Each byte is a token."""
    names = {"num_hidden_layers": "num_layers", "intermediate_size": "ffn_hidden_size", "head_dim": "kv_channels"}
    names |= {"vocab_size": "padded_vocab_size", "num_key_value_heads": "multi_query_group_num"}
    fields = DECODER | {"seq_length": 131_072} | {names.get(key, key): value for key, value in sizes.items()}
    write_config(folder, fields | ({"vision_config": dict(encoder)} if encoder else {}))
    if weights:
        write_weights(folder)
    return folder


def write_weights(folder: Path, shared: Path | None = None) -> None:
    """Write random bf16 shards for the folder's config. Those of `shared`, a part of this model, are hard-linked."""
    index = "model.safetensors.index.json"
    weight_map = json.loads((shared / index).read_text())["weight_map"] if shared else {}
    for file in set(weight_map.values()):
        (folder / file).hardlink_to(Path(shared or "", file))
    shards: list[dict[str, TensorSpec]] = [{}]
    for name, tensor in ModelSpec.open(ModelSection(path=str(folder))).base.state_dict().items():
        if name not in weight_map:
            if sum(spec.nbytes for spec in shards[-1].values()) > _SHARD_BYTES:
                shards.append({})
            shards[-1][name] = TensorSpec(tuple(tensor.shape), torch.bfloat16)
    generator = torch.Generator().manual_seed(0)
    pool = torch.randn(2 * _POOL, generator=generator)
    for number, specs in enumerate(shards, len(set(weight_map.values())) + 1):
        file = f"model-{number:05}.safetensors"
        write_safetensors(folder / file, specs, (_random(name, spec, pool, generator) for name, spec in specs.items()))
        weight_map |= dict.fromkeys(specs, file)
    (folder / index).write_text(json.dumps({"metadata": {}, "weight_map": weight_map}))


def declare_fp8(folder: Path) -> Path:
    """Say in a model's config that its decoder is in FP8, in GLM-5's scheme."""
    scheme = {"quant_method": "fp8", "fmt": "e4m3", "weight_block_size": [_FP8_BLOCK] * 2}
    config = json.loads((folder / "config.json").read_text())
    config["quantization_config"] = scheme | {"modules_to_not_convert": ["lm_head", "visual"]}
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def _stored_tensors(spec: ModelSpec) -> Iterator[tuple[str, str, Sequence[int]]]:
    """Yield the name, the dtype and the shape of each tensor in a model's files. FP8 files hold the experts apart."""
    in_fp8 = spec.fp8_scheme.expected_layouts(spec.base) if spec.fp8_scheme else {}
    for name, tensor in spec.base.state_dict().items():
        if name not in in_fp8:
            yield name, "BF16", tensor.shape
            continue
        names, shape = [name], tensor.shape
        if tensor.ndim == 3:
            module, _, fused = name.rpartition(".")
            kinds = fused.split("_")[:-1]
            names = [f"{module}.{expert}.{kind}_proj.weight" for expert in range(len(tensor)) for kind in kinds]
            shape = (tensor.shape[1] // len(kinds), tensor.shape[2])
        for each in names:
            yield each, "F8_E4M3", shape
            yield f"{each}_scale_inv", "F32", [-(-size // _FP8_BLOCK) for size in shape]


def write_hollow_weights(folder: Path) -> Path:
    """Give a model weights that are all zero, and take no room: they are a hole in a sparse file."""
    header, end = {}, 0
    for name, dtype, shape in _stored_tensors(ModelSpec.open(ModelSection(path=str(folder)))):
        size = math.prod(shape) * {"F8_E4M3": 1, "BF16": 2, "F32": 4}[dtype]
        header[name] = {"dtype": dtype, "shape": shape, "data_offsets": [end, end := end + size]}
    text = json.dumps({"__metadata__": {"format": "pt"}} | header).encode()
    # The tensors begin on a block of their own, so that all of them lie in the hole.
    text += b" " * (-(8 + len(text)) % 4096)
    with (folder / "model.safetensors").open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        file.truncate(8 + len(text) + end)
    return folder


def _random(name: str, spec: TensorSpec, pool: torch.Tensor, generator: torch.Generator) -> torch.Tensor:
    """Make a flat random tensor from windows of one pool of numbers. Drawing 14 billion would take minutes."""
    if len(spec.shape) == 1:
        return pool[: spec.numel] * 0.02 + name.endswith("weight")
    scale = 1 if "embed" in name else (spec.shape[0] / spec.numel) ** 0.5
    size = min(spec.numel, _POOL)
    scaled = (pool[: 2 * size] * scale).bfloat16()
    starts = torch.randint(size, [-(-spec.numel // size)], generator=generator).tolist()
    return torch.cat([scaled[start : start + size] for start in starts])[: spec.numel]


def log_normal_lengths(count: int = 256, median: int = 200, longest: int = 1024) -> list[int]:
    """Return seeded conversation lengths that are spread like those of real chat data."""
    chance = random.Random(0)
    return [min(max(round(chance.lognormvariate(math.log(median), 0.7)), 20), longest) for _ in range(count)]


def write_data(path: Path, lengths: Iterable[int], *, images: bool = False, size: tuple[int, int] = (640, 480)) -> Path:
    """Write a conversation of each length, with 40% of it in the answer. With `images`, each gets its own image."""
    chance, noise = random.Random(0), np.random.default_rng(0)
    with path.open("w") as file:
        for index, length in enumerate(lengths):
            answer = round(length * ANSWER_SHARE)
            counts = {"user": length - answer - _AROUND_QUESTION, "assistant": answer - _AROUND_ANSWER}
            turns = [{"role": role, "content": "".join(chance.choices(_LETTERS, k=k))} for role, k in counts.items()]
            if images:
                turns[0]["image"] = f"{path.stem}-{index}.jpg"
                picture = Image.fromarray(noise.integers(256, size=(12, 16, 3), dtype=np.uint8)).resize(size)
                picture.save(path.parent / turns[0]["image"])
            file.write(json.dumps({"messages": turns}) + "\n")
    return path


def flops_per_token(sizes: Mapping[str, int], length: int, head_share: float = 1) -> float:
    """Count a LoRA step's FLOPs per token: 4 for each frozen matrix weight, plus attention, but no recomputation."""
    hidden, width = sizes["hidden_size"], sizes["head_dim"]
    queries, keys = sizes["num_attention_heads"] * width, sizes["num_key_value_heads"] * width
    layer = 4 * hidden * (2 * queries + 2 * keys + 3 * sizes["intermediate_size"]) + 6 * length * queries
    return sizes["num_hidden_layers"] * layer + 4 * head_share * hidden * sizes["vocab_size"]
