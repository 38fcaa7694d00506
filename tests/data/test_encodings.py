"""A text file's encoding is detected and named, `data.encoding` overrides it, and damage is an error with its line."""

import gzip
import io
import json

import pytest

from finetune.data import cache
from finetune.storage.text import detect_encoding
from tests.support.data import as_lines, as_table, chat, prepared, read, refusal, sequences, write


def _rows(texts):
    return [{"prompt": text, "response": "z"} for text in texts]


# Each puts the n-th text on line n + 1.
FILES = {
    "a.jsonl": lambda texts: "\n" + as_lines(_rows(texts)),
    "a.json": lambda texts: "[\n" + ",\n".join(json.dumps(row, ensure_ascii=False) for row in _rows(texts)) + "]",
    "a.csv": lambda texts: as_table(_rows(texts)),
    "a.tsv": lambda texts: as_table(_rows(texts), delimiter="\t"),
    "a.txt": lambda texts: "\n" + "\n".join(texts),
}
CHINESE = "今天天气很好，我们去公园散步"
DETECTED = {
    "gb18030": ("gb18030", CHINESE),
    "utf-16": ("utf-16", CHINESE),
    "utf-16-le": ("utf-16-le", CHINESE),
    "utf-16-be": ("utf-16-be", CHINESE),
    "utf-32": ("utf-32", CHINESE),
    "big5": ("Big5", "今天天氣很好，我們去公園散步"),
    "shift_jis": ("Shift-JIS", "今日はいい天気ですね"),
    "euc_kr": ("EUC-KR", "오늘 날씨가 좋네요"),
    "euc_jp": ("EUC-JP", "こんにちは、日本語です"),
}


def assert_read_as(tmp_path, name, texts, saved_in, label, **settings):
    content = FILES[name](texts)
    data = prepared(write(tmp_path / name, content.encode(saved_in)), **settings)
    assert sequences(data.train) == read(write(tmp_path / "utf-8" / name, content))
    (kind,) = data.parts[0].findings.formats
    assert kind.partition(":")[0].partition(" in ")[2] == label


@pytest.mark.parametrize("name", FILES)
@pytest.mark.parametrize("encoding", DETECTED)
def test_an_encoding_is_read_and_named(tmp_path, name, encoding):
    label, text = DETECTED[encoding]
    # One of the Shift-JIS codecs reads a backslash as a yen sign, which would break JSON's escapes.
    assert_read_as(tmp_path, name, ["x \\ ~", text], encoding, label)
    assert read(tmp_path / name, encoding=encoding) == read(tmp_path / name)


@pytest.mark.parametrize("name", FILES)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
@pytest.mark.parametrize("text", [CHINESE, "ѧϰ", "plain", '<meta charset="big5"> 你好', "a\0b \x1b[0m é"])
def test_valid_utf8_is_utf8(tmp_path, name, encoding, text):
    assert_read_as(tmp_path, name, ["x", text], encoding, "")


@pytest.mark.parametrize("name", FILES)
@pytest.mark.parametrize(
    ("encoding", "text"),
    [
        ("cp1252", "Él está aquí señor Müller"),
        ("cp1252", "it\u2019s, don\u2019t"),
        ("cp1252", "It\u2019s 5 €."),
        ("cp1251", "Как дела у тебя сегодня?"),
        ("cp1251", "Мену Зерупи"),
    ],
)
def test_a_single_byte_code_page_needs_the_setting(tmp_path, name, encoding, text):
    refused = refusal(write(tmp_path / name, FILES[name](["x", text]).encode(encoding)))
    assert f"{name}:3" in refused
    assert "data.encoding" in refused
    assert_read_as(tmp_path, name, ["x", text], encoding, encoding, encoding=encoding)


@pytest.mark.parametrize("name", FILES)
def test_gb18030_that_is_also_valid_utf8_needs_the_setting(tmp_path, name):
    assert "学习".encode("gb18030") == "ѧϰ".encode()
    assert_read_as(tmp_path, name, ["学习"], "gb18030", "gb18030", encoding="gb18030")
    assert_read_as(tmp_path, name, ["学习", "小时", "谢谢", "你好"], "gb18030", "gb18030")


