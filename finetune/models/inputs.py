"""Batches, taken through the frozen parts that are outside the engine."""

from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import partial

import torch
import xxhash
from torch import nn

from finetune.data.batches import Batch
from finetune.data.cache import cache_folder
from finetune.data.feed import Feed, StepData, ahead
from finetune.models.frozen_encoder import FrozenEncoder
from finetune.models.outside import HostEmbedding, Outside
from finetune.models.weights import ModelWeights
from finetune.storage.digests import json_digest
from finetune.storage.tensor_cache import TensorCache
from finetune.storage.tensors import raw_bytes


@dataclass(frozen=True)
class _Image:
    key: str
    pixels: torch.Tensor
    grid: torch.Tensor
    cached: torch.Tensor | None


class Inputs:
    def __init__(
        self,
        outside: Outside,
        model: nn.Module,
        weights: ModelWeights,
        dtype: torch.dtype,
        device: torch.device,
        cache_gib: float,
    ) -> None:
        """Takes those parts out of `model`."""
        self._embedding = HostEmbedding(outside.embedding, weights, dtype) if outside.embedding else None
        self.encoder = FrozenEncoder(outside.stages, outside.take_from(model), weights, dtype, device)
        self._cache = TensorCache(cache_folder() / "features", int(cache_gib * 2**30) if outside.stages else 0)
        # A step's features take a few tenths of a second to write, for which the GPU should not wait.
        self._writer = ThreadPoolExecutor(max_workers=1)
        self._writes: list[Future[None]] = []
        # Another kernel rounds in another way, and a resumed run must not depend on who filled the cache.
        card = torch.cuda.get_device_name(device) if device.type == "cuda" else device.type
        self._origin = json_digest(
            [weights.stored.fingerprint, len(outside.stages), str(dtype), torch.__version__, card]
        )

    def of(self, feed: Feed, steps: Iterable[Sequence[int]]) -> Iterator[StepData]:
        """Lookups are a step ahead. The tower runs between two steps, when the device holds no activations."""
        for data, looked_up in ahead(partial(self._load, feed), steps):
            yield replace(data, batches=self._seen(looked_up))

    def ready(self, batch: Batch) -> Batch:
        (batch,) = self._seen([self._look_up(batch)])
        self.finish_writing()
        return batch

    def finish_writing(self) -> None:
        """Wait until the cache has all the features that have been computed."""
        while self._writes:
            self._writes.pop().result()

    def _load(self, feed: Feed, conversations: Sequence[int]) -> tuple[StepData, list[tuple[Batch, list[_Image]]]]:
        data = feed.load(conversations)
        return replace(data, batches=[]), list(map(self._look_up, data.batches))

    def _look_up(self, batch: Batch) -> tuple[Batch, list[_Image]]:
        embedded = self._embedding(batch.input_ids) if self._embedding else None
        return replace(batch, embedded=embedded), list(self._images(batch))

    def _seen(self, looked_up: list[tuple[Batch, list[_Image]]]) -> list[Batch]:
        """Empties `looked_up`, whose pixels would otherwise live as long as the step."""
        features = self._features({image.key: image for _, own in looked_up for image in own})
        batches = [
            replace(batch, pixels=torch.cat([features[image.key] for image in own])) if own else batch
            for batch, own in looked_up
        ]
        looked_up.clear()
        return batches

    def _images(self, batch: Batch) -> Iterator[_Image]:
        if self.encoder.stages and batch.pixels is not None and batch.image_grids is not None:
            for pixels, grid in zip(batch.pixels.split(list(batch.pixel_rows)), batch.image_grids, strict=True):
                key = json_digest([self._origin, grid.tolist(), xxhash.xxh3_128_hexdigest(raw_bytes(pixels))])[:32]
                yield _Image(key, pixels, grid, self._cache.get(key))

    def _features(self, images: dict[str, _Image]) -> dict[str, torch.Tensor]:
        self.finish_writing()
        # The step before may have stored an image after this one looked for it.
        found = {key: self._cache.get(key) if image.cached is None else image.cached for key, image in images.items()}
        features = {key: values for key, values in found.items() if values is not None}
        new = [image for key, image in images.items() if key not in features]
        computed = self.encoder([image.pixels for image in new], [image.grid for image in new])
        for image, values in zip(new, computed, strict=True):
            features[image.key] = values
            self._writes.append(self._writer.submit(self._cache.put, image.key, values))
        return features
