"""Preference pairs in every shape give the tokens of their two conversations, with loss on the replies alone."""

import json

import pytest

from finetune.cli import main
from tests.support.data import TEXT_MODEL, VISION_MODEL, as_table, chat, prepared, read, refusal, sequences, write
from tests.support.runs import REFERENCE

DPO = "train.objective=dpo"
START, GOOD, BAD = ("Hello", "Hi.", "Name a colour."), "Green.", "红色 {"
ASKED, CHOSEN, REJECTED = (chat(*START, *reply)["messages"] for reply in ((), (GOOD,), (BAD,)))
SHAREGPT = [{"from": ("human", "gpt")[index % 2], "value": text} for index, text in enumerate(START)]
ALPACA = {"instruction": START[2], "input": "", "history": [list(START[:2])]}
TRANSCRIPT = "\n\nHuman: Hello\n\nAssistant: Hi.\n\nHuman: Name a colour.\n\nAssistant: "
SHAPES = {
    "messages and texts": {"prompt": ASKED, "chosen": GOOD, "rejected": BAD},
    "all messages": {"prompt": ASKED, "chosen": CHOSEN[-1:], "rejected": REJECTED[-1:]},
    "whole conversations": {"chosen": CHOSEN, "rejected": REJECTED, "score_chosen": 5},
    "UltraFeedback": {"prompt": START[0], "messages": CHOSEN, "chosen": CHOSEN, "rejected": REJECTED},
    "ShareGPT": {
        "conversations": SHAREGPT,
        "Chosen": {"from": "gpt", "value": GOOD},
        "rejected": {"from": "gpt", "value": BAD},
    },
    "Alpaca": ALPACA | {"chosen": GOOD, "rejected": BAD},
    "Alpaca with two outputs": ALPACA | {"output": [GOOD, BAD]},
    "ms-swift": {"messages": CHOSEN, "rejected_response": BAD},
    "a response and its rival": ALPACA | {"output": GOOD, "rejected_response": BAD},
    "OpenAI": {"input": {"messages": ASKED}, "preferred_output": CHOSEN[-1:], "non_preferred_output": REJECTED[-1:]},
    "a prompt before whole conversations": {"prompt": ASKED[:2], "chosen": CHOSEN[2:], "rejected": REJECTED[2:]},
    "a transcript for a prompt": {"prompt": TRANSCRIPT.rstrip(), "chosen": GOOD, "rejected": BAD},
    "HH-RLHF": {"chosen": TRANSCRIPT + GOOD, "rejected": TRANSCRIPT + BAD},
}


def as_two_conversations(folder, *rows, model=TEXT_MODEL):
    return read(write(folder / "sides.jsonl", list(rows)), model, supervise="last")


@pytest.mark.parametrize("shape", SHAPES)
def test_every_shape(tmp_path, shape):
    wanted = as_two_conversations(tmp_path, {"messages": CHOSEN}, {"messages": REJECTED})
    files = [write(tmp_path / "pairs.jsonl", [SHAPES[shape]])]
    files += [write(tmp_path / "pairs.csv", as_table([SHAPES[shape]]))] * (
        shape not in ("Alpaca with two outputs", "OpenAI")
    )
    for file in files:
        dataset = prepared(file, TEXT_MODEL, DPO).train
        assert (len(dataset), dataset.sides.tolist(), sequences(dataset)) == (1, [0, 1], wanted)


def test_own_columns_a_system_text_and_an_image(tmp_path):
    beside = {"system": "Be brief.", "image": str(REFERENCE / "glm-4v/images/0.png")}
    wanted = as_two_conversations(tmp_path, *(chat("Well?", text) | beside for text in (GOOD, BAD)), model=VISION_MODEL)
    own = write(tmp_path / "own.csv", as_table([{"ask": "Well?", "good": GOOD, "bad": BAD} | beside]))
    assert read(own, VISION_MODEL, DPO, columns="{prompt: ask, chosen: good, rejected: bad}") == wanted
    whole = {"chosen": chat("Well?", GOOD)["messages"], "rejected": chat("Well?", BAD)["messages"]}
    dataset = prepared(write(tmp_path / "whole.jsonl", [whole | beside]), VISION_MODEL, DPO).train
    assert (sequences(dataset), dataset.images.tolist()) == (wanted, [1, 1])


