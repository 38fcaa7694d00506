"""The image preprocessing of GLM-4.1V and the vision models after it."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from finetune.chat.images import Pixels, image_size, open_image
from finetune.chat.messages import UNLIMITED, RowError


@dataclass(frozen=True)
class GridImages:
    """GLM-4.1V and later: an image keeps its shape, and a vector's position is its time, row and column."""

    token: int
    image_processor: Any
    """transformers' image processor."""
    most, axes, margin = UNLIMITED, 3, 0

    def vectors(self, path: Path) -> int:
        width, height = image_size(path)
        try:
            return (
                self.image_processor.get_number_of_image_patches(height, width, {})
                // self.image_processor.merge_size**2
            )
        except ValueError as error:
            raise RowError(
                f"the model cannot take an image of {width} x {height} pixels ({error}). Crop it."
            ) from error

    def pixels(self, path: Path | None) -> Pixels:
        merge = self.image_processor.merge_size
        image = open_image(path) if path else Image.new("RGB", (merge * self.image_processor.patch_size,) * 2)
        found = self.image_processor(images=[image], return_tensors="np", **({} if path else {"do_resize": False}))
        time, rows, columns = found["image_grid_thw"][0].tolist()
        positions = np.indices((time, rows // merge, columns // merge)).reshape(3, -1)
        return Pixels(found["pixel_values"], (time, rows, columns), positions)
