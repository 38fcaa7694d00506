"""This module fills the `<ref-object>` and `<bbox>` placeholders of a row from its `objects`, as ms-swift writes them.

A box becomes `[[x1,y1,x2,y2]]`, in thousandths of its image's width and height, which is how GLM writes boxes.
"""

import re
from collections.abc import Iterator
from dataclasses import replace
from itertools import accumulate, pairwise
from pathlib import Path
from typing import Any, NamedTuple

from finetune.chat.images import image_size
from finetune.chat.messages import Attachment, Message, RowError
from finetune.data.formats.values import as_list, as_structure, as_text, is_absent
from finetune.errors import brief

_REF, _BOX = "<ref-object>", "<bbox>"
_PLACEHOLDER = re.compile(f"{_REF}|{_BOX}")
# What a whole side of the image measures under each `bbox_type`. Under `real`, coordinates are pixels.
_SCALES = {"real": None, "norm1": 1, "norm1000": 1000}
_LAYOUT_KEYS = ("bbox_format", "box_format", "bbox_mode", "format")
_EXAMPLE = '"objects": {"ref": ["a cat"], "bbox": [[x1, y1, x2, y2]]}'


class _Box(NamedTuple):
    """Holds a box as the row gives it, with its `bbox_type` and the index of its image."""

    coordinates: Any
    kind: Any
    image: Any


def has_placeholders(messages: list[Message]) -> bool:
    """Return whether a message has a placeholder. `<bbox>...</bbox>` is a pair of tags, and ordinary text."""
    texts = (message.content for message in messages)
    return any(_REF in text or (_BOX in text and "</bbox>" not in text) for text in texts)


def fill_placeholders(messages: list[Message], objects: Any, *, is_whole: bool) -> list[Message]:
    """Replace the placeholders, in order, by the names and the boxes in `objects`.

    Each must be used once. Only a row that may lack its reply, which `is_whole` denies, may have some left over.
    """
    if is_absent(objects):
        raise RowError(f"it has a {_REF} or {_BOX} placeholder, but nothing to fill it with. Add {_EXAMPLE}.")
    names, boxes = _read_objects(objects)
    images = [image.path for message in messages for image in message.images]
    values = {_REF: names, _BOX: [_write_box(box, images) for box in boxes]}
    for placeholder, given in values.items():
        count = sum(message.content.count(placeholder) for message in messages)
        # A row may name its objects in its own words, and so use none of the names.
        if count > len(given) or (is_whole and count < len(given) and (count or placeholder == _BOX)):
            raise RowError(f'it has {count} {placeholder} placeholders, and {len(given)} in "objects". Give each one.')
    remaining = {placeholder: iter(given) for placeholder, given in values.items()}
    return [_fill(message, remaining) for message in messages]


def _fill(message: Message, remaining: dict[str, Iterator[str]]) -> Message:
    """Fill one message, and keep each image between the same words."""
    bounds = pairwise([0, *(image.offset for image in message.images), len(message.content)])
    texts = [_PLACEHOLDER.sub(lambda found: next(remaining[found[0]]), message.content[a:b]) for a, b in bounds]
    offsets = accumulate(map(len, texts[:-1]))
    images = [Attachment(image.path, offset) for image, offset in zip(message.images, offsets, strict=True)]
    return replace(message, content="".join(texts), images=images)


def _read_objects(objects: Any) -> tuple[list[str], list[_Box]]:
    """Read an object of lists, or the list of `{"caption": ..., "bbox": ...}` that earlier ms-swift wrote."""
    objects = as_structure(objects, '"objects"')
    for each in objects if isinstance(objects, list) else [objects]:
        for key in _LAYOUT_KEYS if isinstance(each, dict) else ():
            if "wh" in str(each.get(key)).lower():
                raise RowError(f'"{key}" is {brief(each[key])}. Give two corners, [x1, y1, x2, y2], and remove it.')
    if isinstance(objects, list) and all(isinstance(each, dict) for each in objects):
        names = [each.get("caption") or each.get("ref") for each in objects]
        boxes = [_Box(each.get("bbox"), each.get("bbox_type"), each.get("image")) for each in objects]
    elif isinstance(objects, dict):
        names = [objects["ref"]] if isinstance(objects.get("ref"), str) else as_list(objects.get("ref"), '"ref"')
        listed = as_list(objects.get("bbox"), '"bbox"')
        listed = [listed] if listed and not isinstance(listed[0], list) else listed
        indices = as_list(objects.get("image_id"), '"image_id"') or [0] * len(listed)
        if len(indices) != len(listed):
            raise RowError(f'"objects" has {len(listed)} boxes, and {len(indices)} in "image_id". Give each box one.')
        boxes = [_Box(box, objects.get("bbox_type"), index) for box, index in zip(listed, indices, strict=True)]
    else:
        raise RowError(f'"objects" is {brief(objects)}. Write it as {_EXAMPLE}.')
    return [as_text(name, 'a name in "objects"') for name in names if not is_absent(name)], boxes


def _write_box(box: _Box, images: list[Path]) -> str:
    """Return a box, or a point of two coordinates, in thousandths of its image."""
    numbers, index, kind = box.coordinates, box.image or 0, str(box.kind or "real").lower().replace("_", "")
    if not (isinstance(numbers, list) and len(numbers) in (2, 4) and all(isinstance(n, int | float) for n in numbers)):
        raise RowError(f'"objects" has the box {brief(numbers)}. It should be four numbers: [x1, y1, x2, y2].')
    if kind not in _SCALES:
        raise RowError(f'"bbox_type" is {brief(box.kind)}. Use real for pixels, norm1 or norm1000.')
    if not isinstance(index, int) or not 0 <= index < len(images):
        raise RowError(f'a box is in image {brief(index)}, counted from 0, of {len(images)}. Check "images".')
    if not box.kind and max(numbers) <= 1 and any(number % 1 for number in numbers):
        raise RowError(
            f'the box {brief(numbers)} is read as pixels, and lies within one. Add "bbox_type": "norm1" to "objects".'
        )
    scale = _SCALES[kind]
    width, height = (scale, scale) if scale else image_size(images[index])
    sides = list(zip(numbers, (width, height) * 2, strict=False))
    # Annotation tools often overshoot an edge by a fraction of a pixel.
    slack = 0 if scale else 1
    is_inside = all(-slack <= number <= side + slack for number, side in sides)
    if not is_inside or any(low > high for low, high in zip(numbers[:2], numbers[2:], strict=False)):
        raise RowError(
            f"the box {brief(numbers)} is not [x1, y1, x2, y2] within {width} x {height}. "
            'Give two corners, and set "bbox_type" in "objects" to norm1 or norm1000 if they are not pixels.'
        )
    return f"[[{','.join(str(min(max(round(number / side * 1000), 0), 1000)) for number, side in sides)}]]"
