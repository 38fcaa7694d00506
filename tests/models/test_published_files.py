"""The real tokenizers, templates, configs and weight indexes."""

import json
import re
import shutil

import pytest

from finetune.chat.messages import Attachment, Message
from finetune.config.schema import ModelSection
from finetune.errors import UserError
from finetune.models.registry import find_family
from finetune.models.spec import ModelSpec
from tests.support.oracle import open_model
from tests.support.runs import REFERENCE

VECTORS = {
    "你好": ([109377], [36474, 54591]),
    "\n": ([198], [30910, 13]),
    "\n你好": ([198, 109377], [30910, 13, 39701]),
    "Hello, world!": ([9703, 11, 1879, 0], [13755, 30932, 993, 30992]),
    "12345 tokens": ([108714, 100461, 11206], [30910, 30939, 30943, 30966, 30972, 30970, 24690]),
    "I'm OK.\n\n  x": ([40, 2776, 10397, 382, 220, 856], [307, 30953, 30924, 8757, 30930, 13, 13, 265, 30948]),
    "👋": ([9281, 239, 233], [30910, 243, 162, 148, 142]),
    "<|user|>": ([27, 91, 872, 91, 29], [906, 31007, 4865, 31007, 30994]),
}
GLM4_PROMPT = "151331 151333 151336 198 109377 151337"
PROMPTS = {
    "chatglm2-6b": "64790 64792 790 30951 517 30910 30939 30996 13 13 54761 31211 39701 13 13 55437 31211",
    "chatglm3-6b": "64790 64792 64795 30910 13 36474 54591 64796",
    "glm-4-9b-chat": GLM4_PROMPT,
    "glm-4-9b-chat-1m": GLM4_PROMPT,
    "glm-4v-9b": GLM4_PROMPT,
}


def numbers(text):
    return [int(word) for word in text.split()]


@pytest.mark.parametrize("name", PROMPTS)
def test_token_vectors_and_prompts(published, name):
    processor = open_model(published / name).processor
    assert {text: processor.tokenizer.encode(text) for text in VECTORS} == {
        text: ids[name.startswith("chatglm")] for text, ids in VECTORS.items()
    }
    assert processor.prompt([Message("user", "你好")]).input_ids == numbers(PROMPTS[name])


def test_a_conversation_with_an_image(published):
    processor = open_model(published / "glm-4v-9b").processor
    question = Message("user", "图中的狗是什么品种？", images=[Attachment(REFERENCE / "glm-4v/images/0.png")])
    (tokens,) = processor.encode([question, Message("assistant", "图中是一只拉布拉多犬。")])
    prompt = numbers("151331 151333 151336 198 151339 151329 151340 98598 98992 100555 101052 101939 11314 151337")
    reply = numbers("198 111000 127102 98993 114571 98362 104343 1773 151336")
    assert (tokens.input_ids, tokens.labels) == (prompt + reply, [-100] * len(prompt) + reply)
    assert tokens.length == len(tokens.input_ids) + 1599


def test_only_the_text_model_encodes_the_newline_with_the_content(published):
    chat, vision = (open_model(published / name).processor for name in ("glm-4-9b-chat", "glm-4v-9b"))
    message, encode = [Message("user", "\nHi")], chat.tokenizer.encode
    assert encode("\n\nHi") != encode("\n") + encode("\nHi")
    assert chat.prompt(message).input_ids[3:-1] == encode("\n\nHi")
    assert vision.prompt(message).input_ids[3:-1] == encode("\n") + encode("\nHi")


@pytest.mark.parametrize(
    ("name", "family", "parameters", "tensors"),
    [
        ("chatglm2-6b", "chatglm2", 6_243_584_000, 200),
        ("codegeex2-6b", "codegeex2", 6_243_584_000, 200),
        ("chatglm3-6b", "chatglm3", 6_243_584_000, 200),
        ("chatglm3-6b-32k", "chatglm3", 6_243_584_000, 200),
        ("glm-4-9b-chat", "glm-4", 9_399_951_360, 284),
        ("glm-4-9b-chat-1m", "glm-4", 9_399_951_360 + 40 * 512 * 4097, 284),
        ("glm-4v-9b", "glm-4v", 13_906_320_896, 1054),
    ],
)
def test_names_and_counts_on_the_meta_device(published, tmp_path, name, family, parameters, tensors):
    folder = shutil.copytree(published / name, tmp_path / "renamed", copy_function=shutil.copyfile)
    folder.chmod(0o755)
    if not (folder / "tokenizer.model").exists():
        shutil.copyfile(published / "chatglm3-6b/tokenizer.model", folder / "tokenizer.model")
    spec = open_model(folder)
    model = spec.base
    assert spec.family.name == family
    assert (sum(parameter.numel() for parameter in model.parameters()), len(model.state_dict())) == (
        parameters,
        tensors,
    )
    if family == "glm-4v":
        assert sum(parameter.numel() for parameter in model.transformer.vision.parameters()) == 4_506_369_536
    else:
        (index,) = (json.loads(file.read_text()) for file in folder.glob("*.index.json"))
        assert model.state_dict().keys() == index["weight_map"].keys()
        assert index["metadata"]["total_size"] == 2 * parameters + 64


def test_every_published_config_is_built_or_refused_by_name(published):
    found = {}
    for folder in (file.parent for file in published.glob("*/config.json")):
        try:
            family = find_family(folder, ModelSection(path=str(folder)))
        except UserError as error:
            found[folder.name] = re.search("first ChatGLM-6B.*Use zai-org/chatglm3-6b", str(error)) and "refused"
            continue
        model = ModelSpec("", folder, family, family.load_config(folder), None).base
        assert all(parameter.is_meta for parameter in model.parameters())
        found[folder.name] = (family.name, sum(parameter.numel() for parameter in model.parameters()))
        if family.name == "glm4v":
            assert model.model.language_model.rotary_emb.inv_freq.shape == (32,)
    assert [name for name, outcome in found.items() if not isinstance(outcome, tuple)] == ["chatglm-6b"]
    assert found["chatglm-6b"] == "refused"
    assert found["GLM-4.1V-9B-Thinking"] == ("glm4v", 10_292_777_472)
    assert [found[name][0] for name in ("GLM-4.5", "GLM-5", "GLM-5.1", "GLM-5.2")] == ["glm4_moe", *["glm_moe_dsa"] * 3]
