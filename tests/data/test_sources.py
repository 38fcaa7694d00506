"""Folders, globs and the hub; weights and held-out rows; the cache and its workers."""

import cProfile
import json
import os
import pstats
import subprocess
import sys
from collections import Counter
from pathlib import PurePath

import pytest

from finetune.config.schema import Source
from finetune.data import tokenizing
from finetune.data.report import dataset_stats, notes
from finetune.data.sources import list_files
from tests.support.data import TEXT_MODEL, as_lines, chat, prepared, read, refusal, sequences, serving, write
from tests.support.runs import REFERENCE


def numbered(start, stop):
    return [chat(f"q{number}", "a") for number in range(start, stop)]


def questions(dataset):
    return [int(dataset.place_of(index).rpartition(":")[2]) for index in range(len(dataset))]


def test_folders_and_globs(tmp_path):
    wanted = read(write(tmp_path / "clean.jsonl", numbered(0, 3)))
    for name, content in {
        "part-2.jsonl": numbered(0, 1),
        "part-10.CSV": "prompt,response\nq1,a\n",
        "state/part-1.json": numbered(2, 3),
        "README.md": "About",
        "notes.txt": "To do",
        ".cache/part-1.jsonl": "{",
    }.items():
        write(tmp_path / "set" / name, content)
    assert read(tmp_path / "set") == read(f"{tmp_path}/set/**/part-*") == wanted
    assert notes(prepared(tmp_path / "set")) == [f"{tmp_path}/set: files that are not read: {tmp_path}/set/notes.txt"]
    (tmp_path / "empty").mkdir()
    assert "no data file" in refusal(tmp_path / "empty")


def test_a_folder_of_splits_does_not_train_on_its_test_set(tmp_path):
    train, dev = write(tmp_path / "set/train.jsonl", numbered(0, 2)), write(tmp_path / "set/dev.jsonl", numbered(2, 3))
    data = prepared(tmp_path / "set", eval=tmp_path / "set")
    assert (sequences(data.train), sequences(data.eval)) == (read(train), read(dev))
    write(tmp_path / "other/state.jsonl", numbered(0, 2))
    write(tmp_path / "other/test.jsonl", numbered(2, 3))
    assert read(tmp_path / "other") == read(train)
    assert "one of: train, dev" in refusal(f"{tmp_path}/set:test")


def test_a_hub_data_set(tmp_path):
    files = {"train.jsonl": as_lines(numbered(0, 3)).encode(), "test.jsonl": as_lines(numbered(3, 4)).encode()}
    listed = [{"type": "file", "path": name, "size": len(content), "oid": "b" * 40} for name, content in files.items()]

    def hub(path):
        path = path.partition("?")[0]
        if "/resolve/" in path:
            return files.get(path.rpartition("/")[2])
        if "/paths-info/" in path or path.endswith(("/tree/main", "/tree/" + "a" * 40)):
            return json.dumps(listed).encode()
        about = {"id": "owner/set", "sha": "a" * 40, "siblings": [{"rfilename": name} for name in files]}
        return (
            json.dumps(about).encode() if path.startswith("/api/datasets/owner/set") and "/tree/" not in path else None
        )

    with serving(hub) as (url, _):
        environment = {key: value for key, value in os.environ.items() if not key.startswith("HF_")}
        environment |= {"HF_ENDPOINT": url, "HF_HOME": str(tmp_path), "HF_UPDATE_DOWNLOAD_COUNTS": "0"}
        command = [sys.executable, "-m", "finetune", "data", "--recipe", "glm4_lora.yaml", "--json", "--show", "9"]
        command += [
            f"model.path={TEXT_MODEL}",
            "data.train=owner/set:test",
            "data.eval={path: owner/set, split: train}",
        ]
        ended = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=300)
    assert ended.returncode == 0, ended.stderr
    report = json.loads(ended.stdout)
    ((ids, _),) = read(write(tmp_path / "a.jsonl", numbered(3, 4)))
    assert [(each["place"], each["input_ids"]) for each in report["examples"]] == [("owner/set:test (row 1)", ids)]
    assert report["eval"]["rows"] == 3


