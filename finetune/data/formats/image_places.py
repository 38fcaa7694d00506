"""This module places a row's images: at `<image>` markers, at tags around a path, or in the first question."""

import re
from collections.abc import Callable
from itertools import accumulate
from pathlib import Path
from typing import Any

from finetune.chat.images import image_size
from finetune.chat.messages import RowError
from finetune.data.formats.turns import Turn
from finetune.data.formats.unread import IMAGE_NAME

FindImage = Callable[[Any], Path]
IMAGE_ROLES = ("user", "observation")
"""The roles whose turns may hold an image."""

# Beside the plain marker, these are the ones of MiniCPM-V, MiniGPT-4, Qwen2-VL and GLM.
_MARKERS = (
    r"\(<image>\./</image>\)|<image>(?:(?:\./)?</image>)?|<Img><ImageHere></Img>|<ImageHere>"
    r"|<\|vision_start\|><\|image_pad\|><\|vision_end\|>|<\|begin_of_image\|><\|image\|><\|end_of_image\|>"
)
# LLaVA's data puts a line break between the marker and the text.
_MARKER = re.compile(rf"\n(?:{_MARKERS})\Z|(?:{_MARKERS})\n?")
TAGGED_PATH = re.compile(
    r"(?:<((?:img|image|picture|pic|photo)(?:_?(?:path|url|file|\d+))?)>|\[(img|image)\]"
    r"|<\|(?:vision_start|begin_of_image|(?:img|image)(?:_start)?)\|>)\n?(?P<path>(?(2)[^\[\n]+|[^<>\n]+))\n?"
    r"(?(1)</\1>|(?(2)\[/\2\]|<\|(?:vision_end|end_of_image|/?(?:img|image)(?:_end)?)\|>))\n?",
    re.IGNORECASE,
)
"""This finds a path between the tags of another toolkit, such as Qwen-VL's `<img>cat.jpg</img>`."""
_URL_TAG = re.compile(r"<(?:img|image)(?:_path)?>|<\|", re.IGNORECASE)
_BLANK = re.compile(r"\s*+")
_LINK = re.compile(
    r"""(?:<img src=["']|!\[[^\[\]\n]*\]\()(?P<path>[^<>"'()\n]+)(?:["'][^<>\n]*>|\))\n?""", re.IGNORECASE
)


def is_image_file(name: str, find_image: FindImage) -> bool:
    """Return whether `name` is the path of an image. A damaged one counts, so that it is refused later."""
    if name.lower().startswith(("http:", "https:")):
        return False
    try:
        path = find_image(name)
        return bool(IMAGE_NAME.search(name) or image_size(path))
    except RowError:
        return False


def place_images(turns: list[Turn], listed: list[Any], find_image: FindImage, *, reads_tags: bool) -> None:
    """Attach the images that the turns name in tags, and those `listed` beside the turns.

    A listed image goes to its `<image>` marker, or else to the first question. In a row without images, `<image>` is
    ordinary text. Without `reads_tags`, so is a path in tags.
    """
    for turn in turns:
        if not reads_tags or ("<" not in turn.content and "[" not in turn.content) or turn.role not in IMAGE_ROLES:
            continue
        if turn.role == "user" and not (listed or turn.images):
            _attach_link(turn, find_image)
        if _attach_tagged_paths(turn, find_image) and listed and _MARKER.search(turn.content):
            raise RowError("a turn has both an <image> marker and a path in tags. Name all its images in one way.")
    if not listed and not any(turn.images for turn in turns):
        return
    for turn in (turn for turn in turns if turn.role in IMAGE_ROLES):
        *before, _ = texts = _MARKER.split(turn.content)
        if before and len(turn.images) in ((0, len(before)) if listed else (len(before),)):
            own = [image for image, _ in turn.images] or [None] * len(before)
            turn.content, turn.images = "".join(texts), list(zip(own, accumulate(map(len, before)), strict=True))
    places = sum(image is None for turn in turns for image, _ in turn.images)
    question = next((turn for turn in turns if turn.role == "user"), None)
    if not places and question:
        # The list may only repeat what the turns hold.
        own = [image for turn in turns for image, _ in turn.images]
        question.images[:0] = [(image, 0) for image in listed if listed != own]
    elif not question:
        raise RowError('it has an image, but no question. Add a user turn, such as "<image>Describe this."')
    elif places != len(listed):
        raise RowError(f"it has {places} <image> markers, and {len(listed)} images in its list. Give each image one.")
    else:
        remaining = iter(listed)
        for turn in turns:
            turn.images = [(next(remaining) if image is None else image, offset) for image, offset in turn.images]


def _attach_link(turn: Turn, find_image: FindImage) -> None:
    """Attach a file that HTML or Markdown shows before or after the question. Elsewhere, a link is quoted code."""
    links, lead = list(_LINK.finditer(turn.content)), 0
    for link in links:
        if _BLANK.fullmatch(turn.content, lead, link.start()):
            lead = link.end()
    for link in reversed(links):
        is_at_an_end = link.end() <= lead or _BLANK.fullmatch(turn.content, link.end())
        if is_at_an_end and is_image_file(link["path"], find_image):
            before, after = turn.content[: link.start()], turn.content[link.end() :]
            moved = [(image, offset - len(link[0])) for image, offset in turn.images]
            turn.content, turn.images = before + after, [(link["path"], link.start()), *moved]


def _attach_tagged_paths(turn: Turn, find_image: FindImage) -> bool:
    """Replace each tagged URL, or path of an image, by that image. Return whether there was one."""
    count = len(turn.images)
    # Going backwards keeps the positions of the earlier tags valid.
    for tag in reversed(list(TAGGED_PATH.finditer(turn.content))):
        name = tag["path"].strip()
        # In a tool's result, a URL in tags is far more often a part of some XML, such as a feed's logo.
        # So is one in a tag that no toolkit writes.
        takes_url = turn.role == "user" and _URL_TAG.match(tag[0])
        schemes = ("data:image/", "http://", "https://") if takes_url else ("data:image/",)
        if name.lower().startswith(schemes) or is_image_file(name, find_image):
            before = [(image, offset) for image, offset in turn.images if offset <= tag.start()]
            after = [(image, max(offset - len(tag[0]), tag.start())) for image, offset in turn.images[len(before) :]]
            turn.images = [*before, (name, tag.start()), *after]
            turn.content = turn.content[: tag.start()] + turn.content[tag.end() :]
    return len(turn.images) > count
