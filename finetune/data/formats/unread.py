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

VERDICTS = ("label", "kto_tag", "kto_label", "desirable", "is_desirable", "thumbs_up", "is_good")
"""These keys say whether a reply is desirable."""
_BAD = ("false", "[false]", "0", "0.0", "-1", "-1.0", "bad", "undesirable", "rejected", "thumbs_down")
# These keys and words are as often a class, which the reply is meant to give.
_POSSIBLE_VERDICTS = ("labels", "标签", "is_correct", "correct", "chosen", "is_chosen", "preferred", "is_preferred")
_POSSIBLY_BAD = ("no", "wrong", "incorrect", "否")
_WEIGHT_KEY = re.compile(r"(?:(?:sample|example|instance|row|loss)_?)?weights?|loss_?(?:scale|mask)s?")
# This matches `key=value` where that switches the loss off.
_NO_LOSS = re.compile(
    r"(?:trainable|learn|(?:train|use|with|has|compute|calculate|calc)_loss|\w+_loss_mask)=false"
    r"|(?:trainable|learn|\w+_loss_mask|(?:sample|example|turn|message)_weight)=0(?:\.0)?"
    r"|(?:mask|masked|ignore|(?:ignore|no|mask|skip)_loss)=true"
)
_MEDIA_KEY = re.compile(r"(?:video|audio)s?(?:_(?:path|file|url)s?)?")
_MEDIA_NAME = re.compile(r"\.(?:wav|mp3|flac|ogg|m4a|mp4|avi|mov|mkv|webm)\b", re.IGNORECASE)
_NEUTRAL_WEIGHT = re.compile(r"1([.,]0*)?|100%|true|default")
_NUMBER = re.compile(r"[-+]?[\d.,]+(e[-+]?\d+|%)?|false")
_BOX_KEY = re.compile(r"objects|x_?min|(?:(?:gt_)?box|(?:\w+_)?(?:bbox|bndbox|bounding_box))(?:es)?(?:_2d)?")
# A PNG, JPEG, GIF or WebP file begins so in Base64.
_BASE64_IMAGE = re.compile(r"data:image/|(?:iVBORw0KGgo|/9j/|R0lGOD|UklGR)[A-Za-z0-9+/]{40}")
_IMAGE_KEY = re.compile(r"(?:\A|_)(?:image|img|picture|pic|photo|screenshot)s?(?![a-z])|图片|图像")
_BARE_IMAGE_KEYS = ("img", "imgs", "img_url", "image_urls", "picture", "photo", "screenshot", "图片", "图像")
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
        if key not in VERDICTS and key not in _POSSIBLE_VERDICTS:
            continue
        if key in VERDICTS and _spelling(value) in _BAD:
            is_bad = _spelling(value) != _spelling(reply)
        else:
            is_bad = not may_be_class and _is_possibly_bad(key, _spelling(value), reply)
        if is_bad:
            raise bad_verdict(key, value, place)


def bad_verdict(key: str, value: Any, place: str = "it") -> RowError:
    """Return the error for a reply that is marked as bad, under an objective that would teach it."""
    return RowError(
        f'{place} is marked as a bad answer ("{key}" is {brief(value)}), which supervised tuning would teach. '
        "To learn from good and bad replies, set train.objective=kto. To keep only the good "
        f'replies, remove these rows or set data.on_error=skip. If "{key}" means something else, rename it.'
    )


def _is_possibly_bad(key: str, spelling: str, reply: str) -> bool:
    """Return whether a key or a word that may be a class is a verdict. A reply that says the same gives the class."""
    is_negative = spelling in ("false", "[false]") or (key in VERDICTS and spelling in _POSSIBLY_BAD)
    return is_negative and not re.search(r"(?i)\b(?:no|not|false|wrong|incorrect)\b|\A\s*0\s*\Z|[否不错]", reply)


def refuse_loss_switch(unread: Mapping[str, Any], place: str = "it") -> None:
    """Refuse a key that asks for no loss, under a name or in a place where it is not read."""
    for key, value in unread.items():
        if isinstance(value, str | int | float) and _NO_LOSS.fullmatch(f"{key}={_spelling(value)}"):
            raise RowError(
                f'{place} has "{key}": {brief(value)}, but would get loss all the same. To mask a reply, give its turn '
                f'"weight": 0. If "{key}" means something else, rename it.'
            )


def refuse_media(unread: Mapping[str, Any], place: str = "it") -> None:
    """Refuse a video or a recording that the text is about."""
    for key, value in unread.items():
        if _MEDIA_KEY.fullmatch(key) and _MEDIA_NAME.search(str(value)):
            raise RowError(
                f'{place} has "{key}", and only text and images can be trained on. Remove the row. '
                f'If the text is complete without it, remove "{key}".'
            )


def refuse_row_weight(unread: Mapping[str, Any]) -> None:
    """Refuse a weight on a whole row, unless it is 1. A plain `weight` that is no number, such as `2 kg`, is none."""
    for key, value in unread.items():
        if key != "loss" and not _WEIGHT_KEY.fullmatch(key):
            continue
        spellings = [_spelling(each) for each in (value if isinstance(value, list) else [value])]
        if key == "loss":
            is_weight = "false" in spellings
        else:
            is_weight = key not in ("weight", "weights") or all(map(_NUMBER.fullmatch, spellings))
        if is_weight and not all(map(_NEUTRAL_WEIGHT.fullmatch, spellings)):
            raise RowError(
                f'its "{key}" is {brief(value)}, but all rows of a source weigh the same. Put such rows into a source '
                f'with a weight of its own, or mask a reply with "weight": 0 on its turn. If "{key}" means something '
                "else, rename it."
            )


def refuse_boxes(unread: Mapping[str, Any], place: str = "it") -> None:
    """Refuse boxes that no text refers to."""
    for key, value in unread.items():
        # COCO lists an image's boxes under `annotations`.
        first = value[0] if isinstance(value, list) and value else value
        named = {key: value} | (first if isinstance(first, dict) and key.startswith("annotation") else {})
        if any(_BOX_KEY.fullmatch(name) and re.search(r"\d", str(boxes)) for name, boxes in named.items()):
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
        if _BASE64_IMAGE.match(first) or (key in _BARE_IMAGE_KEYS and first.startswith(("http://", "https://"))):
            return key
        # A table's cell holds a list as JSON or Python writes it.
        name = first.strip("[]\"' ")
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
