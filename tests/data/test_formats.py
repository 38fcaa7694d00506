"""The reference conversations, in every format and saved in every way, give the reference ids and labels."""

import bz2
import csv
import gzip
import io
import json
import lzma
from datetime import datetime

import datasets
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

from finetune.data.readers import json_text
from tests.support.data import as_lines, as_table, chat, prepared, read, refusal, write
from tests.support.runs import REFERENCE, expected

CONVERSATIONS = [json.loads(line)["messages"] for line in (REFERENCE / "glm-4/data.jsonl").read_text().splitlines()]
WANTED = [(row["input_ids"], row["labels"]) for row in expected("glm-4")["rows"]]


def pair(prompt, response):
    def shape(messages):
        texts = [turn["content"] for turn in messages if turn["role"] != "system"]
        row = {prompt: texts[-2], response: texts[-1]}
        if messages[0]["role"] == "system":
            row["system"] = messages[0]["content"]
        return row | ({"history": [texts[at : at + 2] for at in range(0, len(texts) - 2, 2)]} if texts[2:] else {})

    return shape


def alpaca(messages):
    row = pair("instruction", "output")(messages)
    instruction, _, given = row["instruction"].rpartition("\n")
    return row | ({"instruction": instruction, "input": given} if instruction else {"input": ""})


def sharegpt(messages):
    names = {"user": "human", "assistant": "gpt"}
    turns = [{"from": names[turn["role"]], "value": turn["content"]} for turn in messages if turn["role"] in names]
    return {"conversations": turns} | ({"system": messages[0]["content"]} if len(turns) < len(messages) else {})


def openai(messages):
    def parts(text):
        return [{"type": "text", "text": text[:2]}, {"type": "text", "text": text[2:]}]

    return {"messages": [{"role": turn["role"], "content": parts(turn["content"])} for turn in messages]}


def untidy(messages):
    turns = [{" Role": f"{turn['role'].title()} ", "CONTENT": turn["content"], "metadata": None} for turn in messages]
    return {"Messages ": turns, "tools": None, "images": []}


SHAPES = {
    "messages": lambda messages: {"messages": messages},
    "ChatGLM3": lambda messages: {"conversations": messages},
    "OpenAI": openai,
    "ShareGPT": sharegpt,
    "Alpaca": alpaca,
    "prompt": pair("prompt", "response"),
    "completion": pair("prompt", "completion"),
    "question": pair("Question", " Answer "),
    "query": pair("query", "response"),
    "input": pair("input", "output"),
    "AdvertiseGen": pair("content", "summary"),
    "untidy": untidy,
    "lists": lambda messages: (
        {"prompt": [*messages[:-1]], "completion": messages[-1:]} if len(messages) < 4 else {"messages": messages}
    ),
}


def as_parquet(rows):
    """With a column for every key of any row, and nulls to fill them."""
    sink = pa.BufferOutputStream()
    pq.write_table(pa.Table.from_struct_array(pa.array(rows)), sink, row_group_size=4)
    return sink.getvalue().to_pybytes()


TEXT_FILES = {
    "a.jsonl": as_lines,
    "lines.json": as_lines,
    "indented.json": lambda rows: json.dumps(rows, indent=2, ensure_ascii=False),
    "minified.jsonl": json.dumps,
    "objects.json": lambda rows: "\n".join(json.dumps(row, indent=1) for row in rows),
    "lines.txt": as_lines,
    "a.csv": as_table,
    "a.tsv": lambda rows: as_table(rows, delimiter="\t"),
    "semicolons.csv": lambda rows: as_table(rows, delimiter=";", quoting=csv.QUOTE_ALL),
    "tabs.txt": lambda rows: as_table([row | {"id": "1"} for row in rows], delimiter="\t"),
    "tabs.csv": lambda rows: as_table(rows, delimiter="\t"),
    "titled.csv": lambda rows: f"[Export], 2026\nText\n\n{as_table(rows)},,\n",
}
SAVINGS = {
    "utf-8-sig": lambda text: text.encode("utf-8-sig"),
    "utf-16": lambda text: text.encode("utf-16"),
    "utf-16-le": lambda text: text.encode("utf-16-le"),
    "utf-16-be": lambda text: text.encode("utf-16-be"),
    "gb18030": lambda text: text.encode("gb18030"),
    "CRLF": lambda text: text.replace("\n", "\r\n"),
    "blank lines": lambda text: f"\n{text}\n  \n\n",
    "no last newline": str.rstrip,
    "gzip": lambda text: gzip.compress(text.encode("gb18030")),
    "bzip2": lambda text: bz2.compress(text.encode(), 1),
    "xz": lambda text: lzma.compress(text.encode("utf-16")),
}


