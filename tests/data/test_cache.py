"""The token cache when files change, when it is damaged or read-only, and when it is full."""

import base64
import errno
import gc
import os
import subprocess
import sys
from pathlib import Path

import pytest

from finetune.data import cache as token_cache
from finetune.data import tokenizing
from finetune.data.eviction import leased_images
from finetune.errors import FinetuneError
from tests.support.data import TEXT_MODEL, VISION_MODEL, chat, prepared, read, refusal, write
from tests.support.runs import REFERENCE

OLD, NEW = [chat("a", "old")], [chat("a", "new")]


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("FINETUNE_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


def around_each_build(monkeypatch, before=lambda _count: None, after=lambda _count: None):
    builds, build = [], tokenizing.tokenize_source

    def tokenize_source(*arguments):
        builds.append(None)
        before(len(builds))
        build(*arguments)
        after(len(builds))

    monkeypatch.setattr(tokenizing, "tokenize_source", tokenize_source)
    return builds


@pytest.mark.parametrize("is_undone", [False, True])
def test_a_file_that_is_edited_while_it_is_tokenized_leaves_no_wrong_entry(tmp_path, cache, monkeypatch, is_undone):
    old, new = read(write(tmp_path / "old.jsonl", OLD)), read(write(tmp_path / "new.jsonl", NEW))
    os.utime(path := write(tmp_path / "a.jsonl", OLD), (1, 1))
    around_each_build(
        monkeypatch,
        before=lambda count: count == 1 and write(path, NEW),
        after=lambda count: count == 1 and is_undone and write(path, OLD),
    )
    assert read(path) == (old if is_undone else new)
    assert read(write(path, OLD)) == old


def test_a_file_that_never_stops_changing_is_named(tmp_path, cache, monkeypatch):
    path = write(tmp_path / "a.jsonl", OLD)
    around_each_build(monkeypatch, before=lambda count: write(path, OLD * (count + 1)))
    assert f"{path} changed each of the 3 times" in refusal(path)
    assert not list(cache.glob("data/*/"))


@pytest.mark.parametrize("name", ["sequences.arrow", "summary.json", "problems.jsonl", "checksums.json"])
def test_any_damaged_byte_has_the_entry_built_again(tmp_path, cache, monkeypatch, name):
    path, builds = write(tmp_path / "a.jsonl", [*OLD, {"prompt": "a"}]), around_each_build(monkeypatch)
    wanted = read(path, on_error="skip")
    (file,) = cache.glob(f"data/*/{name}")
    places = range(0, file.stat().st_size, file.stat().st_size // 7)
    for place in places:
        content = bytearray(file.read_bytes())
        content[place] ^= 1
        file.unlink()
        file.write_bytes(content)
        assert read(path, on_error="skip") == wanted
    assert len(builds) == 1 + len(places)


def test_a_read_only_cache_serves_what_it_has(tmp_path, cache, monkeypatch):
    """Root may write anywhere, so the calls that write are refused here as a read-only mount would refuse them."""
    wanted = read(path := write(tmp_path / "a.jsonl", OLD))
    other, real_open = write(tmp_path / "b.jsonl", NEW), os.open

    def refuse(*_arguments, **_options):
        raise OSError(errno.EROFS, os.strerror(errno.EROFS))

    def open_for_reading(file, flags, *others, **options):
        writes = flags & (os.O_WRONLY | os.O_RDWR) and Path(file).is_relative_to(cache)
        return refuse() if writes else real_open(file, flags, *others, **options)

    before = {file: file.stat().st_mtime_ns for file in cache.rglob("*")}
    monkeypatch.setattr(os, "open", open_for_reading)
    monkeypatch.setattr(os, "utime", refuse)
    assert read(path) == wanted
    with pytest.raises(FinetuneError, match=r"Read-only file system\. Set FINETUNE_CACHE"):
        read(other)
    assert {file: file.stat().st_mtime_ns for file in cache.rglob("*")} == before


def entry_of(path, model=TEXT_MODEL):
    """Tokenize a file, and give its lease back."""
    folder = prepared(path, model).parts[0].entry.folder
    gc.collect()
    return folder


def test_the_least_recently_used_entry_goes_first(tmp_path, cache, monkeypatch):
    paths = [write(tmp_path / f"{name}.jsonl", OLD) for name in "abc"]
    first, second = map(entry_of, paths[:2])
    for age, entry in enumerate((first, second)):
        os.utime(entry, (age, age))
    assert entry_of(paths[0]) == first
    (abandoned := cache / "data" / f".{'0' * 32}.partial").mkdir()
    monkeypatch.setenv("FINETUNE_CACHE_GIB", str(2.5 * sum(file.stat().st_size for file in first.iterdir()) / 2**30))
    third = entry_of(paths[2])
    assert [each.exists() for each in (first, second, third, abandoned)] == [True, False, True, False]


def with_embedded_image(path, number):
    content = base64.b64encode((REFERENCE / f"glm-4v/images/{number}.png").read_bytes()).decode()
    return write(path, [{"prompt": "a", "response": "b", "image": f"data:image/png;base64,{content}"}])


_HOLDER = """
import sys
from pathlib import Path
from finetune.data.cache import Entry
entry = Entry.open(Path(sys.argv[1]))
print(bool(entry))
input()
"""


def test_nothing_that_a_live_process_uses_is_evicted(tmp_path, cache, monkeypatch):
    held, free = (entry_of(with_embedded_image(tmp_path / f"{n}.jsonl", n), VISION_MODEL) for n in (0, 1))
    monkeypatch.setenv("FINETUNE_CACHE_GIB", "0")
    command = [sys.executable, "-u", "-c", _HOLDER, held]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as holder:
        assert holder.stdout.readline() == "True\n"
        with leased_images(cache):
            own = entry_of(write(tmp_path / "a.jsonl", OLD))
        assert [each.exists() for each in (held, free, own)] == [True, False, True]
        assert len(list(cache.glob("images/*"))) == 2
        entry_of(write(tmp_path / "b.jsonl", OLD))
        (image,) = cache.glob("images/*")
        assert image.read_bytes() == (REFERENCE / "glm-4v/images/0.png").read_bytes()
        holder.kill()
    last = entry_of(write(tmp_path / "c.jsonl", OLD))
    assert list(cache.glob("data/*/")) == [last] and not image.exists()


def test_a_lease_holds_through_another_path_to_the_cache(tmp_path, cache, monkeypatch):
    live = prepared(with_embedded_image(tmp_path / "0.jsonl", 0), VISION_MODEL)
    (tmp_path / "link").symlink_to(cache)
    monkeypatch.setenv("FINETUNE_CACHE", str(tmp_path / "link"))
    monkeypatch.setenv("FINETUNE_CACHE_GIB", "0")
    entry_of(write(tmp_path / "a.jsonl", OLD))
    assert live.train.tokens(0).images[0].path.exists()


def test_a_damaged_stored_image_is_written_again(tmp_path, cache):
    entry_of(path := with_embedded_image(tmp_path / "0.jsonl", 0), VISION_MODEL)
    (image,) = cache.glob("images/*")
    image.write_bytes(b"damaged")
    entry_of(path, VISION_MODEL)
    assert image.read_bytes() == (REFERENCE / "glm-4v/images/0.png").read_bytes()


@pytest.mark.parametrize("value", ["50GB", "-1", "nan"])
def test_the_limit_must_be_a_number(tmp_path, monkeypatch, value):
    monkeypatch.setenv("FINETUNE_CACHE_GIB", value)
    assert f"FINETUNE_CACHE_GIB is '{value}'" in refusal(write(tmp_path / "a.jsonl", OLD))


def test_an_entry_is_hashed_once_when_it_is_stale_and_once_when_it_is_built(tmp_path, cache, monkeypatch):
    folder, hashed = entry_of(path := write(tmp_path / "a.jsonl", OLD)), []
    (folder / "problems.jsonl").write_text("damaged")
    checksums = token_cache._checksums
    monkeypatch.setattr(token_cache, "_checksums", lambda each: hashed.append(each.name) or checksums(each))
    assert entry_of(path) == folder
    assert hashed == [folder.name, f".{folder.name}.partial"]
