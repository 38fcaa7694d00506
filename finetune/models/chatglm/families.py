"""The families that share the `chatglm` architecture, and how to tell them apart."""

from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch

from finetune.chat.jinja import find_template
from finetune.chat.messages import ChatFormat
from finetune.chat.processor import Processor
from finetune.chat.template import TemplateFormat
from finetune.chat.tokenizer import Tokenizer
from finetune.config.schema import ModelSection
from finetune.errors import UserError
from finetune.models.chatglm.chat_formats import RoleFormat, RoundsFormat
from finetune.models.chatglm.config import ChatGLMConfig, load_config
from finetune.models.chatglm.images import SquareImages
from finetune.models.chatglm.model import ChatGLMForConditionalGeneration, hidden_states
from finetune.models.chatglm.tokenizers import ChatGlmTokenizer, Glm4Tokenizer
from finetune.models.family import Family, Stage, stop_ids
from finetune.storage.text import read_json

# For glm-4-9b, the base model: the chat model's format, without its tools.
_GLM4_TEMPLATE = (
    "[gMASK]<sop>{% for turn in messages %}"
    "{% if turn.tools %}{{ raise_exception('no format for tools; set model.chat_template') }}{% endif %}"
    "<|{{ turn.role }}|>{{ turn.metadata }}\n{{ turn.content }}"
    "{% endfor %}{% if add_generation_prompt %}<|assistant|>{% endif %}"
)


def _role_stops(folder: Path, config: ChatGLMConfig, tokenizer: Tokenizer) -> list[int]:
    """These models end a reply by opening the next speaker's turn."""
    next_roles = [tokenizer.special_token_id("<|user|>"), tokenizer.special_token_id("<|observation|>")]
    return list(dict.fromkeys([*stop_ids(folder, config, tokenizer.eos), *next_roles]))


def _glm4_processor(folder: Path, config: ChatGLMConfig, section: ModelSection) -> Processor:
    tokenizer = Glm4Tokenizer(folder)
    stops = _role_stops(folder, config, tokenizer)
    template = find_template(folder, section.chat_template) or _GLM4_TEMPLATE
    return Processor(tokenizer, TemplateFormat(tokenizer, template, stops, section.thinking), stops)


def _glm4v_processor(folder: Path, config: ChatGLMConfig, section: ModelSection) -> Processor:
    _refuse_template(section, "glm-4v")
    if not (vision := config.vision_config):
        raise UserError(f"{folder / 'config.json'} has no vision_config, so model.family cannot be glm-4v.")
    tokenizer = Glm4Tokenizer(folder)
    image_ids = [
        tokenizer.special_token_id(name) for name in ("<|begin_of_image|>", "<|endoftext|>", "<|end_of_image|>")
    ]
    images = SquareImages(image_ids[1], vision["image_size"], vision["image_size"] // vision["patch_size"] // 2)
    return Processor(tokenizer, RoleFormat(tokenizer, image_ids), _role_stops(folder, config, tokenizer), images)


def _chatglm_processor(family: str, folder: Path, config: ChatGLMConfig, section: ModelSection) -> Processor:
    _refuse_template(section, family)
    tokenizer = ChatGlmTokenizer(folder)
    chat: ChatFormat
    if family == "chatglm3":
        chat, stops = RoleFormat(tokenizer, names_calls=True), _role_stops(folder, config, tokenizer)
    else:
        stops = stop_ids(folder, config, tokenizer.eos)
        rounds = RoundsFormat(tokenizer, stops[0])
        chat = replace(rounds, question="{text}") if family == "codegeex2" else rounds
    return Processor(tokenizer, chat, stops)


def _refuse_template(section: ModelSection, family: str) -> None:
    if section.chat_template:
        raise UserError(f"{family} has a fixed chat format that no template can express. Remove model.chat_template.")


def _construct(config: ChatGLMConfig, dtype: torch.dtype) -> ChatGLMForConditionalGeneration:
    return ChatGLMForConditionalGeneration._from_config(config, dtype=dtype)


def _attention_shape(config: ChatGLMConfig) -> tuple[int, int, int, int]:
    return config.num_attention_heads, config.kv_groups, config.kv_channels, config.kv_channels


def _encoder_stages(config: ChatGLMConfig) -> list[Stage]:
    layers = (f".transformer.layers.{index}" for index in range(config.vision_config["num_hidden_layers"]))
    return [Stage(f"transformer.vision{name}") for name in (".patch_embedding", *layers, "")]


_GLM4 = Family("glm-4", load_config, _glm4_processor, _construct, hidden_states, attention_shape=_attention_shape)
CHATGLM_FAMILIES = (
    _GLM4,
    replace(
        _GLM4,
        name="glm-4v",
        load_processor=_glm4v_processor,
        encoder_stages=_encoder_stages,
        parts={
            r"^transformer\.vision\.(conv|linear_proj)\.": "projector",
            r"^transformer\.vision\.": "vision",
        },
    ),
    replace(_GLM4, name="chatglm3", load_processor=partial(_chatglm_processor, "chatglm3")),
    replace(_GLM4, name="codegeex2", load_processor=partial(_chatglm_processor, "codegeex2")),
    replace(
        _GLM4,
        name="chatglm2",
        load_config=partial(load_config, rope_interpolates=True),
        load_processor=partial(_chatglm_processor, "chatglm2"),
    ),
)


def detect_family(folder: Path, config: dict[str, Any]) -> str:
    if config.get("vision_config"):
        return "glm-4v"
    tokenizer_config = read_json(folder / "tokenizer_config.json", optional=True)
    added = [token["content"] for token in tokenizer_config.get("added_tokens_decoder", {}).values()]
    if "<sop>" in added or config.get("padded_vocab_size") == 151552:
        return "glm-4"
    # No field of the 6B models' architecture separates them. Their tokenizer's source is read as text, never run.
    source = folder / "tokenization_chatglm.py"
    if "<|user|>" in added or (source.is_file() and b"<|user|>" in source.read_bytes()):
        return "chatglm3"
    for name in (config.get("_name_or_path"), tokenizer_config.get("name_or_path"), folder.resolve().name):
        for family in ("chatglm3", "chatglm2", "codegeex2"):
            if family in str(name).lower().rstrip("/").rpartition("/")[2]:
                return family
    raise UserError(
        f"{folder} does not tell whether it is ChatGLM2 or ChatGLM3, whose chat formats differ. "
        "Set model.family to chatglm2, chatglm3 or codegeex2."
    )
