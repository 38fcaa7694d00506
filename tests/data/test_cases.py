"""Rows in shapes that people bring, from tests/cases, and other spellings of each. A plain row is the oracle."""

import base64
import io
import json
import shutil

import pytest
from hypothesis import given
from hypothesis import strategies as st

from finetune.chat.messages import Call, RowError
from finetune.cli.data_view import as_json, print_conversations, print_report
from finetune.config.schema import PromptReadOptions, ReadOptions
from finetune.console import plain_console
from finetune.data.formats import read_row
from finetune.data.report import notes, warnings
from tests.chat.test_published_templates import Model, ask, say
from tests.support.data import TEXT_MODEL, VISION_MODEL, as_table, chat, prepared, read, refusal, write
from tests.support.families import write_family
from tests.support.oracle import open_model
from tests.support.runs import REFERENCE, ROOT

CASES = ROOT / "tests/cases"
TIDE = {"name": "tide", "arguments": {"port": "Hull"}}
PAIR = {"prompt": "a", "response": "b"}


def case(name):
    return CASES / name / "data.jsonl"


def rows_of(name):
    return [json.loads(line) for line in case(name).read_text().splitlines()]


def parsed(row, options=None):
    return read_row(json.dumps(row), 1, options or ReadOptions(), None)


def with_reply(**keys):
    return {"messages": [ask("a"), say("b") | keys, ask("c"), say("d")]}


@pytest.fixture
def folder(tmp_path):
    """Has red.png and blue.png, of 64 x 48 pixels."""
    for name in ("red.png", "blue.png"):
        shutil.copyfile(CASES / "image-path-in-text" / name, tmp_path / name)
    return tmp_path


@pytest.fixture(scope="module")
def glm45(published, tmp_path_factory):
    return Model(tmp_path_factory.mktemp("glm45"), (published / "GLM-4.5/chat_template.jinja").read_text())


@pytest.fixture(scope="module")
def glm41v(tmp_path_factory):
    model = tmp_path_factory.mktemp("glm41v")
    return model, write_family(model, "glm4v")


def same_for_vision(folder, rows, wanted, model=VISION_MODEL):
    """`rows` is a file, or rows. Tokens, labels and images must be those of the rows in `wanted`."""
    path = write(folder / "a.jsonl", rows) if isinstance(rows, list) else rows
    found, plain = (prepared(each, model).train for each in (path, write(folder / "plain.jsonl", wanted)))
    return found.fingerprint == plain.fingerprint


def test_bad_reply_gets_loss(tmp_path):
    message = refusal(case("bad-reply-gets-loss"))
    assert all(part in message for part in ("1 bad row", "data.jsonl:2: ", "train.objective=kto", "data.on_error=skip"))
    good = write(tmp_path / "a.jsonl", [chat("Six times seven?", "42.")])
    assert read(case("bad-reply-gets-loss"), on_error="skip") == read(good)
    assert "kto" in refusal(write(tmp_path / "a.csv", as_table([chat("a", "b") | {"Label": "FALSE"}])))


@pytest.mark.parametrize("mark", [{"label": False}, {"Label": "False"}, {"label": 0}, {"kto_tag": False}])
def test_a_bad_reply_is_refused_in_every_format(mark):
    sharegpt = {"conversations": [{"from": "human", "value": "a"}, {"from": "gpt", "value": "b"}]}
    shapes = [chat("a", "b"), sharegpt, PAIR, {"instruction": "a", "output": "b"}, {"messages": [say("b")]}]
    for row in [*(shape | mark for shape in shapes), with_reply(**mark)]:
        with pytest.raises(RowError, match="kto"):
            parsed(row)
    assert parsed(PAIR | mark, PromptReadOptions()).messages


def test_a_label_that_is_a_class_is_no_verdict():
    assert parsed({"prompt": "a", "label": False}, ReadOptions(columns={"response": "label"})).messages
    assert parsed({"text": "a", "label": 0}, ReadOptions(columns={"text": "text"})).document
    assert parsed({"prompt": "a", "response": "0", "label": 0}).messages
    assert parsed(PAIR | {"label": "sport"}).unused == ["label"]