def test_weights_limits_and_a_sources_own_settings(tmp_path):
    first, second = write(tmp_path / "a.jsonl", numbered(0, 10)), write(tmp_path / "b.csv", "x,y\n" + "q,a\n" * 9 + '"')
    own = "limit: 8, weight: 0.5, columns: {prompt: x, response: y}"
    sources = f"[{{path: {first}, weight: 2.5}}, {{path: {second}, {own}}}]"
    dataset = prepared(sources).train
    times = Counter(map(dataset.place_of, range(len(dataset))))
    assert sorted(count for place, count in times.items() if "a.jsonl" in place) == [2] * 5 + [3] * 5
    assert [count for place, count in times.items() if "b.csv" in place] == [1] * 4
    assert (dataset_stats(dataset)["rows"], dataset_stats(dataset)["conversations"]) == (14, 29)
    assert prepared(sources, TEXT_MODEL, "train.seed=1").train.fingerprint != dataset.fingerprint


def test_held_out_rows_are_seeded_and_never_trained_on(tmp_path):
    path = write(tmp_path / "a.jsonl", numbered(0, 20) * 2)
    data = prepared(f"{{path: {path}, weight: 2}}", eval_fraction=0.2)
    held = questions(data.eval)
    assert sorted(questions(data.train)) == sorted([line for line in range(1, 41) if line not in held] * 2)
    assert (len(held), len({line % 20 for line in held})) == (8, 4)
    assert questions(prepared(path, TEXT_MODEL, "train.seed=1", eval_fraction=0.2).eval) != held
    assert len(prepared(path, eval_fraction=0.001).eval) == 1


def test_the_choices_are_pinned_because_stored_runs_depend_on_them():
    data = prepared(f"{{path: {REFERENCE}/glm-4/data.jsonl, weight: 1.5}}", eval_fraction=0.3)
    assert (questions(data.train), questions(data.eval)) == ([1, 4, 5, 6, 4, 6], [2, 3])


def test_the_cache_is_reused_until_something_relevant_changes(tmp_path, monkeypatch):
    path, builds, real_build = write(tmp_path / "a.jsonl", [chat("a", "b", "c", "d")]), [], tokenizing.tokenize_source
    monkeypatch.setattr(tokenizing, "tokenize_source", lambda *arguments: builds.append(real_build(*arguments)))
    template = write(tmp_path / "t.jinja", "{% for m in messages %}<|{{ m.role }}|>{{ m.content }}{% endfor %}")
    original = read(path)
    assert (
        read(f"{{path: {path}, weight: 1}}", TEXT_MODEL, "train.seed=3", on_error="skip", packing="false") == original
    )
    assert len(builds) == 1
    changes = [read(path, supervise="last"), read(path, max_length=12), read(path, REFERENCE / "chatglm3/model")]
    changes.append(read(path, TEXT_MODEL, f"model.chat_template={template}"))
    before = path.stat()
    write(path, [chat("a", "b", "c", "e")])
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert original not in [*changes, edited := read(path)]
    (prepared(path).parts[0].entry.folder / "sequences.arrow").unlink()
    assert read(path) == edited


@pytest.mark.parametrize("cores", [1, 3])
def test_workers_keep_the_order_and_the_lines(tmp_path, monkeypatch, cores):
    monkeypatch.setattr("finetune.data.rows._CHUNK_ROWS", 2)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(cores))
    rows = [row if index % 7 else {"prompt": "a"} for index, row in enumerate(numbered(0, 60))]
    data = prepared(write(tmp_path / "a.jsonl", rows), on_error="skip")
    assert questions(data.train) == [index + 1 for index in range(60) if index % 7]
    assert [json.loads(line)["line"] for line in data.skipped_lines()] == list(range(1, 61, 7))


def test_listing_ten_times_the_files_compares_about_ten_times_the_paths(tmp_path, monkeypatch):
    compared, is_equal = Counter(), PurePath.__eq__
    for count in (40, 400):
        for number in range(count):
            write(tmp_path / f"{count}/{('train', 'test')[number % 2]}-{number}.jsonl", "")
        with monkeypatch.context() as patch:
            patch.setattr(PurePath, "__eq__", lambda *pair, count=count: compared.update([count]) or is_equal(*pair))
            assert len(list_files(Source(path=str(tmp_path / str(count))), held_out=False).paths) == count // 2
    assert compared[400] <= 15 * (compared[40] + 40)


def test_reading_ten_times_the_columns_makes_about_ten_times_the_calls(tmp_path):
    def calls(count):
        names = ",".join(f"feature {number}" for number in range(count))
        path = write(tmp_path / f"{count}.csv", f"prompt,response,{names}\nq,a{',1' * count}\n")
        with cProfile.Profile() as profile:
            assert len(read(path)) == 1
        return pstats.Stats(profile).total_calls

    # The first call also loads the tokenizer.
    calls(1)
    assert calls(2000) <= 15 * calls(200)
