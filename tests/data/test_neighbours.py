"""Data that only resembles a case which is used or refused, and must be read as it always was."""

import json
import shutil

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests.data.test_table_cases import CASES, rows_of
from tests.support.data import TEXT_MODEL, VISION_MODEL, as_table, chat, prepared, read, refusal, write
from tests.support.runs import REFERENCE

IMAGE = REFERENCE / "glm-4v/images/0.png"


@pytest.mark.parametrize(
    ("folder", "count"),
    [("images", 1), ("train_imgs", 1), ("JPEGImages", 1), ("topics", 0), ("my_other_image_project", 0)],
)
def test_only_a_folder_that_is_named_for_images_is_searched(tmp_path, folder, count):
    write(tmp_path / folder / "a.png", IMAGE.read_bytes())
    assert prepared(write(tmp_path / "rows/a.json", [chat("a", "b")]), VISION_MODEL).train.images.sum() == count


def test_tables_beside_their_charts_are_no_label_files(tmp_path):
    for name in ("q1", "q2"):
        write(tmp_path / f"{name}.csv", as_table([{"prompt": "a", "response": "b"}] * 2))
        shutil.copy(IMAGE, tmp_path / f"{name}.png")
    assert read(tmp_path) == read(write(tmp_path / "plain/all.jsonl", [chat("a", "b")] * 4))


@pytest.mark.parametrize("setting", ["data.columns.response=label_text", "data.template.response={label_text}"])
def test_class_zero_is_no_bad_answer(tmp_path, setting):
    path = write(tmp_path / "a.jsonl", [{"prompt": "a", "label": 0, "label_text": "sad"}])
    assert read(path, TEXT_MODEL, setting) == read(write(tmp_path / "b.jsonl", [chat("a", "sad")]))
    path = write(tmp_path / "c.jsonl", [{"prompt": "a", "label": False, "label_text": "sad"}])
    assert "kto" in refusal(path, TEXT_MODEL, setting)


def test_a_fixed_prompt_replaces_no_question(tmp_path):
    path = write(tmp_path / "a.jsonl", [{"question": "Why?", "answer": "b"}, {"answer": "c"}])
    wanted = read(write(tmp_path / "b.jsonl", [chat("Why?", "b"), chat("Describe it.", "c")]))
    assert read(path, TEXT_MODEL, "data.template.prompt=Describe it.") == wanted


def test_a_template_for_the_system_prompt_leaves_cells_of_messages_parsed(tmp_path):
    question, reply = chat("a", "b")["messages"]
    path = write(tmp_path / "a.csv", as_table([{"prompt": [question], "response": [reply]}]))
    wanted = read(write(tmp_path / "b.jsonl", [chat("a", "b") | {"system": "Be brief."}]))
    assert read(path, TEXT_MODEL, "data.template.system=Be brief.") == wanted


def test_a_url_in_tags_can_stay_text(tmp_path):
    xml, call = "<image>https://example.com/logo.png</image>", {"name": "feed", "arguments": {}}
    turns = [("user", "a"), ("function_call", json.dumps(call)), ("observation", xml), ("assistant", "b")]
    row = {"messages": [{"role": role, "content": text} for role, text in turns]}
    assert not prepared(write(tmp_path / "a.jsonl", [row])).train.images.any()
    assert read(write(tmp_path / "b.jsonl", [chat(xml, "b")]), TEXT_MODEL, "data.columns.images=null")


def test_one_workbook_does_not_displace_a_folder_of_texts(tmp_path):
    texts = [write(tmp_path / f"{number}.txt", "Some words.") for number in range(2)]
    write(tmp_path / "index.xlsx", b"")
    assert prepared(tmp_path).parts[0].files.paths == texts


@pytest.fixture
def cards(tmp_path):
    for name, colour in {"1.jpg": "red", "2.jpg": "blue", "copy.jpg": "red"}.items():
        shutil.copy(CASES / f"images-beside-labels/set/images/{colour}.jpg", tmp_path / name)
    return tmp_path


@pytest.mark.parametrize(
    "second",
    [{"image_2": "2.jpg"}, {"after": "2.jpg"}, {"photo": "gone.jpg"}, {"img2_url": "http://127.0.0.1/b.jpg"}],
)
def test_a_second_image_is_refused(cards, second):
    path = write(cards / "a.jsonl", [{"prompt": "q", "response": "a", "image": "1.jpg"} | second])
    assert f"another image in {next(iter(second))!r}" in refusal(path, VISION_MODEL)
    assert rows_of(path, "data.columns.images=image")[0][0] == ("user", "q", "1.jpg")


def test_the_advice_on_a_second_image_uses_both(cards):
    path = write(cards / "a.csv", "prompt,response,before,after\nq,a,1.jpg,2.jpg\nq,a,,2.jpg\n")
    setting = 'data.template.images=["{before}", "{after}"]'
    message = refusal(path, VISION_MODEL, "data.columns.images=before")
    assert "2 bad rows" in message
    assert setting in message
    assert [row[0] for row in rows_of(path, setting)] == [("user", "q", "1.jpg", "2.jpg"), ("user", "q", "2.jpg")]


def test_two_columns_of_embedded_images(cards):
    images = {name: {"bytes": (cards / f"{name[-1]}.jpg").read_bytes()} for name in ("image_1", "image_2")}
    pq.write_table(pa.Table.from_pylist([{"prompt": "q", "response": "a"} | images]), path := cards / "a.parquet")
    assert "another image in 'image_2'" in refusal(path, VISION_MODEL, "data.columns.images=image_1")
    ((question, _),) = rows_of(path, 'data.template.images=["{image_1}", "{image_2}"]')
    assert len(set(question[2:])) == 2


def test_a_second_image_on_a_message_is_refused(cards):
    question, reply = chat("q", "a")["messages"]
    row = {"messages": [question | {"image": "1.jpg", "picture": "2.jpg"}, reply]}
    assert "message 1 has another image in 'picture'" in refusal(write(cards / "a.jsonl", [row]), VISION_MODEL)


def test_where_an_image_came_from_is_no_second_image(cards):
    origins = [{"scan": "1.jpg"}, {"photo": "copy.jpg"}, {"image_name": "IMG_7.jpg"}, {"photo": "/old/1.jpg"}]
    origins.append({"original_image_url": "http://127.0.0.1/b.jpg"})
    path = write(cards / "a.jsonl", [{"prompt": "q", "response": "a", "image": "1.jpg"} | keys for keys in origins])
    assert [row[0] for row in rows_of(path)] == [("user", "q", "1.jpg")] * len(origins)


@pytest.mark.parametrize(
    ("suffix", "own"), [("jsonl", {}), ("jsonl", {"image": "2.jpg"}), ("json", {"image": "2.jpg"})]
)
def test_numbered_data_files_beside_numbered_images_are_no_label_files(cards, suffix, own):
    for number in (1, 2, 3):
        write(cards / f"{number}.{suffix}", [chat("q", "a"), chat("r", "b") | own])
    assert [row[0] for row in rows_of(cards)] == [("user", "q"), ("user", "r", *own.values())] * 3


@pytest.mark.parametrize(("name", "question"), [("{}.json", "q"), ("{}.jsonl", "<image>q"), ("labels/{}.jsonl", "q")])
def test_a_label_file_may_ask_several_questions(cards, name, question):
    for number in (1, 2):
        write(cards / name.format(number), [chat(question, "a")] * 2)
    found = rows_of(cards, f"data.image_folder={cards}")
    assert [row[0] for row in found] == [("user", "q", f"{number}.jpg") for number in (1, 1, 2, 2)]
