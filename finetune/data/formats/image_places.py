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

# LLaVA's data puts a line break between the marker and the text.
_MARKER = re.compile(r"\n<image>\Z|<image>\n?")
TAGGED_PATH = re.compile(
    r"(?:<(img|image|img_path|image_path)>|<\|(?:vision_start|begin_of_image)\|>)(?P<path>[^<>\n]+)"
    r"(?(1)</\1>|<\|(?:vision_end|end_of_image)\|>)\n?",
    re.IGNORECASE,
)
"""This finds a path between the tags of another toolkit, such as Qwen-VL's `<img>cat.jpg</img>`."""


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
        if not reads_tags or "<" not in turn.content or turn.role not in IMAGE_ROLES:
            continue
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


def _attach_tagged_paths(turn: Turn, find_image: FindImage) -> bool:
    """Replace each tagged URL, or path of an image, by that image. Return whether there was one."""
    count = len(turn.images)
    # Going backwards keeps the positions of the earlier tags valid.
    for tag in reversed(list(TAGGED_PATH.finditer(turn.content))):
        name = tag["path"].strip()
        # In a tool's result, a URL in tags is far more often a part of some XML, such as a feed's logo.
        schemes = ("data:image/", "http://", "https://") if turn.role == "user" else ("data:image/",)
        if name.lower().startswith(schemes) or is_image_file(name, find_image):
            before = [(image, offset) for image, offset in turn.images if offset <= tag.start()]
            after = [(image, max(offset - len(tag[0]), tag.start())) for image, offset in turn.images[len(before) :]]
            turn.images = [*before, (name, tag.start()), *after]
            turn.content = turn.content[: tag.start()] + turn.content[tag.end() :]
    return len(turn.images) > count
