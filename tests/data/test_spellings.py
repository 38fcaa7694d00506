"""Further spellings of keys, tags, layouts and tables that change what is learnt. Each is used or refused."""

import base64
import json

import pytest

from finetune.chat.messages import RowError
from finetune.data.report import notes
from tests.data.test_cases import parsed
from tests.data.test_table_cases import CASES, TICKETS, rows_of
from tests.support.data import TEXT_MODEL, chat, prepared, write

RED = (CASES / "image-path-in-text/red.png").read_bytes()
PAIR = {"prompt": "a", "response": "b"}
TEMPLATE = (r"data.template.prompt={Subject}\n{Body}", "data.template.response={Category}")
DESCRIBE = "data.template.prompt=Describe it."


@pytest.fixture
def one_row(tmp_path):
    write(tmp_path / "red.png", RED)
    return lambda row, *overrides: rows_of(write(tmp_path / "a.jsonl", [row]), *overrides)[0]


def with_reply(**keys):
    question, reply = chat("a", "b")["messages"]
    return {"messages": [question, reply | keys]}


@pytest.mark.parametrize(
    ("row", "message"),
    [
        *((PAIR | keys, "kto") for keys in ({"label": "No"}, {"label": [False]}, {"is_correct": False})),
        *((PAIR | {"weight": value}, "weigh the same") for value in ("0,5", "50%", [0, 1])),
        (PAIR | {"example_weight": 2}, "weigh the same"),
        (PAIR | {"masked": True}, "would get loss"),
        *((with_reply(**keys), "would get loss") for keys in ({"mask": True}, {"trainable": False})),
        (with_reply(step_loss_mask=0), "would get loss"),
        (with_reply(video="a.mp4"), "only text and images"),
        (PAIR | {"audio_path": "a.wav"}, "only text and images"),
        (PAIR | {"img": "http://127.0.0.1/7"}, "an image in 'img'"),
        (PAIR | {"b64": base64.b64encode(RED).decode()}, "an image in 'b64'"),
        (PAIR | {"pics": "['red.png']"}, "an image in 'pics'"),
        (PAIR | {"image": "red.png", "bbox_2d": [1, 2, 3, 4]}, "has boxes"),
        (PAIR | {"image": "red.png", "annotations": [{"bbox": [1, 2, 3, 4]}]}, "has boxes"),
        (chat("a", "<bbox>") | {"image": "red.png", "objects": {"bbox": [[0.1, 0.1, 0.5, 0.5]]}}, "norm1"),
        (chat("a", "<bbox>") | {"image": "red.png", "objects": {"bbox": [[1, 1, 5, 5]], "format": "xywh"}}, "corners"),
    ],
)
def test_a_key_that_changes_what_is_learnt_is_refused(one_row, row, message):
    with pytest.raises(RowError, match=message):
        one_row(row)


def test_keys_that_only_resemble_those_are_not(one_row):
    for keys in ({"label": "no"}, {"is_correct": False}, {"weights": [1, 1]}, {"mask": "a"}, {"video_id": "a.mp4"}):
        assert one_row({"prompt": "a", "response": "No, it is not."} | keys)


def test_a_zero_beside_a_sentence_is_a_verdict_under_any_column_name(one_row):
    with pytest.raises(RowError, match="kto"):
        one_row({"prompt": "a", "told": "Work it out yourself.", "label": 0}, "data.columns.response=told")


def test_other_tags_and_markers(one_row):
    tags = ["[img]red.png[/img]", "<|image|>red.png<|/image|>", "<image>\nred.png\n</image>", "![a](red.png)\n"]
    tags += ["<image_url>red.png</image_url>", "<image_1>red.png</image_1>", "<img src='red.png'/>"]
    for text in (*(f"{tag}q" for tag in tags), "q![](red.png)"):
        assert one_row(chat(text, "b"))[0] == ("user", "q", "red.png")
    for marker in ("(<image>./</image>)\n", "<image></image>", "<|vision_start|><|image_pad|><|vision_end|>"):
        assert one_row(chat(f"{marker}q", "b") | {"images": ["red.png"]})[0] == ("user", "q", "red.png")
    for text in ('Is <img src="red.png"> valid?', "![](gone.png)q", "[img]http://127.0.0.1/a.png[/img]"):
        assert one_row(chat(text, "b"))[0] == ("user", text)


