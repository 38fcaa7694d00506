"""KTO's rows in every shape give the tokens of their conversation, with loss on the last reply, and its label."""

import json

import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from finetune.cli import main
from finetune.data.report import notes, warnings
from tests.support.data import TEXT_MODEL, as_table, chat, prepared, read, refusal, sequences, write

KTO = "train.objective=kto"
START, REPLY = ("Hello", "Hi.", "Name a colour."), "Green."
WHOLE = chat(*START, REPLY)["messages"]
SHAREGPT = [{"from": ("human", "gpt")[index % 2], "value": text} for index, text in enumerate((*START, REPLY))]
ALPACA = {"instruction": START[2], "output": REPLY, "history": [list(START[:2])]}
# Each shape has its row, and the key of its label.
SHAPES = {
    "TRL": ({"prompt": WHOLE[:-1], "completion": WHOLE[-1:]}, "label"),
    "ms-swift, and LLaMA-Factory's sample": ({"messages": WHOLE}, "label"),
    "earlier ms-swift": ({"query": START[2], "response": REPLY, "history": [list(START[:2])]}, "Label"),
    "ShareGPT": ({"conversations": SHAREGPT}, "kto_tag"),
    "Alpaca": (ALPACA, "kto_tag"),
}


def labelled(*labels, key="label"):
    return [{"prompt": f"{index}?", "completion": "So.", key: label} for index, label in enumerate(labels)]


def labels_of(path, **data):
    return prepared(path, TEXT_MODEL, KTO, **data).train.desirable.tolist()


@pytest.mark.parametrize("kind", ["jsonl", "csv"])
def test_every_shape(tmp_path, kind):
    wanted = read(write(tmp_path / "supervised.jsonl", [{"messages": WHOLE}]), supervise="last")
    for number, (row, key) in enumerate(SHAPES.values()):
        rows = [row | {key: label} for label in (True, False)]
        write(tmp_path / f"rows/{number}.{kind}", rows if kind == "jsonl" else as_table(rows))
    data = prepared(tmp_path / "rows", TEXT_MODEL, KTO)
    assert sequences(data.train) == wanted * 2 * len(SHAPES)
    assert (data.train.desirable.tolist(), notes(data)) == ([True, False] * len(SHAPES), [])


def test_labels_as_people_and_programs_save_them(tmp_path):
    spellings = ["TRUE", "False", "1", "0", "1.0", "0,0", "+1", "-1", " Yes ", "no", "是", "否", "WAHR", "FALSCH"]
    assert labels_of(write(tmp_path / "a.csv", as_table(labelled(*spellings)))) == [True, False] * 7
    assert labels_of(write(tmp_path / "a.jsonl", labelled(1, 0.0, [True], [False]))) == [True, False] * 2
    pq.write_table(pa.Table.from_pylist(labelled(True, False)), tmp_path / "a.parquet")
    book = openpyxl.Workbook()
    for cells in (["prompt", "completion", "label"], *(list(row.values()) for row in labelled(True, False))):
        book.active.append(cells)
    book.save(tmp_path / "a.xlsx")
    assert labels_of(tmp_path / "a.parquet") == labels_of(tmp_path / "a.xlsx") == [True, False]


def test_a_named_column_is_the_label_and_no_other_objective_passes_over_it(tmp_path):
    path = write(tmp_path / "a.csv", as_table([row | {"label": "maths"} for row in labelled("y", "n", key="Liked")]))
    assert labels_of(path, columns="{label: liked}") == [True, False]
    assert "Did you mean 'Liked'?" in refusal(path, TEXT_MODEL, KTO, columns="{label: likd}")
    said = refusal(path, columns="{label: liked}")
    assert "a.csv:3: it is marked as a bad answer" in said
    assert "set train.objective=kto" in said
    bare = write(tmp_path / "b.csv", "a?,So.,1\nb?,So.,0\n")
    assert labels_of(bare, columns="{prompt: 1, response: 2, label: 3}") == [True, False]