@pytest.mark.parametrize("name", FILES)
def test_damaged_utf8_is_an_error_with_its_line(tmp_path, name):
    content = FILES[name]([CHINESE, "你好世界", CHINESE]).encode().replace("界".encode(), b"\xe7\x95")
    heading, problem, _ = refusal(write(tmp_path / name, content)).splitlines()
    assert heading == "The data has 1 bad row:"
    assert f"{name}:3" in problem


@pytest.mark.parametrize("text", ["你好", "今天天气很好", CHINESE, "déjà vu", "it\u2019s"])
def test_no_single_lost_or_wrong_byte_turns_a_short_file_into_another_encoding(text):
    whole = as_lines([chat("q", text)]).encode()
    for at in (index for index, byte in enumerate(whole) if byte > 127):
        for replacement in (b"", b"\xff", b"?"):
            assert detect_encoding(io.BytesIO(whole[:at] + replacement + whole[at + 1 :])) == "utf-8", (at, replacement)


def test_damaged_gb18030_says_how_to_find_its_line(tmp_path):
    content = as_lines([chat(CHINESE, "你好"), chat(CHINESE, "世界"), chat(CHINESE, "你好")]).encode("gb18030")
    path = write(tmp_path / "a.jsonl", content.replace("界".encode("gb18030"), b"\xff"))
    assert "data.encoding=gb18030 finds the bad line" in refusal(path)
    heading, problem, _ = refusal(path, encoding="gb18030").splitlines()
    assert heading == "The data has 1 bad row:" and "a.jsonl:2" in problem


def test_one_damaged_byte_spoils_one_row(tmp_path):
    content = as_lines([chat("你好世界", "今天天气很好")] * 3).encode().replace("界".encode(), b"\xe7\x95", 1)
    assert len(read(write(tmp_path / "a.jsonl", content), on_error="skip")) == 2


@pytest.mark.parametrize("encoding", ["utf-8", "gb18030", "utf-16-le"])
def test_the_text_that_decides_may_come_after_megabytes_of_ascii(encoding):
    english = as_lines([chat("Name a colour.", "Green.")] * 20_000)
    # In GB18030 the first word is also valid UTF-8.
    content = f"{english}学习\n{english}{CHINESE}\n".encode(encoding)
    with gzip.open(io.BytesIO(gzip.compress(content, 1))) as file:
        assert detect_encoding(file) == encoding
        assert file.tell() == 0


def test_a_little_chinese_among_much_english_is_gb18030(tmp_path):
    assert_read_as(tmp_path, "a.csv", ["The quick brown fox jumps."] * 200 + ["今天天气很好"], "gb18030", "gb18030")


def test_the_fingerprint_of_the_data_does_not_depend_on_its_encoding(tmp_path):
    content = as_lines([chat("你好", CHINESE)])
    paths = [write(tmp_path / f"{name}.jsonl", content.encode(name)) for name in ("utf-8", "gb18030", "utf-16")]
    assert len({prepared(path).train.fingerprint for path in paths}) == 1


def test_what_older_code_misread_is_not_served_from_the_cache(tmp_path, monkeypatch):
    content = FILES["a.csv"]([DETECTED["big5"][1]])
    path, wanted = write(tmp_path / "a.csv", content.encode("big5")), read(write(tmp_path / "b.csv", content))
    with monkeypatch.context() as older:
        older.setattr("finetune.data.readers.detect_encoding", lambda _file: "gb18030")
        older.setattr(cache, "file_digest", lambda _source_file: "older code")
        older.setattr(cache, "_code_versions", cache._code_versions.__wrapped__)
        assert read(path) != wanted
    assert read(path) == wanted


def test_what_another_detector_read_is_not_served_from_the_cache(tmp_path, monkeypatch):
    path, version = write(tmp_path / "a.txt", "a"), cache.version
    before = prepared(path).parts[0].entry.folder
    monkeypatch.setattr(cache, "_code_versions", cache._code_versions.__wrapped__)
    assert prepared(path).parts[0].entry.folder == before
    monkeypatch.setattr(cache, "version", lambda name: "0" if name == "chardet" else version(name))
    assert prepared(path).parts[0].entry.folder != before
