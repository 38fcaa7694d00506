"""This module refuses a row or a message whose unread keys would change what should be learnt.

Most keys that are not read, such as `source` or `date`, only get a note. A verdict on the reply, a weight, an image or
boxes must not be passed over like that, because the run would then teach something that the data does not say.
"""

import filecmp
import re
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from finetune.chat.messages import RowError
from finetune.errors import brief

IMAGE_NAME = re.compile(r"\.(?:png|jpe?g|jfif|webp|gif|bmp|tiff?|avif|heic)(?:\?\S*)?\Z", re.IGNORECASE)
"""This finds the ending of an image's file name or URL."""

_VERDICTS = ("label", "kto_tag", "kto_label", "desirable", "is_desirable", "thumbs_up", "is_good")
_BAD = ("false", "0", "0.0", "-1", "-1.0", "bad", "undesirable", "rejected", "thumbs_down")
_WEIGHTS = ("weight", "sample_weight", "loss_weight", "loss_scale", "loss_mask")
_NEUTRAL_WEIGHT = re.compile(r"1(\.0*)?|true|default")
_NUMBER = re.compile(r"[-+]?[\d.]+(e[-+]?\d+)?|false")
_BOXES = ("objects", "bbox", "bboxes", "box", "boxes", "bounding_box", "bounding_boxes")
_IMAGE_KEY = re.compile(r"(?:\A|_)(?:image|img|picture|pic|photo|screenshot)s?(?![a-z])|图片|图像")
# Beside its image, a row often has the name or the address that the image came from. A numbered key is another image.
_ORIGIN_KEY = re.compile(r"\D*(?:name|id|url|uri|link|path|file|source|src|orig|名|链接)\D*")


def _spelling(value: Any) -> str:
    return str(value).strip().lower()


def refuse_bad_verdict(unread: Mapping[str, Any], reply: str, place: str = "it", *, may_be_class: bool = False) -> None:
    """Refuse a reply that is marked as bad. A label that only repeats the `reply` is a class, and no verdict.

    With `may_be_class`, so is a `label` that is a number, as in a table with the columns `label` and `label_text`.
    """
    for key, value in unread.items():
        if may_be_class and key == "label" and _spelling(value).lstrip("-")[:1].isdigit():
            continue
        if key in _VERDICTS and _spelling(value) in _BAD and _spelling(value) != _spelling(reply):
            raise RowError(
                f'{place} is marked as a bad answer ("{key}" is {brief(value)}), which supervised tuning would teach. '
                "Such rows are for KTO-style training (kto), which this release does not have. To keep only the good "
                f'replies, remove these rows or set data.on_error=skip. If "{key}" means something else, rename it.'
            )


def refuse_row_weight(unread: Mapping[str, Any]) -> None:
    """Refuse a weight on a whole row, unless it is 1. A plain `weight` that is no number, such as `2 kg`, is none."""
    for key, value in unread.items():
        if key not in _WEIGHTS and key != "loss":
            continue
        spelling = _spelling(value)
        is_weight = spelling == "false" if key == "loss" else key != "weight" or _NUMBER.fullmatch(spelling)
        if is_weight and not _NEUTRAL_WEIGHT.fullmatch(spelling):
            raise RowError(
                f'its "{key}" is {brief(value)}, but all rows of a source weigh the same. Put such rows into a source '
                f'with a weight of its own, or mask a reply with "weight": 0 on its turn. If "{key}" means something '
                "else, rename it."
            )


def refuse_boxes(unread: Mapping[str, Any], place: str = "it") -> None:
    """Refuse boxes that no text refers to."""
    for key, value in unread.items():
        if key in _BOXES and re.search(r"\d", str(value)):
            raise RowError(
                f'{place} has boxes in "{key}", which would not be learnt. Write <bbox> where each belongs, and give '
                f'the row "objects": {{"bbox": [[x1, y1, x2, y2]]}}. If the text needs no boxes, remove "{key}".'
            )


def unread_image(unread: Mapping[str, Any], is_image_file: Callable[[str], bool] = lambda _name: False) -> str | None:
    """Return a key that holds an image: embedded, named as one under a key such as `photo`, or found on the disk."""
    for key, value in unread.items():
        first = _source(value[0] if isinstance(value, list) and value else value)
        if isinstance(first, bytes) and (_IMAGE_KEY.search(key) or first.startswith((b"\x89PNG", b"\xff\xd8\xff"))):
            return key
        if not isinstance(first, str):
            continue
        if first.startswith("data:image/"):
            return key
        # A table's cell holds a list as JSON text.
        name = first.strip('[]" ')
        if IMAGE_NAME.search(name[-200:]) and (_IMAGE_KEY.search(key) or is_image_file(name)):
            return key
    return None


def is_other_image(key: str, image: Any, used: Collection[Path], find_image: Callable[[Any], Path]) -> bool:
    """Return whether an image under an unread key is neither one of those `used`, nor only says where one came from."""
    source = _source(image)
    name = source.strip() if isinstance(source, str) else ""
    if not name.lower().startswith(("http:", "https:")):
        with suppress(RowError):
            path = find_image(source)
            return not any(path == other or filecmp.cmp(path, other, shallow=False) for other in used)
    return not _ORIGIN_KEY.fullmatch(key) and re.split(r"[/\\]", name)[-1] not in (path.name for path in used)


def is_second_image(key: str, value: Any, used: list[Any]) -> bool:
    """Return whether a message's unread key holds an image besides those `used`, which are as the row gives them."""
    if not unread_image({key: value}) or (isinstance(_source(value), str) and _ORIGIN_KEY.fullmatch(key)):
        return False
    return any(image not in used for image in (value if isinstance(value, list) else [value]))


def _source(image: Any) -> Any:
    """Return the bytes, the path or the URL of an image, which may be given in an object."""
    return image.get("bytes") or image.get("path") or image.get("url") if isinstance(image, dict) else image