@pytest.mark.parametrize("shape", SHAPES)
def test_each_format_in_each_kind_of_file(tmp_path, shape):
    rows = list(map(SHAPES[shape], CONVERSATIONS))
    for name, render in (TEXT_FILES | {"a.parquet": as_parquet, "parquet.json": as_parquet}).items():
        assert read(write(tmp_path / name, render(rows))) == WANTED, name


@pytest.mark.parametrize("saving", SAVINGS)
def test_each_way_of_saving(tmp_path, saving):
    for name, render in TEXT_FILES.items():
        assert read(write(tmp_path / name, SAVINGS[saving](render(list(map(alpaca, CONVERSATIONS)))))) == WANTED, name


def test_a_row_reads_the_same_beside_rows_of_other_shapes(tmp_path):
    shapes = ("messages", "ShareGPT", "Alpaca", "AdvertiseGen", "prompt", "ChatGLM3")
    rows = [SHAPES[shape](messages) for shape, messages in zip(shapes, CONVERSATIONS, strict=True)]
    for name, render in {"a.jsonl": as_lines, "a.csv": as_table, "a.parquet": as_parquet}.items():
        assert read(write(tmp_path / name, render(rows))) == WANTED, name
    filled = pa.array(rows).to_pylist()
    assert read(write(tmp_path / "filled.jsonl", [{}, *filled, dict.fromkeys(filled[0]), None])) == WANTED
    saved = datasets.Dataset.from_list(filled)
    saved.save_to_disk(tmp_path / "saved", num_shards=2)
    datasets.DatasetDict(train=saved, test=saved.select([2])).save_to_disk(tmp_path / "splits")
    assert read(tmp_path / "saved") == read(tmp_path / "splits") == WANTED
    assert read(f"{tmp_path}/splits:test") == WANTED[2:3]


def test_arrow_columns_that_hold_json(tmp_path):
    column = pa.array([json.dumps(messages) for messages in CONVERSATIONS], pa.json_())
    pq.write_table(pa.table({"messages": column}), tmp_path / "a.parquet")
    assert read(tmp_path / "a.parquet") == WANTED


def test_own_names(tmp_path):
    rows = [pair("Ask me", "答复")(messages) | {"answer": "not this"} for messages in CONVERSATIONS]
    for name, render in {"a.jsonl": as_lines, "a.csv": as_table}.items():
        assert read(write(tmp_path / name, render(rows)), columns="{prompt: ask me, response: 答复}") == WANTED
    names = {"user": "Guest", "assistant": "Desk", "system": "system"}
    logs = [{"log": [{"who": names[t["role"]], "said": t["content"]} for t in messages]} for messages in CONVERSATIONS]
    settings = {"columns": "{messages: log, role: who, content: said}", "roles": "{user: guest, assistant: desk}"}
    assert read(write(tmp_path / "logs.jsonl", logs), **settings) == WANTED
    headless = write(tmp_path / "b.csv", "7,你好！有什么可以帮你？,你好\n")
    assert read(headless, columns="{prompt: 3, response: 2}") == WANTED[:1]


def test_numbers_are_the_text_that_was_written(tmp_path):
    wanted = read(write(tmp_path / "clean.jsonl", [chat("007", "1.50"), chat("0", "1e3"), chat("NA", "null")]))
    assert read(write(tmp_path / "a.csv", "prompt,response\n007,1.50\n0,1e3\nNA,null\n")) == wanted
    lines = '{"prompt": "007", "response": 1.50, "system": NaN}\n{"prompt": 0, "response": 1e3}'
    assert read(write(tmp_path / "a.jsonl", lines)) == wanted[:2]
    pq.write_table(pa.table({"prompt": [1, 2], "response": pa.array([42, 0.1], pa.float32())}), tmp_path / "a.parquet")
    assert read(tmp_path / "a.parquet") == read(write(tmp_path / "b.jsonl", [chat("1", "42"), chat("2", "0.1")]))


