"""Reading rows, ordering them into steps, and packing a step."""

import json
import shutil

import pytest
from hypothesis import given
from hypothesis import strategies as st

from finetune.chat.messages import RowError
from finetune.data.order import Order
from finetune.data.packing import plan_passes
from finetune.data.prepare import prepare
from finetune.data.rows import parse_row
from finetune.errors import UserError
from tests.support.oracle import open_model
from tests.support.runs import REFERENCE, expected

VISION = REFERENCE / "glm-4v"


@pytest.fixture(scope="module")
def read():
    pretrained = open_model(VISION / "model")
    return lambda path, max_length=512: prepare(path, pretrained.codec, pretrained.codec_fingerprint, max_length)


@pytest.fixture
def copy(tmp_path):
    shutil.copytree(VISION / "images", tmp_path / "images")
    return shutil.copy(VISION / "data.jsonl", tmp_path / "data.jsonl")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "gb18030"])
def test_a_moved_and_resaved_file_is_the_same_data(read, copy, encoding):
    copy.write_bytes(copy.read_text().strip().replace("\n", "\r\n\r\n").encode(encoding))
    corpus = read(copy)
    assert [corpus.tokens(index).input_ids for index in range(6)] == [
        row["input_ids"] for row in expected("glm-4v")["rows"]
    ]
    assert corpus.report == read(VISION / "data.jsonl").report


def test_the_cache_notices_a_changed_image(read, copy):
    before = read(copy).report.fingerprint
    shutil.copy(copy.parent / "images/1.png", copy.parent / "images/0.png")
    assert read(copy).report.fingerprint != before


def test_all_bad_rows_are_named_together(read, copy):
    def row(question=None, answer=None):
        turns = [
            {"role": "user", "content": "a"} | (question or {}),
            {"role": "assistant", "content": "b"} | (answer or {}),
        ]
        return json.dumps({"messages": turns})

    (copy.parent / "broken.png").write_bytes(b"not a picture")
    two_images = json.loads(row({"image": "images/0.png"}))["messages"] * 2
    bad = {
        "{": "not valid JSON",
        '{"prompt": "a"}': 'no "messages"',
        row({"role": "usr"}): "Did you mean user?",
        row({"images": ["images/0.png"]}): "would be ignored. Did you mean image?",
        row({"content": ["a"]}): "should be text",
        row({"content": "\ud800"}): "not text",
        row(answer={"content": " "}): "empty reply",
        row(answer={"role": "user"}): "no assistant turn",
        row({"image": "absent.png"}): "no image 'absent.png'",
        row({"image": "broken.png"}): "cannot read the image",
        json.dumps({"messages": two_images}): "2 images",
    }
    copy.write_text("\n".join([row(), *bad, *["[]"] * 14]))
    with pytest.raises(UserError) as caught:
        read(copy)
    heading, *lines, rest = str(caught.value).splitlines()
    assert (heading, rest) == (f"{copy} has 25 bad rows:", "  ... and 5 more")
    for number, (line, fragment) in enumerate(zip(lines, bad.values(), strict=False), 2):
        assert f"data.jsonl:{number}: " in line
        assert fragment in line


def test_long_conversations_keep_the_whole_turns_that_fit(read):
    corpus, rows = read(VISION / "data.jsonl", 40), expected("glm-4v")["rows"]
    assert (corpus.report.shortened, corpus.report.dropped) == ([2, 5], [6])
    assert corpus.tokens(1).input_ids == rows[1]["input_ids"][:35]
    assert corpus.lengths[1] == 35 + 3
    assert read(VISION / "data.jsonl", 37).report.dropped == [2, 6]
    with pytest.raises(UserError, match=r"Raise data\.max_length"):
        read(VISION / "data.jsonl", 5)


_keys = st.sampled_from(["messages", "role", "content", "image", "tools", "metadata"])
_leaves = st.sampled_from(["user", "assistant", None, 0, True]) | st.text(max_size=4)
_json = st.recursive(_leaves, lambda inner: st.lists(inner, max_size=3) | st.dictionaries(_keys, inner), max_leaves=8)
_turn = st.fixed_dictionaries({"role": _leaves, "content": _json}, optional={"image": _json, "tools": _json})


@given(
    st.text() | _json.map(json.dumps) | st.lists(_turn, max_size=3).map(lambda turns: json.dumps({"messages": turns}))
)
def test_any_line_gives_messages_or_a_row_error(line):
    try:
        assert any(message.role == "assistant" for message in parse_row(line, VISION))
    except RowError as error:
        assert str(error).isprintable()


@given(st.integers(1, 60), st.integers(1, 20), st.integers(0, 2**32 - 1), st.integers(0, 3))
def test_an_epoch_takes_each_conversation_once(count, batch_size, seed, epoch):
    order = Order(count, batch_size, seed)
    steps = [order.conversations_of(epoch * order.steps_per_epoch + step + 1) for step in range(order.steps_per_epoch)]
    assert sorted(index for step in steps for index in step) == list(range(count))
    assert all(len(step) == batch_size for step in steps[:-1])


def test_the_order_is_pinned_because_stored_runs_depend_on_it():
    assert [Order(6, 4, 7).conversations_of(step) for step in (1, 2, 3)] == [[1, 4, 5, 3], [2, 0], [2, 5, 3, 0]]


@given(st.lists(st.integers(1, 100), min_size=1, max_size=40), st.integers(1, 5), st.integers(1, 300))
def test_passes_hold_each_sequence_once_within_the_budget(lengths, ranks, budget):
    passes = plan_passes(dict(enumerate(lengths)), ranks, budget)
    bins = [own for one_pass in passes for own in one_pass]
    loads = [sum(lengths[index] for index in own) for own in bins]
    assert all(len(one_pass) == ranks and any(one_pass) for one_pass in passes)
    assert sorted(index for own in bins for index in own) == list(range(len(lengths)))
    assert all(load <= budget or len(own) == 1 for load, own in zip(loads, bins, strict=True))
    assert max(loads) - min(loads) <= max(lengths)
    assert len(passes) == 1 or sum(lengths) > budget