@pytest.mark.parametrize(
    ("name", "content", "image"),
    [
        ("a.csv", "image,caption\nred.png,Red.\n", "red.png"),
        ("a.jsonl", [{"image_path": "red.png", "text": "Red."}], "red.png"),
        ("metadata.csv", "file_name,text\nred.jfif,Red.\n", "red.jfif"),
    ],
)
def test_an_image_with_a_caption_needs_only_a_question(tmp_path, name, content, image):
    write(tmp_path / image, RED)
    path = write(tmp_path / name, content)
    assert rows_of(path, DESCRIBE) == [[("user", "Describe it.", image), ("assistant", "Red.")]]
    with pytest.raises(RowError, match=r"data\.template\.prompt"):
        rows_of(path)


@pytest.mark.parametrize(("labels", "images"), [("qa", "cards"), ("labels/x/y", "images/x/y"), ("val_labels", "raw")])
def test_label_files_find_their_images_in_other_layouts(tmp_path, labels, images):
    for stem in "ab":
        write(tmp_path / labels / f"{stem}.json", [PAIR])
        write(tmp_path / images / f"{stem}.png", RED)
    assert [row[0] for row in rows_of(tmp_path / labels)] == [("user", "a", "a.png"), ("user", "a", "b.png")]


def test_a_sibling_that_shares_few_stems_or_has_its_own_labels_is_unrelated(tmp_path):
    for number in range(4):
        write(tmp_path / f"many/{number}.png", RED)
    for number in range(2):
        write(tmp_path / f"labelled/{number}.png", RED)
        for folder in ("rows", "labelled"):
            write(tmp_path / f"{folder}/{number}.json", [PAIR])
    assert [row[0] for row in rows_of(tmp_path / "rows")] == [("user", "a")] * 2


def test_a_table_with_a_title_may_be_named_txt(tmp_path):
    path = write(tmp_path / "a.txt", "Tickets\nSubject;Body;Category\na;b;c\n")
    assert rows_of(path, *TEMPLATE) == [[("user", "a\nb"), ("assistant", "c")]]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.json", json.dumps(dict.fromkeys(("Subject", "Body", "Category"), ("a", "b"))), "whole pandas table"),
        ("a.json", json.dumps({name: {0: "a", 1: "b"} for name in ("Subject", "Body", "Category")}), "whole pandas"),
        ("a.csv", "| Subject | Body | Category |\n|:--|---|---|\n| a | b | c |\n", "Markdown table"),
        ("a.xls", "<html><table><tr><td>Subject</td></tr></table></html>", "HTML or XML"),
    ],
)
def test_a_table_saved_in_another_way_is_refused_with_the_cause(tmp_path, name, content, message):
    with pytest.raises(RowError, match=message):
        rows_of(write(tmp_path / name, content), *TEMPLATE)


def test_a_column_that_displaces_the_system_prompt_gets_a_note():
    settings = (*TEMPLATE, "data.system=Sort.")
    assert "in place of data.system" in notes(prepared(TICKETS, TEXT_MODEL, *settings))[0]
    assert "data.system" not in str(notes(prepared(TICKETS, TEXT_MODEL, *settings, "data.columns.system=null")))


def test_a_title_that_names_the_columns_with_another_delimiter(tmp_path):
    path = write(tmp_path / "a.csv", "Question, Answer\nquestion;answer\na, b;c\nd, e;f\n")
    assert rows_of(path) == [[("user", "a, b"), ("assistant", "c")], [("user", "d, e"), ("assistant", "f")]]


@pytest.mark.parametrize("name", ["history", "tools"])
def test_a_column_that_has_a_usual_name_by_chance_can_be_turned_off(tmp_path, name):
    path = write(tmp_path / "a.csv", f"Subject,Body,Category,{name.title()}\na,b,c,some words\n")
    with pytest.raises(RowError, match=f"data.columns.{name}=null"):
        rows_of(path, *TEMPLATE)
    assert rows_of(path, *TEMPLATE, f"data.columns.{name}=null") == [[("user", "a\nb"), ("assistant", "c")]]


@pytest.mark.parametrize("before", ["", "<think>R</think>\n", "[1] says so.\n"])
def test_calls_may_each_be_on_a_line(before):
    calls = [json.dumps({"name": name, "arguments": {}}) for name in "tu"]
    turns = [{"from": "human", "value": "q"}, {"from": "function_call", "value": before + "\n".join(calls)}]
    assert [call.name for call in parsed({"conversations": turns}).messages[1].calls] == ["t", "u"]


def test_a_caption_without_its_image_is_named_as_that(tmp_path):
    write(tmp_path / "a.png", RED)
    for stem in "ab":
        write(tmp_path / f"{stem}.txt", "Red.")
    with pytest.raises(RowError, match="no image has this file's stem"):
        rows_of(tmp_path, DESCRIBE)
