"""Opening image files, and the interface of a family's image preprocessing."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple, Protocol

import numpy as np
from PIL import ExifTags, Image, ImageOps

from finetune.chat.messages import RowError


class Pixels(NamedTuple):
    values: np.ndarray
    """Those of several images are joined along the first axis."""
    grid: tuple[int, int, int]
    """Patches in time, height and width."""
    positions: np.ndarray
    """[axes, vectors], counted from where the middle id stands."""


class ImageInput(Protocol):
    @property
    def token(self) -> int:
        """The middle id."""

    @property
    def most(self) -> int:
        """Images in a conversation."""

    @property
    def axes(self) -> int:
        """Numbers in a position."""

    @property
    def margin(self) -> int:
        """1 if the tower also gives the vectors of the two outer ids."""

    def vectors(self, path: Path) -> int: ...

    def pixels(self, path: Path | None) -> Pixels:
        """None gives the cheapest blank image."""


MAX_PIXELS = 120_000_000
_QUARTER_TURNS = (5, 6, 7, 8)


def open_image(path: Path, name: str | None = None) -> Image.Image:
    """Upright, in 8-bit RGB, and on white where it is transparent. `name` is what an error calls it."""
    with _opened(path, name) as stored:
        ImageOps.exif_transpose(stored, in_place=True)
        image = _in_8_bits(stored) if stored.mode.startswith(("I", "F")) else stored
        if not image.has_transparency_data:
            return image.convert("RGB")
        image, page = image.convert("RGBA"), Image.new("RGB", image.size, "white")
        page.paste(image, mask=image)
        return page


def image_size(path: Path) -> tuple[int, int]:
    """The width and height that `open_image` gives."""
    with _opened(path) as stored:
        # Pillow turns a TIFF by itself when it loads it, and then removes the tag.
        if stored.format == "TIFF":
            stored.load()
        is_turned = stored.getexif().get(ExifTags.Base.Orientation) in _QUARTER_TURNS
        return (stored.height, stored.width) if is_turned else stored.size


@contextmanager
def _opened(path: Path, name: str | None = None) -> Iterator[Image.Image]:
    name = name or f"the image {str(path)!r}"
    try:
        with (
            warnings.catch_warnings(action="ignore", category=Image.DecompressionBombWarning),
            Image.open(path) as stored,
        ):
            # So far only the header has been read.
            if stored.width * stored.height > MAX_PIXELS:
                raise Image.DecompressionBombError
            yield stored
    except Image.DecompressionBombError as error:
        raise RowError(f"{name} has over {MAX_PIXELS:,} pixels. Scale it down.") from error
    except Exception as error:
        # Pillow's decoders fail on a damaged file with every type from struct.error to KeyError.
        reason = "it is in no known format" if isinstance(error, Image.UnidentifiedImageError) else error
        raise RowError(f"cannot read {name}: {reason}. Replace it, or remove the row.") from error


def _in_8_bits(image: Image.Image) -> Image.Image:
    """Pillow's own conversion clips deep values instead of scaling them. 32-bit files do not state their range."""
    values = np.nan_to_num(np.asarray(image))
    if image.mode.startswith("I;16") or values.max() > 255:
        values = values // 256
    elif image.mode == "F" and values.max() <= 1:
        values = values * 255
    return Image.fromarray(values.clip(0, 255).astype(np.uint8))
