"""From an image file to the pixels, and the places in a sequence, that glm-4v-9b expects."""

import warnings
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from finetune.chat.messages import RowError

_MEAN = np.array([0.48145466, 0.4578275, 0.40821073], dtype=np.float32)
_STD = np.array([0.26862954, 0.26130258, 0.27577711], dtype=np.float32)
PLACEHOLDER_IDS = 3
MOST_PIXELS = 120_000_000


def open_image(path: Path, name: str | None = None) -> Image.Image:
    """The picture as a viewer shows it: upright, in 8-bit RGB, and on white where it is transparent."""
    name = name or f"the image {str(path)!r}"
    try:
        with (
            warnings.catch_warnings(action="ignore", category=Image.DecompressionBombWarning),
            Image.open(path) as stored,
        ):
            # So far only the header has been read.
            if stored.width * stored.height > MOST_PIXELS:
                raise Image.DecompressionBombError
            ImageOps.exif_transpose(stored, in_place=True)
            image = _in_8_bits(stored) if stored.mode.startswith(("I", "F")) else stored
            if not image.has_transparency_data:
                return image.convert("RGB")
            image, page = image.convert("RGBA"), Image.new("RGB", image.size, "white")
            page.paste(image, mask=image)
            return page
    except Image.DecompressionBombError as error:
        raise RowError(f"{name} has over {MOST_PIXELS:,} pixels. Scale it down.") from error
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


@dataclass(frozen=True)
class ImageInput:
    """Every image is resized to one square, and becomes `patches` vectors between an opening and a closing one."""

    size: int
    patches: int

    @property
    def vectors(self) -> int:
        return self.patches + 2

    @property
    def added_tokens(self) -> int:
        """How much longer a sequence gets when the vectors replace the placeholder ids."""
        return self.vectors - PLACEHOLDER_IDS

    def pixels(self, path: Path) -> np.ndarray:
        """Normalised float32 values, [3, size, size]."""
        image = open_image(path).resize((self.size, self.size), Image.Resampling.BICUBIC)
        return ((np.asarray(image, dtype=np.float32) / 255 - _MEAN) / _STD).transpose(2, 0, 1)

    def origins(self, length: int, image_at: int) -> np.ndarray:
        """For each place in the expanded sequence, the index that it had before.

        This is its position too: all the patches share the position of the middle placeholder.
        """
        repeats = np.ones(length, dtype=np.int64)
        repeats[image_at + 1] = self.patches
        return np.repeat(np.arange(length), repeats)
