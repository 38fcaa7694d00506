"""From an image file to the pixels, and the places in a sequence, that glm-4v-9b expects."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from finetune.chat.messages import RowError

_MEAN = np.array([0.48145466, 0.4578275, 0.40821073], dtype=np.float32)
_STD = np.array([0.26862954, 0.26130258, 0.27577711], dtype=np.float32)
PLACEHOLDER_IDS = 3


def open_image(path: Path) -> Image.Image:
    """The picture as a viewer shows it: upright, in 8-bit RGB, and on white where it is transparent."""
    try:
        with Image.open(path) as stored:
            image = ImageOps.exif_transpose(stored)
            if image.mode.startswith("I"):
                # Pillow's own conversion clips 16-bit values instead of scaling them.
                image = Image.fromarray((np.asarray(image).clip(0, 65535) >> 8).astype(np.uint8))
            if image.has_transparency_data:
                image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
            return image.convert("RGB")
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise RowError(f"cannot read the image {str(path)!r}: {error}. Replace it, or remove the row.") from error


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
