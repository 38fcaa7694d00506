"""The two ways in which GLM's vision models take an image.

In both, the prompt holds three ids for it, and the middle one stands for as many vectors as the image gives.
"""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import numpy as np
from PIL import Image

from finetune.chat.images import image_size, open_image
from finetune.chat.messages import UNLIMITED, RowError

_MEAN = np.array([0.48145466, 0.4578275, 0.40821073], dtype=np.float32)
_STD = np.array([0.26862954, 0.26130258, 0.27577711], dtype=np.float32)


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


@dataclass(frozen=True)
class SquareImages:
    """glm-4v-9b: every image is resized to one square, and all its vectors share one position."""

    token: int
    size: int
    side: int
    """Vectors along each edge."""
    most = axes = margin = 1

    def vectors(self, path: Path) -> int:
        return self.side**2

    def pixels(self, path: Path | None) -> Pixels:
        values: np.ndarray = np.zeros((self.size, self.size, 3), dtype=np.float32)
        if path:
            image = open_image(path).resize((self.size, self.size), Image.Resampling.BICUBIC)
            values = (np.asarray(image, dtype=np.float32) / 255 - _MEAN) / _STD
        return Pixels(values.transpose(2, 0, 1)[None], (1, self.side, self.side), np.zeros((1, self.side**2), int))


@dataclass(frozen=True)
class GridImages:
    """GLM-4.1V and later: an image keeps its shape, and a vector's position is its time, row and column."""

    token: int
    processor: Any
    """transformers' image processor."""
    most, axes, margin = UNLIMITED, 3, 0

    def vectors(self, path: Path) -> int:
        width, height = image_size(path)
        try:
            return self.processor.get_number_of_image_patches(height, width, {}) // self.processor.merge_size**2
        except ValueError as error:
            raise RowError(
                f"the model cannot take an image of {width} x {height} pixels ({error}). Crop it."
            ) from error

    def pixels(self, path: Path | None) -> Pixels:
        merge = self.processor.merge_size
        image = open_image(path) if path else Image.new("RGB", (merge * self.processor.patch_size,) * 2)
        found = self.processor(images=[image], return_tensors="np", **({} if path else {"do_resize": False}))
        time, rows, columns = found["image_grid_thw"][0].tolist()
        positions = np.indices((time, rows // merge, columns // merge)).reshape(3, -1)
        return Pixels(found["pixel_values"], (time, rows, columns), positions)
