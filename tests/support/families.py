"""A tiny checkpoint of each later GLM, written by transformers, with data and a plain loss for it."""

import json
import re

import numpy as np
import torch
from PIL import Image
from safetensors.torch import load_file, save_file
from torch.nn.functional import cross_entropy
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText, GenerationConfig
from transformers.models.glm4v.image_processing_pil_glm4v import Glm4vImageProcessorPil
from transformers.models.glm5_next.image_processing_pil_glm5_next import Glm5NextImageProcessorPil

from tests.support.native import CONVERSATIONS, labels_for, write_tokenizer

IMAGE_TAGS = ["<|begin_of_image|>", "<|image|>", "<|end_of_image|>"]
TEMPLATE = (
    "[gMASK]<sop>{% for m in messages %}<|{{ m.role }}|>\n{% if m.content is string %}{{ m.content }}{% else %}"
    "{% for part in m.content %}{{ part.text if part.type == 'text' else '" + "".join(IMAGE_TAGS) + "' }}{% endfor %}"
    "{% endif %}{% endfor %}{% if add_generation_prompt %}<|assistant|>{% endif %}"
)
_TEXT = {"hidden_size": 32, "intermediate_size": 40, "num_hidden_layers": 2, "num_attention_heads": 2}
_TEXT |= {"num_key_value_heads": 1, "max_position_embeddings": 512, "initializer_range": 0.15}
_EXPERTS = {"n_routed_experts": 5, "num_experts_per_tok": 2, "moe_intermediate_size": 8, "first_k_dense_replace": 1}
_LATENT = {"num_key_value_heads": 2, "q_lora_rank": 12, "kv_lora_rank": 10, "qk_rope_head_dim": 4}
_LATENT |= {"qk_nope_head_dim": 6, "v_head_dim": 8, "mlp_layer_types": ["dense", "sparse"]}
_INDEXER = {"index_topk": 6, "index_head_dim": 8, "index_n_heads": 2, "indexer_types": ["full", "shared"]}
_ENCODER = {"depth": 2, "hidden_size": 16, "num_heads": 2, "out_hidden_size": 32, "intermediate_size": 24}
_ENCODER |= {"patch_size": 2, "image_size": 8, "initializer_range": 0.15}
# The limit of the SwiGLU is low enough to be reached, and the indexer has to choose.
_HYBRID = {"layer_types": ["linear_attention", "full_attention"], "qk_rope_head_dim": 0, "qk_nope_head_dim": 8}
_HYBRID |= {"linear_num_heads": 4, "linear_head_dim": 8, "hc_sinkhorn_iters": 3, "swiglu_limit": 0.7}
_HYBRID |= {"index_kpool": 2, "index_n_heads": 16, "indexer_types": ["full", "full"]}


def _axes(share, sections):
    rotary = {"rope_type": "default", "rope_theta": 100.0, "partial_rotary_factor": share, "mrope_section": sections}
    return {"rope_parameters": rotary}


TEXT_TYPES = {
    "glm4": {"head_dim": 16},
    "glm4_moe": _EXPERTS | {"head_dim": 16, "use_qk_norm": True},
    "glm4_moe_lite": _EXPERTS | _LATENT | {"moe_intermediate_size": 6},
    "glm_moe_dsa": _EXPERTS | _LATENT | _INDEXER,
}
VISION_TYPES = {
    "glm4v": _axes(0.5, [2, 1, 1]),
    "glm46v": _axes(0.5, [2, 1, 1]),
    "glm4v_moe": _EXPERTS | {"head_dim": 16} | _axes(0.5, [2, 1, 1]),
    "glm_ocr": _axes(1.0, [2, 3, 3]),
    "glm5_next": _EXPERTS | _LATENT | _INDEXER | _HYBRID,
}


def model_class(model_type):
    return AutoModelForImageTextToText if model_type in VISION_TYPES else AutoModelForCausalLM


