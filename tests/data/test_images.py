"""Images in the forms and modes that people have."""

import base64
import io
import shutil
import socket
import threading
from contextlib import suppress

import datasets
import numpy as np
import pytest
from PIL import Image

from finetune.chat.images import open_image
from finetune.data import images
from tests.support.data import VISION_MODEL, chat, prepared, read, refusal, sequences, serving, write
from tests.support.runs import REFERENCE

PICTURE = REFERENCE / "glm-4v/images/0.png"


def asking(content, **keys):
    return {"messages": [{"role": "user", "content": content, **keys}, {"role": "assistant", "content": "A cat."}]}


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "img").mkdir()
    shutil.copy(PICTURE, tmp_path / "img/a b.png")
    return tmp_path


def fingerprint(path, **data):
    return prepared(path, VISION_MODEL, **data).train.fingerprint


def test_every_way_to_name_an_image(folder):
    name, text = "img/a b.png", {"type": "text", "text": "What?"}
    url = f"data:image/png;base64,{base64.b64encode(PICTURE.read_bytes()).decode()}"
    turns = [{"from": "human", "value": "<image>\nWhat?"}, {"from": "gpt", "value": "A cat."}]
    rows = [
        asking("What?", image="img\\a b.png"),
        asking("What?", image=str(folder / name)),
        asking("<image>What?") | {"images": [name]},
        asking("What?\n<image>") | {"images": [name]},
        asking("What?") | {"image": name},
        asking("What?", image=name) | {"images": [name]},
        {"conversations": turns, "image": name},
        {"prompt": "What?", "response": "A cat.", "Image": name},
        asking([{"type": "image_url", "image_url": {"url": url, "detail": "low"}}, text]),
        asking([text, {"type": "image_url", "image_url": (folder / name).as_uri()}]),
        asking([{"type": "image", "image": name}, text]),
        asking([{"type": "image", "text": None}, text]) | {"images": [name]},
    ]
    wanted = fingerprint(write(folder / "clean.jsonl", [asking("What?", image=name)] * len(rows)))
    assert fingerprint(write(folder / "a.jsonl", rows)) == wanted
    assert fingerprint(write(folder / "elsewhere/a.jsonl", rows), image_folder=folder) == wanted
    stored = {
        "prompt": ["What?"],
        "response": ["A cat."],
        "image": [{"bytes": PICTURE.read_bytes(), "path": "gone.png"}],
    }
    table = datasets.Dataset.from_dict({key: column * len(rows) for key, column in stored.items()})
    table.cast_column("image", datasets.Image()).to_parquet(folder / "a.parquet")
    dataset = prepared(folder / "a.parquet", VISION_MODEL).train
    assert dataset.fingerprint == wanted
    assert dataset.tokens(0).images[0].path.read_bytes() == PICTURE.read_bytes()


def test_words_around_an_image_that_moves_to_the_front_stay_apart(folder):
    marked, clean = (asking(text) | {"image": "img/a b.png"} for text in ("Is<image>it?", "Is\nit?"))
    assert fingerprint(write(folder / "a.jsonl", [marked])) == fingerprint(write(folder / "b.jsonl", [clean]))


def test_a_marker_without_images_is_text(folder):
    ((ids, _),) = read(write(folder / "a.jsonl", [chat("<image>", "b")]), VISION_MODEL)
    ((shorter, _),) = read(write(folder / "b.jsonl", [chat("<", "b")]), VISION_MODEL)
    assert len(ids) > len(shorter)


def test_bad_images_are_named_together(folder):
    write(folder / "cut.png", PICTURE.read_bytes()[:2000])
    write(folder / "text.png", "not a picture")
    Image.new("1", (11_000, 11_000)).save(folder / "huge.png")
    bad = {
        "no image 'absent.png'": asking("a", image="absent.png"),
        "truncated": asking("a", image="cut.png"),
        "no known format": asking("a", image="text.png"),
        "over 120,000,000 pixels": asking("a", image="huge.png"),
        "2 images": asking("<image><image>a") | {"images": ["img/a b.png"] * 2},
        "2 <image> markers, and 1": asking("<image><image>a") | {"images": ["img/a b.png"]},
        "the row's image": asking("a", image="data:image/png;base64,AAAA"),
        "data URL": asking("a", image="data:image/png,abc"),
        "should be a path": asking("a", image=7),
    }
    lines = refusal(write(folder / "a.jsonl", list(bad.values())), VISION_MODEL).splitlines()[1:]
    assert [
        (f"a.jsonl:{n}: " in line, part in line) for n, (line, part) in enumerate(zip(lines, bad, strict=True), 1)
    ] == [(True, True)] * len(bad)
    assert "takes only text" in refusal(write(folder / "b.jsonl", [asking("a", image="img/a b.png")]))


