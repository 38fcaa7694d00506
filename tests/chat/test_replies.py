"""What training teaches a model to write reads back as the same reasoning, text and calls."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from finetune.chat.messages import IGNORE_INDEX, Call, Message
from finetune.chat.replies import Answer, ReplyReader
from tests.chat.test_published_templates import TAGS
from tests.support.native import write_native
from tests.support.oracle import open_model
from tests.support.runs import REFERENCE

SCHEMA = {"properties": {"text": {"type": "string"}}}
TOOLS = [{"type": "function", "function": {"name": "look_up", "parameters": SCHEMA}}]
ASKED = [Message("system", "Be brief.", tools=TOOLS), Message("user", "Well?")]
WORDS = st.sampled_from(
    ["42", "北京 👋", "two\nlines", "null", '"quoted"', "name\nnot arguments", 'Good\n{"score": 1}']
)
VALUES = st.sampled_from([42, 2.5, True, None, ["a", 1], {"k": "值"}])
CALLS = st.lists(st.builds(lambda text, n: Call("look_up", {"text": text, "n": n}), WORDS, VALUES), max_size=2)


@pytest.fixture(scope="module", params=["glm-4", "chatglm3", "GLM-4.5", "GLM-4.7-Flash", "GLM-5.1"])
def processor(request, tmp_path_factory):
    if request.param.islower() and request.param != "glm-4":
        return open_model(REFERENCE / request.param / "model").processor
    published = request.getfixturevalue("published")
    if request.param == "glm-4":
        return open_model(published / "glm-4-9b-chat").processor
    folder = tmp_path_factory.mktemp("model")
    write_native(folder, "glm", (published / request.param / "chat_template.jinja").read_text(), TAGS)
    return open_model(folder).processor


@given(content=WORDS | st.just(""), reasoning=WORDS, calls=CALLS)
def test_a_supervised_reply_reads_back(processor, content, reasoning, calls):
    content, reasoning = content or "Yes." * (not calls), reasoning * processor.format.keeps_reasoning
    reply = Message("assistant", content, calls=calls, reasoning=reasoning)
    written = [label for label in processor.encode([*ASKED, reply])[-1].labels if label != IGNORE_INDEX]
    found = ReplyReader(processor).answer(processor.prompt(ASKED), written, TOOLS)
    assert found == Answer.of([reply]) == Answer(content, reasoning, calls)


@pytest.mark.parametrize(
    ("opening", "text", "answer"),
    [
        ("<think>", "not done yet", Answer("", "not done yet")),
        ("", "<think>why</think><answer>so", Answer("so", "why")),
        ("", '<tool_call>{"name": "f", "arguments": {"a": 1}}</tool_call>', Answer("", "", [Call("f", {"a": 1})])),
        ("", "<tool_call>not a call</tool_call>", Answer("<tool_call>not a call</tool_call>")),
        (
            "",
            "<tool_call>f<arg_key>a</arg_key><arg_value>NaN</arg_value></tool_call>",
            Answer("", "", [Call("f", {"a": "NaN"})]),
        ),
    ],
)
def test_unfinished_and_odd_replies(tmp_path, opening, text, answer):
    tokenizer = write_native(tmp_path, "glm", tags=[*TAGS, "<answer>", "</answer>"])
    processor = open_model(tmp_path).processor
    prompt = processor.prompt(ASKED[1:])
    prompt.add(tokenizer.encode(opening))
    assert ReplyReader(processor).answer(prompt, tokenizer.encode(text)) == answer


@pytest.mark.parametrize("kind", ["str", "str, optional"])
def test_a_flat_schema_with_pythons_types_keeps_a_string(tmp_path, kind):
    tokenizer = write_native(tmp_path, "glm", tags=TAGS)
    processor, tools = open_model(tmp_path).processor, [{"name": "f", "parameters": {"a": {"type": kind}}}]
    ids = tokenizer.encode("<tool_call>f<arg_key>a</arg_key><arg_value>2</arg_value></tool_call>")
    assert ReplyReader(processor).answer(processor.prompt(ASKED[1:]), ids, tools).tool_calls == [Call("f", {"a": "2"})]
