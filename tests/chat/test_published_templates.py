"""The later GLMs' real templates: ids against `apply_chat_template`, and each supervised span."""

import json

import pytest

from tests.support.data import prepared, refusal, sequences, write
from tests.support.native import write_native

NAMES = ("think", "tool_call", "tool_response", "arg_key", "arg_value")
TAGS = [f"<{end}{name}>" for name in NAMES for end in ("", "/")]
TOOLS = [{"type": "function", "function": {"name": "f"}}]
# What is supervised of a reply: with reasoning, without it as the last, without it earlier, and with thinking off.
REPLIES = {
    "GLM-4.5": ("\n<think>{r}</think>\n{a}", "\n<think></think>\n{a}", "\n<think></think>\n{a}", "\n{a}"),
    "GLM-4.7-Flash": ("{r}</think>{a}", "{a}", "{a}", "{a}"),
    "GLM-5": ("{r}</think>{a}", "{a}", "{a}", "{a}"),
    "GLM-5.1": ("{r}</think>{a}", "</think>{a}", "{a}", "{a}"),
    "GLM-5.2": ("{r}</think>{a}", "</think>{a}", "</think>{a}", "{a}"),
}
CALL = "<tool_call>f<arg_key>k</arg_key><arg_value>v</arg_value></tool_call>"
CALL_4_5 = "\n<tool_call>f\n<arg_key>k</arg_key>\n<arg_value>v</arg_value>\n</tool_call>"


def ask(text):
    return {"role": "user", "content": text}


def say(text, reasoning=None, **keys):
    return {"role": "assistant", "content": text, **keys} | ({"reasoning_content": reasoning} if reasoning else {})


class Model:
    def __init__(self, folder, template, tags=TAGS):
        self.folder, self.tokenizer = folder, write_native(folder, "glm", template, tags, max_position_embeddings=4096)

    def read(self, messages, *overrides, **beside):
        """For each sequence, its ids and its supervised spans."""
        data = write(self.folder / "a.jsonl", [{"messages": messages, **beside}])
        dataset = prepared(data, self.folder, *overrides).train
        assert len(dataset) == 1
        return [(ids, self._spans(labels)) for ids, labels in sequences(dataset)]

    def _spans(self, labels):
        text = self.tokenizer.decode([self.tokenizer.eos_token_id if label == -100 else label for label in labels])
        return [span for span in text.split(self.tokenizer.eos_token) if span]

    def ids(self, messages, stop="<|user|>", **variables):
        ids = self.tokenizer.apply_chat_template(messages, return_dict=False, **variables)
        return [*ids, self.tokenizer.convert_tokens_to_ids(stop)]


@pytest.fixture(scope="module", params=REPLIES)
def case(request, published, tmp_path_factory):
    model = Model(tmp_path_factory.mktemp("model"), (published / request.param / "chat_template.jinja").read_text())
    return model, request.param, *(f"{reply}<|user|>".format for reply in REPLIES[request.param])


def test_a_plain_conversation_is_one_sequence(case):
    model, _, _, last, earlier, _ = case
    messages = [{"role": "system", "content": "S"}, ask("a"), say("b"), ask("<think>c"), say("d")]
    ((ids, spans),) = model.read(messages)
    assert spans == [earlier(a="b"), last(a="d")]
    think = model.tokenizer.convert_tokens_to_ids("<think>")
    messages[3] = ask("c")
    assert model.read(messages) == [(model.ids(messages), spans)]
    assert ids.count(think) == model.ids(messages).count(think)


def test_reasoning_that_would_be_lost_takes_a_sequence_for_each_user_turn(case):
    model, _, thought, *_ = case
    messages = [ask("a"), say("b", "R"), ask("c"), say("d", "Q")]
    wanted = [(model.ids(messages[:2]), [thought(r="R", a="b")]), (model.ids(messages), [thought(r="Q", a="d")])]
    assert model.read(messages) == wanted
    parts = [{"type": "reasoning", "value": "R"}, {"type": "text", "value": "b"}]
    assert model.read([ask("a"), say(parts), *messages[2:]]) == wanted
    tagged = [ask("a"), say("<think>R</think>b"), ask("c"), say("<think>Q</think>d")]
    assert model.read(tagged) == [(model.ids(tagged[:2]), wanted[0][1]), (model.ids(tagged), wanted[1][1])]
    assert model.read(messages, "data.supervise=last") == wanted[1:]