def test_loss_scale_zero(tmp_path):
    weighted = case("loss-scale-zero").read_text().replace("loss_scale", "weight")
    assert read(case("loss-scale-zero")) == read(write(tmp_path / "a.jsonl", weighted))
    for mark in ({"Loss-Scale": "0.0"}, {"weight": 1, "loss_scale": 0}, {"masked": True}, {"training": False}):
        assert parsed(with_reply(**mark)) == parsed(with_reply(weight=0))
    with pytest.raises(RowError, match=r"weight 0\.5"):
        parsed(with_reply(loss_scale=0.5))


def test_stop_before_second_reply(glm45):
    (row,) = rows_of("stop-before-second-reply")
    first = "\n<think>Six sevens are 42.</think><|assistant|>"
    masked_second = [*row["messages"][:2], say("42.", weight=0), ask("Halve it."), say("21.", "Half.")]
    for messages in (row["messages"], row["messages"][:3], row["messages"][:4], masked_second):
        assert glm45.read(messages)[0][1][0].startswith(first)
    result = [ask("a"), say("b", "R"), {"role": "tool", "content": "O"}, ask("c"), say("d", "Q")]
    assert glm45.read(result)[0][1] == ["\n<think>R</think>\nb<|observation|>"]


def test_reasoning_in_function_call(glm45):
    (row,) = rows_of("reasoning-in-function-call")
    call = say("", "The tide tool knows.", tool_calls=[{"function": TIDE}])
    messages = [ask("How is the tide at Hull?"), call, {"role": "tool", "content": "low"}, say("It is low.")]
    tools = [{"type": "function", "function": each} for each in json.loads(row["tools"])]
    ((ids, _),) = read(case("reasoning-in-function-call"), glm45.folder)
    assert ids == glm45.ids(messages, tools=tools)


@given(
    st.text("ab {好\n", max_size=8).map(str.strip),
    st.text("ab.好\n ", max_size=8).map(str.strip),
    st.sampled_from(["{}", "[{}]", "<tool_call>\n{}\n</tool_call>", "```json\n{}\n```"]),
)
def test_a_call_turn_is_reasoning_text_and_a_call(reasoning, text, wrapping):
    value = f"<think>\n{reasoning}\n</think>\n\n" * bool(reasoning) + f"{text}\n{wrapping.format(json.dumps(TIDE))}"
    reply = parsed({"messages": [ask("a"), {"from": "function_call", "value": value}]}).messages[1]
    assert (reply.reasoning, reply.content, reply.calls) == (reasoning, text, [Call(**TIDE)])


def test_a_broken_call_after_reasoning_is_still_refused():
    value = '<think>R</think>{"name": "a", "arguments": {"name": "b"}'
    with pytest.raises(RowError, match="not valid JSON"):
        parsed({"messages": [ask("a"), {"from": "function_call", "value": value}]})


def test_chatglm3_free_text_tools(tmp_path, glm45):
    (row,) = rows_of("chatglm3-free-text-tools")
    model = shutil.copytree(REFERENCE / "chatglm3/model", tmp_path / "chatglm3")
    write(model / "config.json", [json.loads((model / "config.json").read_text()) | {"seq_length": 4096}])
    preamble = "Answer the following questions as best as you can. You have access to the following tools:\n"
    for each, system in ((model, preamble + json.dumps(row["tools"], indent=4)), (glm45.folder, row["tools"][0])):
        plain = write(tmp_path / "a.jsonl", [{"system": system, "conversations": row["conversations"]}])
        assert read(case("chatglm3-free-text-tools"), each) == read(plain, each)


def test_assistant_only_rows(tmp_path):
    text = "The harbour freezes in most winters."
    assert read(case("assistant-only-rows")) == read(write(tmp_path / "a.jsonl", [{"text": text}]))
    assert parsed({"conversations": [{"from": "gpt", "value": "a"}, {"from": "gpt", "value": "b"}]}).document == "a\nb"
    assert '{"text"' in refusal(write(tmp_path / "b.jsonl", [{"system": "s", "messages": [say(text)]}]))
    with pytest.raises(RowError, match="no question"):
        parsed({"messages": [say("<image>A cat.")], "images": ["a.png"]})


