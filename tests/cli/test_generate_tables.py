"""`finetune generate` keeps the input's columns, and writes CSV and Parquet files that it can resume."""

import csv
import io
import json

import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pyarrow import parquet

from finetune.chat.replies import Reply
from finetune.errors import UserError
from finetune.inference.output_file import OutputFile
from finetune.inference.output_rows import csv_record
from finetune.inference.requests import Request, RequestSpool
from tests.support.data import TEXT_MODEL, as_table, chat, write
from tests.support.inference import finetune, generate, lines_of

COLUMNS = [
    {"id": 7, "Ticket Type": 'a,\r\n"b"', "score": 1.5, "tags": ["x", {"y": 2.5}], "key": "k", "input_key": "i"},
    {"id": 8, "Ticket Type": "=1+1", "score": -2.5, "error": "mine", "mixed": 1},
    {"id": 9, "Ticket Type": "你好", "score": None, "mixed": "one", "big": 2**70},
]
RENAMED = {"key": "input_input_key", "error": "input_error"}


@pytest.fixture
def data(tmp_path):
    return write(tmp_path / "in/rows.jsonl", [chat(f"Hello {row['id']}", "Hi.") | row for row in COLUMNS])


def run(output, data, *flags, status=0):
    flags = ("--input", data, "--output", output, "--max-new-tokens", 8, *flags)
    finetune("generate", "--model", TEXT_MODEL, *flags, status=status)
    return output


def csv_rows(path):
    with path.open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file, strict=True))


def test_columns_are_kept_beside_our_keys_and_a_clash_loses_nothing(tmp_path, data):
    bare = write(tmp_path / "bare.jsonl", [chat(f"Hello {row['id']}", "Hi.") for row in COLUMNS])
    lines, plain = (generate(tmp_path / f"{file.stem}.out", TEXT_MODEL, file) for file in (data, bare))
    for line, own, row in zip(lines, plain, COLUMNS, strict=True):
        assert "messages" not in own
        assert line == own | {"place": line["place"]} | {RENAMED.get(name, name): row[name] for name in row}


def test_a_tables_cells_are_kept_also_in_a_bad_row(tmp_path):
    rows = [{"No.": "007", "prompt": "Hello", "response": "Hi."}, {"No.": "008", "prompt": "", "response": "Hm."}]
    data = write(tmp_path / "in.csv", as_table(rows))
    lines = generate(tmp_path / "out.jsonl", TEXT_MODEL, data, "data.on_error=skip")
    assert [(line["No."], line["input_response"], "error" in line) for line in lines] == [
        ("007", "Hi.", False),
        ("008", "Hm.", True),
    ]


def test_every_format_has_the_same_rows(tmp_path, data):
    lines = generate(tmp_path / "out.jsonl", TEXT_MODEL, data)
    cells, table = csv_rows(run(tmp_path / "out.CSV", data)), parquet.read_table(run(tmp_path / "out.parquet", data))
    assert list(cells[0]) == table.column_names
    assert set(cells[0]) == {"error"}.union(*lines)
    for name in ("row", "response", "token_ids", "key", "id", "score", "Ticket Type", "input_error"):
        assert table[name].to_pylist() == [line.get(name) for line in lines]
    assert table.select(["mixed", "big"]).to_pydict() == {"mixed": [None, "1", "one"], "big": [None, None, str(2**70)]}
    assert [json.loads(row["token_ids"]) for row in cells] == [line["token_ids"] for line in lines]
    assert [row["Ticket Type"] for row in cells] == [COLUMNS[0]["Ticket Type"], "'=1+1", "你好"]
    assert [row["score"] for row in cells] == ["1.5", "-2.5", ""]
    assert json.loads(cells[0]["tags"]) == json.loads(table["tags"][0].as_py()) == COLUMNS[0]["tags"]
    assert sorted(entry.name for entry in tmp_path.iterdir()) == ["in", "out.CSV", "out.jsonl", "out.parquet"]


