"""This module pairs a row with an image that none of its usual columns names.

In Hugging Face's `imagefolder` layout, the column `file_name` names it. A label file has the image's stem.
"""

from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from finetune.chat.messages import RowError
from finetune.config.paths import IMAGE_SUFFIXES
from finetune.config.schema import ReadOptions
from finetune.data.formats.columns import (
    CAPTIONS,
    column_for,
    is_captioned_image,
    is_file_column,
    normalize_name,
    usual_names,
    wanted_columns,
)
from finetune.data.formats.image_places import is_image_file
from finetune.data.formats.turns import image_list
from finetune.data.formats.values import is_absent
from finetune.errors import brief

_OTHER_MEDIA = (".wav", ".mp3", ".flac", ".ogg", ".m4a", ".mp4", ".avi", ".mov", ".mkv", ".webm")


class Surroundings(NamedTuple):
    """Holds what a file's name and its neighbours say about the images of its rows."""

    is_metadata: bool = False
    """Whether the file is the `metadata` of an image folder."""
    images: tuple[str, ...] = ()
    """The images that have the file's stem."""
    lacks_image: bool = False
    """Whether it has none, although the files around it do."""


def with_image(
    row: dict[str, Any], read_options: ReadOptions, surroundings: Surroundings, find_image: Callable[[Any], Path]
) -> tuple[dict[str, Any], ReadOptions]:
    """Return the row with its image under `images`, and the options that read its caption as the response.

    The row's keys must be normalized. A row that has no such image is returned as it is.
    """
    if is_captioned_image(row, read_options) and _has_image(row, read_options):
        return row, _with_caption(row, read_options)
    names = [name for name in row if "file_name" in name and is_file_column(name)]
    if not (names or surroundings.images) or "images" in read_options.columns or "images" in read_options.template:
        return row, read_options
    if any(not is_absent(row.get(name)) for name in usual_names("images")):
        return row, read_options
    named = {name: files for name in names if (files := _images_in(row[name], surroundings, find_image))}
    if not (images := [file for files in named.values() for file in files] or list(surroundings.images)):
        return row, read_options
    wanted = {*map(normalize_name, wanted_columns(read_options))}
    row = {name: value for name, value in row.items() if name not in named or name in wanted} | {"images": images}
    return row, _with_caption(row, read_options)


def _has_image(row: dict[str, Any], read_options: ReadOptions) -> bool:
    names = (column_for("images", read_options), *usual_names("images"))
    return any(image_list(row.get(name), "the row") for name in names)


def _with_caption(row: dict[str, Any], read_options: ReadOptions) -> ReadOptions:
    """Return the options that read the caption of a row with an image as its response, unless it has another."""

    def has(*fields: Any) -> bool:
        is_set = any(field in read_options.template or field in read_options.named_columns for field in fields)
        return is_set or any(name in row for field in fields for name in usual_names(field))

    if has("messages", "chosen"):
        return read_options
    captions = (normalize_name(read_options.named_columns.get("text", "text")), *CAPTIONS)
    if not has("response") and (caption := next((name for name in captions if name in row), None)):
        read_options = read_options.model_copy(update={"columns": read_options.columns | {"response": caption}})
    if not has("prompt", "input") and not ("text" in row and read_options.columns.get("response") != "text"):
        raise RowError(
            "it has an image, but no question. Give one for all rows, as in "
            "'data.template.prompt=Describe this image.' To leave the images out, set data.columns.images=null."
        )
    return read_options


def _images_in(value: Any, surroundings: Surroundings, find_image: Callable[[Any], Path]) -> list[Any]:
    """Return the images that a `file_name` names. Outside an image folder it may only tell where a text came from."""
    files = value if isinstance(value, list) else [value]
    if surroundings.is_metadata and any(str(file).lower().endswith(_OTHER_MEDIA) for file in files):
        raise RowError(
            f"it describes {brief(value)}, and only text and images can be trained on. "
            "To train on its text alone, set data.columns.images=null."
        )
    if not all(isinstance(file, str) for file in files):
        return []
    if not all(file.strip().lower().endswith(IMAGE_SUFFIXES) for file in files):
        return files if surroundings.is_metadata and all(is_image_file(file, find_image) for file in files) else []
    with suppress(RowError):
        return files if surroundings.is_metadata or all(map(find_image, files)) else []
    return []