def test_call_written_as_text(tmp_path, glm45):
    (row,) = rows_of("call-written-as-text")
    calls = [json.dumps(TIDE), "tide(port='Hull')", "Action: tide\nAction Input: {}", "I will look.\ntide\n{}"]
    prose = ["The tide is low.", "tide", "other\n{}"]
    rows = [row, *({"messages": [*row["messages"][:2], say(text)]} for text in calls + prose)]
    (note,) = notes(prepared(write(tmp_path / "a.jsonl", rows), glm45.folder))
    assert note.startswith("In 5 rows a reply looks like a call")
    assert '"tool_calls"' in note
    assert note.endswith("a.jsonl:1, 2, 3, 4, 5")


def test_control_tokens_as_text(tmp_path):
    data, processor = prepared(case("control-tokens-as-text")), open_model(TEXT_MODEL).processor
    assert processor.tokenizer.decode(data.train.tokens(0).input_ids) == rows_of("control-tokens-as-text")[0]["text"]
    assert "spells a control token" in notes(data)[0]
    print_conversations(plain_console(shown := io.StringIO()), data.train, processor, 1)
    assert r"[\gMASK]<\sop><\|user|>" in shown.getvalue()
    assert r"An oak.<\|endoftext|><|endoftext|>" in shown.getvalue()
    assert "A backslash" in shown.getvalue()
    rows = [chat("<|im_start|>user", "b"), chat("a", "b<|user|>"), chat("<b>a</b>", "<think>[1]</think>")]
    assert notes(prepared(write(tmp_path / "a.jsonl", rows)))[0].endswith("a.jsonl:1, 2")


def test_image_path_in_text(folder):
    red = {"prompt": "What colour is the card?", "response": "Red.", "image": "red.png"}
    blue = {"prompt": "And this card?", "response": "Blue.", "image": "blue.png"}
    assert same_for_vision(folder, case("image-path-in-text"), [red, blue])
    tags = ["<image>red.png</image>", "<IMG> red.png </IMG>\n", "<|vision_start|>red.png<|vision_end|>"]
    assert same_for_vision(folder, [chat(tag + red["prompt"], "Red.") for tag in tags], [red] * 3)
    assert "data.fetch_images" in refusal(write(folder / "b.jsonl", [chat("<img>http://127.0.0.1/a</img>", "b")]))


def test_tags_keep_their_places_and_other_tags_stay_text(folder, glm41v):
    marked = chat("a<image>b<img>c</img><image>d", "e") | {"images": ["red.png", "blue.png"]}
    tagged = chat("a<img>red.png</img>b<img>c</img><img>blue.png</img>d", "e")
    assert same_for_vision(folder, [tagged], [marked], glm41v[0])
    write(folder / "notes.txt", "words")
    data = prepared(write(folder / "b.jsonl", [chat(f"<img>{name}</img>", "b") for name in ("notes.txt", "gone.png")]))
    assert not data.train.images.any()
    assert notes(data)[0].startswith("In 1 row an image's name in tags")


def test_grounding_placeholders(folder):
    (row,) = rows_of("grounding-placeholders")
    wanted = {"prompt": "Where is the lid?", "response": "[[62,125,625,625]]", "image": "red.png"}
    assert same_for_vision(folder, case("grounding-placeholders"), [wanted])
    assert notes(prepared(case("grounding-placeholders"), VISION_MODEL)) == []
    spellings = [
        json.dumps(row["objects"]),
        {"ref": ["lid"], "bbox": [[0.062, 0.125, 0.625, 0.625]], "bbox_type": "norm1", "image_id": [0]},
        [{"caption": "lid", "bbox": [62, 125, 625, 625], "bbox_type": "norm_1000", "image": 0}],
    ]
    assert same_for_vision(folder, [row | {"objects": each} for each in spellings], [wanted] * 3)
    bad = {
        "nothing to fill it with": None,
        "1 <bbox> placeholders, and 2": {"ref": ["lid"], "bbox": [[1, 1, 2, 2]] * 2},
        "1 <ref-object> placeholders, and 0": {"bbox": [[1, 1, 2, 2]]},
        "within 64 x 48": {"ref": ["lid"], "bbox": [[4, 6, 400, 300]]},
        "not [x1, y1, x2, y2]": {"ref": ["lid"], "bbox": [[40, 30, 4, 6]]},
        "four numbers": {"ref": ["lid"], "bbox": [["a"]]},
        "in image 1": {"ref": ["lid"], "bbox": [[1, 1, 2, 2]], "image_id": [1]},
    }
    lines = refusal(write(folder / "b.jsonl", [row | {"objects": each} for each in bad.values()]), VISION_MODEL)
    assert [part in line for part, line in zip(bad, lines.splitlines()[1:], strict=True)] == [True] * len(bad)