def write_replies(path, texts, count=None):
    """Run a job in which each text is a question, a reply and a cell. With `count`, stop it after that many rows."""
    rows = (Request(None, text, columns={"=name": text, "blob": b"\xff"}) for text in texts)
    requests = RequestSpool(rows, skips_bad_rows=False)
    with OutputFile.opened(path, []) as output:
        done = output.resume(requests)
        for request in list(requests)[done:count]:
            output.write(request, Reply(request.asked, [1], "stop", request.asked, "", []))
        if count is None:
            output.finish()
    requests.close()
    return done


@pytest.mark.parametrize("text", ["=A1", "+A1", "-1+A1", "@SUM(A1)", "\t=A1", "\r=A1", " \n=A1", "\uff1dA1", "'=A1"])
def test_no_reply_cell_or_name_becomes_a_formula(tmp_path, text):
    write_replies(tmp_path / "out.csv", [text])
    (row,) = csv_rows(tmp_path / "out.csv")
    assert [row[name] for name in ("question", "response", "content", "'=name")] == [f"'{text}"] * 4


@given(st.lists(st.text("=+-@'\",;\r\n\t a\0"), min_size=1))
def test_a_csv_row_reads_back_as_its_cells_and_none_is_a_formula(cells):
    (read,) = csv.reader(io.StringIO(csv_record(cells).decode(), newline=""), strict=True)
    assert all(found in (cell, f"'{cell}") for found, cell in zip(read, cells, strict=True))
    assert not any(found.lstrip().startswith(("=", "+", "-", "@")) for found in read)


@pytest.mark.parametrize("name", ["out.csv", "out.jsonl"])
def test_a_file_cut_at_any_byte_is_completed(tmp_path, name):
    path, texts = tmp_path / name, ['a"\r\n"2","b', "你\n\udcff"]
    write_replies(path, texts)
    whole, counts = path.read_bytes(), []
    for size in range(len(whole) + 1):
        path.write_bytes(whole[:size])
        counts.append(write_replies(path, texts))
        assert path.read_bytes() == whole
    assert counts == sorted(counts)
    assert (set(counts), counts.count(2)) == ({0, 1, 2}, 1)


def test_a_stopped_parquet_job_continues(tmp_path):
    path, texts = tmp_path / "job/out.parquet", ["a", "b", "c"]
    write_replies(path, texts, count=2)
    (journal,) = path.parent.iterdir()
    journal.write_bytes(journal.read_bytes()[:-5])
    assert [write_replies(path, texts), write_replies(path, texts)] == [1, 3]
    write_replies(tmp_path / "alone.parquet", texts)
    assert parquet.read_table(path).equals(parquet.read_table(tmp_path / "alone.parquet"))
    assert parquet.read_table(path)["blob"].to_pylist() == [b"\xff"] * 3
    assert list(path.parent.iterdir()) == [path]


def test_a_parquet_file_grows_with_the_limit(tmp_path, data, capsys):
    run(output := run(tmp_path / "out.parquet", data, "--limit", 2), data)
    assert "has 2 of the 3 rows already" in capsys.readouterr().err
    assert parquet.read_table(output).equals(parquet.read_table(run(tmp_path / "alone.parquet", data)))


@pytest.mark.parametrize("name", ["out.jsonl", "out.csv", "out.parquet"])
def test_another_jobs_file_is_left_alone(tmp_path, data, capsys, name):
    before = run(output := tmp_path / name, data).read_bytes()
    run(output, data, "--temperature", 1, status=2)
    data.write_text(data.read_text().replace("=1+1", "changed"))
    run(output, data, status=2)
    assert output.read_bytes() == before
    parquet.write_table(pa.table({"mine": [1]}), output)
    run(output, data, status=2)
    output.write_text("mine")
    run(output, data, status=2)
    assert (capsys.readouterr().err.count("is from another job"), output.read_text()) == (4, "mine")
    assert run(output, data, "--overwrite").read_bytes()[:4] == before[:4]
    assert sorted(entry.name for entry in tmp_path.iterdir()) == ["in", name]