def test_parquet_numbers_dates_and_classes(tmp_path):
    columns = {"prompt": pa.array([datetime(2020, 1, 2)] * 2), "response": [13800138000.0, 1e-7], "kind": [1, 0]}
    table = datasets.Dataset(pa.table(columns)).cast_column("kind", datasets.ClassLabel(names=["no", "yes"]))
    table.to_parquet(path := tmp_path / "a.parquet")
    for column, texts in {"response": ("13800138000", "0.0000001"), "kind": ("yes", "no")}.items():
        wanted = read(write(tmp_path / "a.jsonl", [chat("2020-01-02", text) for text in texts]))
        assert read(path, columns=f"{{response: {column}}}") == wanted


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.txt", "First.\nText, like speech, is linear.\nLast."),
        ("a.txt", "Question, answer, repeat.\nThat is all.\nThe end."),
        ("a.txt", "[[Category]] pages\n{so}"),
        ("a.md", '# Config\n```json\n{"a": 1}\n```\n| Question | Answer |\n| a | b |'),
    ],
)
def test_prose_is_not_taken_for_a_table_or_for_json(tmp_path, name, text):
    assert read(write(tmp_path / name, text)) == read(
        write(tmp_path / "b.jsonl", [{"text": t} for t in text.split("\n")])
    )


@pytest.mark.parametrize(
    ("table", "remark"),
    [
        ('prompt\tresponse\nq\t"open\nq\tb\nq\t5"\n', "data.quotes=false"),
        ("prompt,response,system\nq,line one\nline two,sys\n", "fewer cells"),
        ("Export\nprompt,response,note,note\nq,a,1,2\n", "the lines above that are not read"),
    ],
)
def test_doubtful_tables_get_a_remark(tmp_path, table, remark):
    assert remark in "".join(prepared(write(tmp_path / "a.csv", table)).parts[0].findings.events)


def test_spaces_and_quotes_in_tables(tmp_path):
    wanted = read(write(tmp_path / "clean.jsonl", [chat('"Hi", he said', " indented")]))
    assert read(write(tmp_path / "a.csv", 'prompt, response\n"""Hi"", he said", " indented"\n')) == wanted
    raw = write(tmp_path / "a.tsv", 'prompt\tresponse\n"Hi", he said\t indented\n')
    assert "data.quotes=false" in refusal(raw)
    assert read(raw, quotes="false") == wanted
    assert "space" in "".join(prepared(raw, quotes="false").parts[0].findings.events)


def test_documents_in_plain_text(tmp_path):
    text = "One line.\r\nprompt\r\n\r\n\r\n[3] The last, no end"
    units = {
        "line": ["One line.", "prompt", "[3] The last, no end"],
        "paragraph": ["One line.\nprompt", "[3] The last, no end"],
        "file": [text.replace("\r", "")],
    }
    for unit, documents in units.items():
        wanted = read(write(tmp_path / "a.jsonl", [{"text": document, "url": "x"} for document in documents]))
        assert read(write(tmp_path / "a.txt.gz", gzip.compress(text.encode("utf-16"))), document=unit) == wanted


_values = st.recursive(
    st.text('[]{}",\\\n 好', max_size=6) | st.integers(),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text('"]}\\', max_size=2), inner, max_size=3),
    max_leaves=8,
)


@given(st.lists(st.fixed_dictionaries({"a": _values}), max_size=5), st.sampled_from([None, 1]), st.integers(1, 9))
def test_an_array_is_cut_into_its_rows_wherever_a_block_ends(rows, indent, block):
    text = json.dumps(rows, indent=indent, ensure_ascii=False)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(json_text, "_BLOCK", block)
        records = list(json_text.read_json_rows(io.StringIO(text), text))
    assert [json.loads(record.value) for record in records] == rows
    assert [record.line for record in records] == (
        [number for number, line in enumerate(text.split("\n"), 1) if line == " {"] if indent else [1] * len(rows)
    )