def test_filling_a_placeholder_keeps_a_later_image_in_its_place(folder, glm41v):
    images = {"images": ["red.png", "blue.png"]}
    objects = {"objects": {"ref": ["a <bbox>"], "bbox": [[32, 24]], "image_id": [1]}}
    row, wanted = chat("<image><ref-object>:<image>?", "<bbox>"), chat("<image>a <bbox>:<image>?", "[[500,500]]")
    assert same_for_vision(folder, [row | images | objects], [wanted | images], glm41v[0])


def test_image_in_tool_result(folder, glm41v, published):
    (model, tokenizer), (row,) = glm41v, rows_of("image-in-tool-result")
    encoded = base64.b64encode((folder / "blue.png").read_bytes()).decode()
    parts = [{"image": "blue.png"}, {"source": {"type": "base64", "data": encoded}}]
    results = ["<img>blue.png</img>", *([{"type": "image"} | part] for part in parts)]
    question, call, _, answer = row["messages"]
    question = question | {"image": "red.png"}
    others = [
        {"messages": [question, call, {"role": "tool", "content": each}, answer], "tools": row["tools"]}
        for each in results
    ]
    template = f"model.chat_template={CASES}/image-in-tool-result/template.jinja"
    dataset = prepared(write(folder / "a.jsonl", [row, *others]), model, template).train
    for tokens in map(dataset.tokens, range(4)):
        assert "<|observation|>\n<|begin_of_image|><|image|><|end_of_image|><|ass" in tokenizer.decode(tokens.input_ids)
        images = [image.path.read_bytes() for image in tokens.images]
        assert images == [(folder / name).read_bytes() for name in row["images"]]
    for name in ("GLM-4.1V-9B-Thinking", "added/GLM-4.5V"):
        template = f"model.chat_template={published}/{name}/chat_template.jinja"
        assert "cannot show an image there" in refusal(case("image-in-tool-result"), model, template)


def test_a_key_that_changes_what_is_learnt_is_never_a_footnote(folder):
    bad = {
        'its "weight" is 0': PAIR | {"weight": 0},
        'its "sample_weight" is 2.5': chat("a", "b") | {"sample_weight": 2.5},
        'its "loss_scale"': {"text": "a", "loss_scale": "last_round"},
        "an image in 'photo'": PAIR | {"photo": "gone.jpg"},
        "an image in 'scan'": {"text": "a", "scan": ["red.png"]},
        "message 2 has an image in 'picture'": with_reply(picture="red.png"),
        'boxes in "bbox"': PAIR | {"image": "red.png", "bbox": [1, 1, 2, 2]},
        'boxes in "objects"': PAIR | {"image": "red.png", "objects": {"bbox": [[1, 1, 2, 2]]}},
        "masks one of its parts": with_reply(content=[{"type": "text", "text": "b", "weight": 0}]),
    }
    lines = refusal(write(folder / "a.jsonl", list(bad.values())), VISION_MODEL).splitlines()[1:]
    assert [part in line for part, line in zip(bad, lines, strict=True)] == [True] * len(bad)
    harmless = [{"weight": 1}, {"weight": "2 kg"}, {"source": "gone.png"}, {"box": 7}, {"loss": 0.3}]
    plain = read(write(folder / "plain.jsonl", [PAIR] * len(harmless)))
    assert read(write(folder / "b.jsonl", [PAIR | keys for keys in harmless])) == plain


def test_a_vision_model_without_any_image_gets_a_warning(folder):
    text_only = write(folder / "a.jsonl", [PAIR])
    data = prepared(text_only, VISION_MODEL)
    print_report(plain_console(shown := io.StringIO()), data)
    assert "\nwarning      NO IMAGES" in shown.getvalue()
    assert "no image was found in any row" in as_json(data, 0)["notes"][0]
    assert warnings(prepared(text_only)) == []
    assert warnings(prepared(write(folder / "b.jsonl", [PAIR, PAIR | {"image": "red.png"}]), VISION_MODEL)) == []