@pytest.mark.parametrize(
    ("row", "message"),
    [
        (chat("Hi", "Hello") | {"liked": True}, "it has no label, which KTO needs"),
        (chat("Hi", "Hello") | {"label": " "}, "it has no label, which KTO needs"),
        (chat("Hi", "Hello") | {"label": 4}, "its label 'label' is 4"),
        (chat("Hi", "Hello") | {"label": 0.5}, "its label 'label' is 0.5"),
        (chat("Hi", "Hello") | {"label": True, "kto_tag": False}, "disagree"),
        (chat("Hi", "Hello") | {"label": True, "weight": 2}, "all rows of a source weigh the same"),
        (chat("Hi") | {"label": True}, "it has no assistant turn"),
        ({"text": "A document.", "label": True}, "it is no question with a reply"),
        ({"label": True}, "it is no question with a reply"),
        ({"messages": [WHOLE[0], WHOLE[1] | {"label": False}], "label": True}, 'message 2 has a "label" of its own'),
    ],
)
def test_a_bad_row_is_named(tmp_path, row, message):
    said = refusal(write(tmp_path / "a.jsonl", [*labelled(True), row]), TEXT_MODEL, KTO)
    assert "a.jsonl:2: " in said
    assert message in said


def test_pairs_are_taken_apart_as_trl_does_and_held_out_whole(tmp_path):
    from datasets import Dataset
    from trl import unpair_preference_dataset

    pairs = [{"prompt": f"{index}?", "chosen": "Yes.", "rejected": "No."} for index in range(3)]
    theirs = sorted(unpair_preference_dataset(Dataset.from_list(pairs)), key=lambda row: row["prompt"])
    path, unpaired = write(tmp_path / "pairs.jsonl", pairs), write(tmp_path / "unpaired.jsonl", theirs)
    assert read(path, TEXT_MODEL, KTO) == read(unpaired, TEXT_MODEL, KTO)
    assert labels_of(path) == [row["label"] for row in theirs]
    assert prepared(path, TEXT_MODEL, KTO, eval_fraction=0.3).eval.desirable.tolist() == [True, False]


def test_a_reply_that_does_not_fit_is_dropped_unless_it_may_be_truncated(tmp_path):
    long = "word " * 99
    rows = [chat("A?", "ok", "B?", long) | {"label": True}, {"prompt": "A?", "chosen": long, "rejected": "No."}]
    path = write(tmp_path / "a.jsonl", rows)
    data = prepared(path, TEXT_MODEL, KTO, max_length=64)
    assert data.train.desirable.tolist() == [False]
    assert [note.partition(") ")[2] for note in notes(data)] == [
        f"dropped: {path}:1",
        f"dropped on one side of the pair: {path}:2",
    ]
    assert warnings(data)[0].startswith("ONE LABEL: every reply that is trained on is undesirable")
    assert labels_of(path, max_length=64, overlong="truncate") == [True, True, False]


def test_a_changed_label_changes_the_fingerprint(tmp_path):
    files = [write(tmp_path / f"{label}.jsonl", labelled(True, label)) for label in (True, False)]
    assert len({prepared(file, TEXT_MODEL, KTO).train.fingerprint for file in files}) == 2


def test_finetune_data_counts_the_labels_and_advises_on_their_weights(tmp_path, capsys):
    path = write(tmp_path / "a.jsonl", labelled(False, True, True, True))
    command = ["data", "--recipe", "glm4_kto.yaml", f"model.path={TEXT_MODEL}", f"data.train={path}"]
    assert main([*command, "--show=1"]) == 0
    said = capsys.readouterr().out
    for part in ("Conversation 1, undesirable", "3 desirable, 1 undesirable", "set 'train.label_weights=[1,3]'"):
        assert part in said
    assert main([*command, "train.label_weights=[1,3]", "--show=1", "--json"]) == 0
    found = json.loads(capsys.readouterr().out)
    assert (found["labels"], found["notes"]) == ({"desirable": 3, "undesirable": 1}, [])
    assert found["examples"][0]["desirable"] is False


@pytest.mark.slow
def test_the_sample_rows_read(samples, published):
    path = samples / "kto_en_demo.json"
    wanted = [row["label"] for row in json.loads(path.read_text())]
    assert prepared(path, published / "glm-4-9b-chat", KTO, max_length=8192).train.desirable.tolist() == wanted