def test_the_cache_notices_images_that_come_and_change(folder):
    path = write(folder / "a.jsonl", [asking("a", image="late.png")])
    assert "no image" in refusal(path, VISION_MODEL)
    shutil.copyfile(PICTURE, folder / "late.png")
    before = fingerprint(path)
    shutil.copyfile(PICTURE.with_name("1.png"), folder / "late.png")
    assert fingerprint(path) != before


def test_urls_are_fetched_only_when_asked_and_only_once(folder):
    pages = {"/a.png": b"<html>Try later</html>"}
    with serving(pages.get) as (url, asked):
        path = write(folder / "a.jsonl", [asking("a", image=f"{url}/a.png")] * 2)
        assert "data.fetch_images=true" in refusal(path, VISION_MODEL)
        assert asked == []
        assert "a.jsonl:2: cannot fetch" in refusal(path, VISION_MODEL, fetch_images="true")
        pages["/a.png"] = PICTURE.read_bytes()
        asked.clear()
        dataset = prepared(path, VISION_MODEL, fetch_images="true").train
        assert sequences(dataset) == read(path, VISION_MODEL, fetch_images="true", max_length=99)
        assert asked == ["/a.png"]
    assert dataset.tokens(1).images[0].path.read_bytes() == PICTURE.read_bytes()


def test_a_url_may_have_spaces_and_chinese_characters(folder):
    pages = {"/a%20b/%E7%8C%AB.png?q=%E7%8C%AB&r=1": PICTURE.read_bytes()}
    with serving(pages.get) as (url, asked):
        rows = [asking("a", image=url + name) for name in ("/a b/猫.png?q=猫&r=1", "/a%20b/猫.png?q=%E7%8C%AB&r=1")]
        dataset = prepared(write(folder / "a.jsonl", rows), VISION_MODEL, fetch_images="true").train
    assert asked == [*pages] * 2
    assert dataset.tokens(0).images[0].path.read_bytes() == PICTURE.read_bytes()


@pytest.mark.parametrize("opening", [b"HTTP/1.1 200 OK\r\n\r\n", b"HTTP/1.1 200 OK\r\nX-Slow: "])
def test_a_download_that_drips_has_a_deadline(folder, monkeypatch, opening):
    monkeypatch.setattr(images, "_DOWNLOAD_SECONDS", 0.2)
    done = threading.Event()

    def drip(server):
        with server.accept()[0] as connection, suppress(OSError):
            connection.sendall(opening)
            while not done.wait(0.02):
                connection.sendall(b"x")

    with socket.create_server(("127.0.0.1", 0)) as server:
        threading.Thread(target=drip, args=(server,), daemon=True).start()
        rows = [asking("a", image=f"http://127.0.0.1:{server.getsockname()[1]}/a.png")] * 2
        try:
            message = refusal(write(folder / "a.jsonl", rows), VISION_MODEL, fetch_images="true")
        finally:
            done.set()
    assert message.count("took over 0.2 seconds") == 2


def _palette():
    image = Image.new("P", (2, 2), 1)
    image.putpalette([0, 0, 0, 10, 200, 30])
    return image


@pytest.mark.parametrize(
    ("image", "kind", "options", "colour"),
    [
        (_palette(), "GIF", {}, (10, 200, 30)),
        (_palette(), "PNG", {"transparency": 1}, (255, 255, 255)),
        (Image.new("L", (2, 2), 77), "PNG", {}, (77, 77, 77)),
        (Image.new("LA", (2, 2), (0, 0)), "PNG", {}, (255, 255, 255)),
        (Image.new("RGBA", (2, 2), (255, 0, 0, 128)), "PNG", {}, (255, 127, 127)),
        (Image.fromarray(np.full((2, 2), 0x8000, dtype=np.uint16)), "PNG", {}, (128, 128, 128)),
        (Image.new("I;16B", (2, 2), 0x4040), "TIFF", {}, (64, 64, 64)),
        (Image.new("I", (2, 2), 200), "TIFF", {}, (200, 200, 200)),
        (Image.new("F", (2, 2), 0.2), "TIFF", {}, (51, 51, 51)),
        (Image.new("CMYK", (8, 8), (255, 0, 0, 0)), "JPEG", {}, (0, 255, 255)),
        (Image.new("RGB", (2, 2), (1, 2, 3)), "WEBP", {"lossless": True}, (1, 2, 3)),
    ],
)
def test_modes_open_as_a_viewer_shows_them(tmp_path, image, kind, options, colour):
    image.save(content := io.BytesIO(), kind, **options)
    assert open_image(write(tmp_path / "named.jpg", content.getvalue())).getpixel((0, 0)) == colour


def test_a_photo_is_turned_upright(tmp_path):
    image, rotation = Image.new("RGB", (4, 2)), Image.Exif()
    image.putpixel((0, 0), (255, 0, 0))
    rotation[0x0112] = 6
    image.save(tmp_path / "a.png", exif=rotation)
    upright = open_image(tmp_path / "a.png")
    assert (upright.size, upright.getpixel((1, 0))) == ((2, 4), (255, 0, 0))