def test_sides_that_part_early_have_loss_on_each_later_reply(tmp_path):
    sides = [chat("Hello", "Hi.", "Well?", text, "Sure?", "Yes.")["messages"] for text in (GOOD, BAD)]
    data = write(tmp_path / "pairs.jsonl", [dict(zip(("chosen", "rejected"), sides, strict=True))])
    plain = write(
        tmp_path / "sides.jsonl", [{"messages": [side[0], side[1] | {"weight": 0}, *side[2:]]} for side in sides]
    )
    for model in (TEXT_MODEL, REFERENCE / "chatglm2/model"):
        assert read(data, model, DPO) == read(plain, model)


@pytest.mark.parametrize(
    ("row", "message"),
    [
        (chat("Hi", "Hello"), "it is not a preference pair"),
        ({"text": "A document."}, "it is not a preference pair"),
        ({"prompt": "Hi", "chosen": "Hello", "rejected": " "}, "it has no rejected reply"),
        ({"prompt": "Hi", "rejected": "Hello"}, "it has no chosen reply"),
        ({"chosen": "Hello", "rejected": "No"}, "two replies, but no question"),
        ({"prompt": chat("A?", "It is")["messages"], "chosen": " so", "rejected": " not"}, "ends in an assistant turn"),
        (chat("A?", "B") | {"rejected": "C", "images": ["a.png"], "rejected_images": ["b.png"]}, "different images"),
        ({"chosen": chat("A?", "B")["messages"], "rejected": chat("C?", "B")["messages"]}, "do not answer the same"),
        ({"chosen": chat("A?", "B")["messages"], "rejected": chat("A?")["messages"]}, "no assistant turn"),
    ],
)
def test_a_bad_pair_is_named(tmp_path, row, message):
    said = refusal(write(tmp_path / "pairs.jsonl", [SHAPES["Alpaca"], row]), TEXT_MODEL, DPO)
    assert "pairs.jsonl:2: " in said
    assert message in said


def test_messages_in_pythons_notation_are_not_taken_for_text(tmp_path):
    row = {"prompt": "Well?", "chosen": str(CHOSEN[-1:]), "rejected": str(REJECTED[-1:])}
    assert "in Python's notation" in refusal(write(tmp_path / "pairs.csv", as_table([row])), TEXT_MODEL, DPO)


def test_a_pair_is_dropped_and_not_cut_to_its_first_turns(tmp_path):
    sides = {"chosen": chat("A?", "ok", "B?", "word " * 99), "rejected": chat("A?", "OK", "B?", "No.")}
    rows = [{side: row["messages"] for side, row in sides.items()}, {"prompt": "A?", "chosen": "B", "rejected": "C"}]
    data = write(tmp_path / "pairs.jsonl", rows)
    assert len(prepared(data, TEXT_MODEL, DPO, max_length=64).train) == 1
    assert len(prepared(data, TEXT_MODEL, DPO, max_length=64, overlong="truncate").train) == 2


def test_finetune_data_shows_both_sides_and_reports_identical_and_dropped_ones(tmp_path, capsys):
    rows = [{"prompt": "Well?", "chosen": GOOD, "rejected": text} for text in ("No.", GOOD, "word " * 200)]
    command = ["data", "--recipe", "glm4_dpo.yaml", f"model.path={TEXT_MODEL}", "data.max_length=64", "--show=1"]
    command.append(f"data.train={write(tmp_path / 'pairs.jsonl', rows)}")
    assert main(command) == 0
    said = capsys.readouterr().out
    assert (
        said.index("Pair 1, chosen")
        < said.index(f"loss | {GOOD}")
        < said.index("Pair 1, rejected")
        < said.index("loss | No.")
    )
    assert "are identical, which teaches no preference: " + str(tmp_path / "pairs.jsonl:2") in said
    assert main([*command, "--json"]) == 0
    found = json.loads(capsys.readouterr().out)
    assert (found["rows"], found["identical"], found["dropped"]) == (2, 1, 1)
    assert [example["side"] for example in found["examples"]] == ["chosen", "rejected"]


def test_the_sample_pairs_read(samples, published):
    dataset = prepared(samples / "dpo_en_demo.json", published / "glm-4-9b-chat", DPO).train
    assert (len(dataset), int(dataset.sides.sum())) == (300, 300)
