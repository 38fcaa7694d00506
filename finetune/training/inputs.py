"""A step's batches, taken through the frozen parts that are outside the engine."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial

import torch
import xxhash

from finetune.data.batches import Batch
from finetune.data.cache import cache_folder
from finetune.data.feed import Feed, StepData, ahead
from finetune.models.outside import HostEmbedding, StreamedTower
from finetune.storage.digests import json_digest
from finetune.storage.tensor_cache import TensorCache
from finetune.storage.tensors import raw_bytes
from finetune.training.job import Job


@dataclass(frozen=True)
class _Image:
    key: str
    pixels: torch.Tensor
    grid: torch.Tensor
    cached: torch.Tensor | None


class Inputs:
    def __init__(self, job: Job, modules: dict[str, torch.nn.Module], dtype: torch.dtype, device: torch.device) -> None:
        outside = job.outside
        self._embedding = HostEmbedding(outside.embedding, job.weights, dtype) if outside.embedding else None
        self._tower = StreamedTower(outside.stages, modules, job.weights, dtype, device)
        most_bytes = int(job.recipe.data.feature_cache_gib * 2**30) if outside.stages else 0
        self._cache = TensorCache(cache_folder() / "features", most_bytes)
        # Another kernel rounds in another way, and a resumed run must not depend on who filled the cache.
        kernels = [str(dtype), torch.__version__, torch.cuda.get_device_name(device) if device.type == "cuda" else ""]
        self._origin = json_digest([job.identity.base.fingerprint, len(outside.stages), kernels])

    def of(self, feed: Feed, steps: Iterable[Sequence[int]]) -> Iterator[StepData]:
        """Lookups are a step ahead. The tower runs between two steps, when the device holds no activations."""
        for data, images in ahead(partial(self._look_up, feed), steps):
            features = self._features({image.key: image for own in images for image in own})
            batches = [
                replace(batch, pixels=torch.cat([features[image.key] for image in own])) if own else batch
                for batch, own in zip(data.batches, images, strict=True)
            ]
            del features, images
            yield replace(data, batches=batches)

    def _look_up(self, feed: Feed, conversations: Sequence[int]) -> tuple[StepData, list[list[_Image]]]:
        data = feed.load(conversations)
        if self._embedding:
            data = replace(data, batches=[replace(b, embedded=self._embedding(b.input_ids)) for b in data.batches])
        return data, [list(self._images(batch)) for batch in data.batches]

    def _images(self, batch: Batch) -> Iterator[_Image]:
        if self._tower.stages and batch.pixels is not None and batch.image_grids is not None:
            for pixels, grid in zip(batch.pixels.split(list(batch.pixel_rows)), batch.image_grids, strict=True):
                key = json_digest([self._origin, grid.tolist(), xxhash.xxh3_128_hexdigest(raw_bytes(pixels))])[:32]
                yield _Image(key, pixels, grid, self._cache.get(key))

    def _features(self, images: dict[str, _Image]) -> dict[str, torch.Tensor]:
        # The step before may have stored an image after this one looked for it.
        found = {key: self._cache.get(key) if image.cached is None else image.cached for key, image in images.items()}
        features = {key: values for key, values in found.items() if values is not None}
        new = [image for key, image in images.items() if key not in features]
        computed = self._tower([image.pixels for image in new], [image.grid for image in new])
        for image, values in zip(new, computed, strict=True):
            features[image.key] = values
            self._cache.put(image.key, values)
        return features