def test_a_round_of_tools_stays_together(case):
    model, name, thought, *_ = case
    call = say("", "R", tool_calls=[{"function": {"name": "f", "arguments": {"k": "v"}}}])
    messages = [ask("a"), call, {"role": "tool", "content": "O"}, say("b", "Q"), ask("c"), say("d", "P")]
    called = f"\n<think>R</think>{CALL_4_5}" if name == "GLM-4.5" else f"R</think>{CALL}"
    assert model.read(messages, tools=TOOLS) == [
        (model.ids(messages[:4], tools=TOOLS), [f"{called}<|observation|>", thought(r="Q", a="b")]),
        (model.ids(messages, tools=TOOLS), [thought(r="P", a="d")]),
    ]
    ending = (model.ids(messages[:2], "<|observation|>", tools=TOOLS), [f"{called}<|observation|>"])
    assert model.read(messages[:2], tools=TOOLS) == [ending]


def test_thinking_off_and_mixed(case):
    model, _, thought, _, _, off = case
    plain = [ask("a"), say("b"), ask("c"), say("d")]
    wanted = [(model.ids(plain, enable_thinking=False), [off(a="b"), off(a="d")])]
    assert model.read([ask("a"), say("b", "R"), ask("c"), say("<think>Q</think>\nd")], "model.thinking=false") == wanted
    assert model.read(plain, "model.thinking=mixed") == wanted
    mixed = [*plain[:3], say("d", "Q")]
    assert model.read(mixed, "model.thinking=mixed") == [
        (model.ids(plain[:2], enable_thinking=False), [off(a="b")]),
        (model.ids(mixed), [thought(r="Q", a="d")]),
    ]


def test_tags_inside_texts(tmp_path, published):
    template = (published / "GLM-4.5/chat_template.jinja").read_text()
    model = Model(tmp_path, template, [*TAGS, "<|begin_of_box|>"])
    model.tokenizer.add_special_tokens({"additional_special_tokens": ["/nothink"]})
    model.tokenizer.save_pretrained(tmp_path)
    for messages in ([ask("a/nothink"), say("b")], [ask("a"), say("b", "<|begin_of_box|>")]):
        assert model.read(messages)[0][0] == model.ids(messages)
    assert model.read([ask("a/nothink"), say("b")], "model.thinking=false") == model.read(
        [ask("a"), say("b")], "model.thinking=false"
    )
    twice = write(tmp_path / "b.jsonl", [{"messages": [ask("a"), say("<think>R</think>Write </think> there.")]}])
    assert "</think> twice" in refusal(twice, tmp_path)


def test_glm_4_1v(tmp_path, published):
    template = (published / "GLM-4.1V-9B-Thinking/chat_template.jinja").read_text()
    model = Model(tmp_path, template, ["<think>", "</think>", "<answer>", "</answer>"])
    stops = model.tokenizer.convert_tokens_to_ids(["<|endoftext|>", "<|user|>", "<|observation|>", "</answer>"])
    write(tmp_path / "generation_config.json", json.dumps({"eos_token_id": stops}))
    tagged = [ask("a"), say("<think>R</think><answer>b</answer>"), ask("c"), say("d")]
    wanted = [(model.ids(tagged), ["<think>R</think><answer>b</answer><|user|>", "d<|user|>"])]
    assert model.read(tagged) == model.read([ask("a"), say("b", "R"), *tagged[2:]]) == wanted
    result = [ask("a"), say("{}", metadata="f"), {"role": "tool", "content": "O"}, say("b")]
    assert "leaves out the text of a turn (observation: 'O')" in refusal(
        write(tmp_path / "b.jsonl", [{"messages": result}]), tmp_path
    )


def test_generation_decides_which_token_stops(tmp_path):
    turns = "{% for m in messages %}<|{{ m.role }}|>{{ m.content }}{% endfor %}"
    model = Model(tmp_path, turns + "{{ '<|assistant|>' * add_generation_prompt }}")
    stop = model.tokenizer.convert_tokens_to_ids("<|system|>")
    write(tmp_path / "generation_config.json", json.dumps({"eos_token_id": stop}))
    messages = [ask("a"), say("b"), ask("c"), say("d")]
    assert model.read(messages) == [
        (model.ids(messages[:2], "<|system|>"), ["b<|system|>"]),
        (model.ids(messages, "<|system|>"), ["d<|system|>"]),
    ]