@pytest.mark.parametrize("name", ["old.jsonl", "old.csv", "old.parquet"])
def test_a_file_without_the_columns_continues_as_json_lines(tmp_path, data, capsys, name):
    lines = generate(tmp_path / "new.jsonl", TEXT_MODEL, data)
    first = dict(list(lines[0].items())[: list(lines[0]).index("key") + 1])
    # This is the key that a release which kept no columns gave the row.
    assert first["key"] == "b90b6dc3a2df5c79"
    assert lines_of(run(write(tmp_path / name, json.dumps(first) + "\n"), data)) == [first, *lines[1:]]
    assert ("was begun as JSON Lines" in capsys.readouterr().err) == (name != "old.jsonl")


def test_a_parquet_files_numbers_and_dates_keep_their_types(tmp_path, capsys):
    columns = {
        "score": pa.array([0.1, None, float("inf")], pa.float32()),
        "whole": pa.array([42.0, -0.0, 1e300]),
        "small": pa.array([1, None, 3], pa.uint8()),
        "day": pa.array([19000, 0, None], pa.date32()),
        "moment": pa.array([1, None, 1_700_000_000_123_456_789], pa.timestamp("ns", "Asia/Shanghai")),
        "hour": pa.array([1, 2, None], pa.time64("us")),
        "took": pa.array([1, 2, None], pa.duration("ms")),
        "price": pa.array([1, None, 3], pa.decimal128(9, 2)),
        "nothing": pa.array([None] * 3, pa.float64()),
    }
    parquet.write_table(pa.table({"prompt": ["a", "b", "c"]} | columns), data := tmp_path / "in.parquet")
    run(run(output := run(tmp_path / "out.parquet", data, "--limit", 2), data), data)
    assert "has 3 of the 3 rows already" in capsys.readouterr().err
    assert parquet.read_table(output, columns=list(columns)).equals(pa.table(columns))


@pytest.mark.parametrize("name", ["out.csv", "out.jsonl"])
@pytest.mark.parametrize("lost", [5, None], ids=["in a row", "after a row"])
def test_zeros_that_a_power_cut_left_are_dropped(tmp_path, name, lost):
    write_replies(path := tmp_path / name, ["a", "b"])
    lines = (whole := path.read_bytes()).splitlines(keepends=True)
    path.write_bytes(whole[: -(lost or len(lines[-1]))].ljust(len(whole), b"\0"))
    assert (write_replies(path, ["a", "b"]), path.read_bytes()) == (1, whole)


@pytest.mark.parametrize(
    ("name", "edit"),
    [
        ("out.csv", lambda content: content.replace(b'"a"', b'"a 5" nail"', 1)),
        ("out.csv", lambda content: content + b'"checked by me"'),
        ("out.jsonl", lambda _content: b'{"row": 1, "mine": true}'),
    ],
)
def test_what_the_user_wrote_is_not_taken_for_a_row_that_was_cut_short(tmp_path, name, edit):
    write_replies(path := tmp_path / name, ["a", "b", "c"], count=2)
    path.write_bytes(edited := edit(path.read_bytes()))
    with pytest.raises(UserError, match="is from another job"):
        write_replies(path, ["a", "b", "c"])
    assert path.read_bytes() == edited


def test_a_column_that_the_input_has_gained_is_not_left_out(tmp_path, data):
    lines, table = run(tmp_path / "out.jsonl", data), run(tmp_path / "out.parquet", data)
    write(data, [row | {"new": 1} for row in lines_of(data)])
    run(lines, data, status=2)
    assert parquet.read_table(run(table, data))["new"].to_pylist() == [1] * 3


def test_a_stopped_job_does_not_advise_overwriting_its_rows(tmp_path, data, capsys, monkeypatch):
    def interrupt(*_arguments):
        raise KeyboardInterrupt

    monkeypatch.setattr(OutputFile, "write", interrupt)
    run(tmp_path / "out.csv", data, "--overwrite", status=130)
    assert "Repeat the command without --overwrite" in capsys.readouterr().err


def test_a_spreadsheet_format_that_is_not_written_gets_a_note(tmp_path, data, capsys):
    assert lines_of(run(tmp_path / "replies.XLSX", data))
    assert "end the name in .csv" in capsys.readouterr().err