def write_family(folder, model_type, sizes=None, encoder=None, **fields):
    """Experts get a routing bias that leaves one idle, and the files a multi-token-prediction layer."""
    tokenizer = write_tokenizer(folder, TEMPLATE, IMAGE_TAGS)
    stops = tokenizer.convert_tokens_to_ids(["<|endoftext|>", "<|user|>", "<|observation|>"])
    text = _TEXT | {"vocab_size": len(tokenizer), "pad_token_id": stops[0]} | (TEXT_TYPES | VISION_TYPES)[model_type]
    text |= sizes or {}
    if model_type in VISION_TYPES:
        start, image, end = tokenizer.convert_tokens_to_ids(IMAGE_TAGS)
        ids = {"image_start_token_id": start, "image_token_id": image, "image_end_token_id": end}
        encoder = _ENCODER | {"out_hidden_size": text["hidden_size"]} | (encoder or {})
        images = Glm4vImageProcessorPil(patch_size=2, size={"shortest_edge": 64, "longest_edge": 1200})
        if model_type == "glm5_next":
            encoder |= {"projection_intermediate_size": 40, "swiglu_limit": 0.7}
            images = Glm5NextImageProcessorPil(patch_size=2, min_image_tokens=2, max_image_tokens=37)
        config = AutoConfig.for_model(model_type, text_config=text, vision_config=encoder, **ids, **fields)
        images.save_pretrained(folder)
    else:
        config = AutoConfig.for_model(model_type, **text)
    torch.manual_seed(0)
    model = model_class(model_type).from_config(config)
    for name, buffer in model.named_buffers():
        if name.endswith("e_score_correction_bias"):
            buffer.uniform_(-0.1, 0.1)[3] = -9.001
    for name, parameter in model.named_parameters():
        # These start as constants, under which a mistake in their names or their order would not show.
        if re.search(r"A_log|dt_bias|_hc\.(base|scale)|index_kpool", name):
            parameter.data.add_(0.5 * torch.randn_like(parameter))
    model.generation_config = GenerationConfig(eos_token_id=stops)
    model.save_pretrained(folder)
    if "moe" in model_type or model_type in ("glm_ocr", "glm5_next"):
        tensors = load_file(folder / "model.safetensors")
        extra = {re.sub(r"layers\.1\.", "layers.2.", name): t + 1 for name, t in tensors.items() if "layers.1." in name}
        save_file(tensors | extra, folder / "model.safetensors", {"format": "pt"})
    return tokenizer


def write_data(folder, with_images):
    """Returns the file, and its conversations as transformers takes them."""
    rows = [
        [{"role": ("user", "assistant")[i % 2], "content": t} for i, t in enumerate(texts)] for texts in CONVERSATIONS
    ]
    if with_images:
        noise = np.random.RandomState(0)
        for name, size in {"wide": (9, 21), "tall": (50, 31), "small": (3, 3)}.items():
            Image.fromarray(noise.randint(0, 256, (*size, 3), dtype=np.uint8)).save(folder / f"{name}.png")
        wide, tall, small = ({"type": "image", "image": str(folder / f"{n}.png")} for n in ("wide", "tall", "small"))
        rows[0][0]["content"] = [wide, {"type": "text", "text": "Hello"}]
        rows[1][0]["content"] = [{"type": "text", "text": "This"}, tall, small, {"type": "text", "text": "or that?"}]
        rows[1][2]["content"] = [{"type": "text", "text": "And"}, wide]
    (folder / "data.jsonl").write_text("".join(json.dumps({"messages": row}) + "\n" for row in rows))
    return folder / "data.jsonl", rows


def plain_inputs(folder, tokenizer, messages):
    """What transformers' processor gives, which itself needs torchvision."""
    ids = [*tokenizer.apply_chat_template(messages, return_dict=False), tokenizer.convert_tokens_to_ids("<|user|>")]
    parts = [part for turn in messages if isinstance(turn["content"], list) for part in turn["content"]]
    inputs = {}
    if images := [Image.open(part["image"]) for part in parts if part["type"] == "image"]:
        in_tokens = "max_image_tokens" in (folder / "preprocessor_config.json").read_text()
        processor = Glm5NextImageProcessorPil if in_tokens else Glm4vImageProcessorPil
        inputs = dict(processor.from_pretrained(folder)(images=images, return_tensors="pt"))
        image, counts = (
            tokenizer.convert_tokens_to_ids("<|image|>"),
            iter((inputs["image_grid_thw"].prod(1) // 4).tolist()),
        )
        ids = [each for token in ids for each in [token] * (next(counts) if token == image else 1)]
        inputs["mm_token_type_ids"] = (torch.tensor([ids]) == image).long()
    return inputs | {"input_ids": torch.tensor([ids])}, torch.tensor(labels_for(tokenizer, ids))


def plain_loss(model, rows):
    total = sum(cross_entropy(model(**inputs).logits[0, :-1], labels[1:], reduction="sum") for inputs, labels in rows)
    return total / sum(int((labels != -100).sum()) for _, labels in rows)
