"""What the reference cases leave open: several ChatGLM2 rounds, tools, odd templates and hostile text."""

import json

import pytest
import sentencepiece

from finetune.chat.messages import Message, RowError
from finetune.chat.template import TemplateFormat
from finetune.models.hf.tokenizer import HFTokenizer
from tests.support.native import CONVERSATIONS, expected_tokens, write_native, write_tokenizer
from tests.support.oracle import open_model
from tests.support.runs import CASES, REFERENCE


def turns(*texts):
    return [Message(("user", "assistant")[index % 2], text) for index, text in enumerate(texts)]


def supervised(tokens):
    return [label for label in tokens.labels if label != -100]


@pytest.fixture(scope="module")
def native(tmp_path_factory):
    folder = tmp_path_factory.mktemp("native")
    return write_native(folder, "glm"), open_model(folder).processor


@pytest.fixture(scope="module")
def codecs(native):
    return {case: open_model(REFERENCE / case / "model").processor for case in CASES} | {"native": native[1]}


def test_native_ids_are_the_templates(native):
    tokenizer, processor = native
    for texts in CONVERSATIONS:
        assert processor.encode(turns(*texts)) == [expected_tokens(tokenizer, texts)]


def test_chatglm2_takes_a_sequence_for_each_round(codecs):
    encode = sentencepiece.SentencePieceProcessor(model_file=str(REFERENCE / "chatglm2/model/tokenizer.model")).encode
    first, second = codecs["chatglm2"].encode(turns("a", "b", "c", "d"))
    assert first.input_ids == [441, 443, *encode("[Round 1]\n\n问：a\n\n答："), *encode("b"), 2]
    assert second.input_ids == [
        441,
        443,
        *encode("[Round 1]\n\n问：a\n\n答：b\n\n[Round 2]\n\n问：c\n\n答："),
        *encode("d"),
        2,
    ]
    assert [supervised(first), supervised(second)] == [[*encode("b"), 2], [*encode("d"), 2]]
    with pytest.raises(RowError, match="no system turn"):
        codecs["chatglm2"].encode([Message("system", "s"), *turns("a", "b")])


@pytest.mark.parametrize("case", ["chatglm3", "glm-4"])
def test_a_tool_call_ends_in_the_observation_token(codecs, case):
    processor = codecs[case]
    call = [Message("user", "a"), Message("assistant", "{}", metadata="f")]
    (alone,) = processor.encode(call)
    (answered,) = processor.encode([*call, Message("observation", "result"), Message("assistant", "b")])
    (plain,) = processor.encode(turns("a", "b"))
    assert supervised(alone)[-1] == processor.tokenizer.special_token_id("<|observation|>")
    assert supervised(answered) == supervised(alone) + supervised(plain)


@pytest.mark.parametrize("case", ["glm-4v", "glm-4", "chatglm3"])
def test_a_reply_that_another_follows_is_not_taught_to_stop(codecs, case):
    processor = codecs[case]
    (tokens,) = processor.encode([*turns("a", "Let me look."), Message("assistant", "b")])
    roles = [token for token in supervised(tokens) if token in processor.tokenizer.special_tokens.values()]
    assert roles == [
        processor.tokenizer.special_token_id("<|assistant|>"),
        processor.tokenizer.special_token_id("<|user|>"),
    ]


@pytest.mark.parametrize(
    ("messages", "key"),
    [
        ([Message("system", "s", tools=[{"name": "f"}]), *turns("a", "b")], "tools"),
        ([Message("user", "a"), Message("assistant", "{}", metadata="f")], "tool call"),
    ],
)
def test_what_a_template_would_drop_is_an_error(codecs, messages, key):
    with pytest.raises(RowError, match=f"leaves out the {key}"):
        codecs["native"].encode(messages)


def test_chatglm3_lists_tools_in_the_system_turn(codecs):
    tools = [{"name": "f"}]
    as_text = Message("system", f"Use:\n{json.dumps(tools, indent=4)}")
    encode = codecs["chatglm3"].encode
    assert encode([Message("system", "Use:", tools=tools), *turns("a", "b")]) == encode([as_text, *turns("a", "b")])


def test_a_template_that_rewrites_earlier_turns_gets_a_sequence_for_each(tmp_path):
    template = (
        "{% for m in messages %}<|{{ m.role }}|>"
        "{{ m.content if loop.last or m.role == 'user' else m.content[-1] }}{% endfor %}"
        "{% if add_generation_prompt %}<|assistant|>{% endif %}"
    )
    loaded, tokenizer = write_tokenizer(tmp_path), HFTokenizer(tmp_path)
    chat = TemplateFormat(tokenizer, template, [tokenizer.special_token_id("<|user|>")])
    first, second = chat.encode(turns("a", "so, b", "c", "so, d"))
    assert loaded.decode(second.input_ids) == "<|user|>a<|assistant|>b<|user|>c<|assistant|>so, d<|user|>"
    assert [loaded.decode(supervised(tokens)) for tokens in (first, second)] == ["so, b<|user|>", "so, d<|user|>"]
