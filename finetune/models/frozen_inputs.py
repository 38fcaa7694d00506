"""The frozen modules below the decoder: the embedding, and the first stages of the vision encoder.

No gradient reaches them, so they are taken out of the model and run before it. That keeps their weights off the GPU
while it holds activations, and lets image features be cached on disk from one epoch to the next.
"""

from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, replace
from itertools import takewhile

import torch
import xxhash
from torch import nn
from transformers import PreTrainedModel

from finetune.data.batch import GlobalBatch, MicroBatch
from finetune.data.cache import cache_folder
from finetune.data.loader import DataLoader, prefetch
from finetune.models.family import Family, Stage
from finetune.models.frozen_encoder import FrozenEncoder
from finetune.models.weights import ModelWeights
from finetune.storage.digests import json_digest
from finetune.storage.tensor_cache import TensorCache
from finetune.storage.tensors import raw_bytes

WAITING_BYTES = 1 << 30
"""A step's embeddings are looked up ahead of it only up to this size. Larger ones are, one micro-batch at a time."""


class _Placeholder(nn.Identity):
    def __call__(self, values: torch.Tensor) -> torch.Tensor:
        """Return the input without running hooks: ZeRO-3's would notice that only some ranks have an image."""
        return values


@dataclass(frozen=True)
class FrozenModules:
    """The names of the modules that run outside the model."""

    embedding: str | None
    stages: Sequence[Stage]

    @classmethod
    def of(cls, family: Family, meta_model: PreTrainedModel) -> "FrozenModules":
        """Find them in a model whose trained parameters are marked by `requires_grad`."""

        def is_frozen(name: str) -> bool:
            return not any(parameter.requires_grad for parameter in meta_model.get_submodule(name).parameters())

        stages = list(takewhile(lambda stage: is_frozen(stage.module), family.encoder_stages(meta_model.config)))
        if any(p.requires_grad and family.part_of(name) == "vision" for name, p in meta_model.named_parameters()):
            # What little lies below the vision encoder's adapters is cheaper to compute than to store.
            stages = []
        table = meta_model.get_input_embeddings()
        name = next(name for name, module in meta_model.named_modules() if module is table)
        # An unknown architecture may scale what it looks up. A tied embedding is needed on the device, as the head.
        is_free = family.is_known and is_frozen(name) and table.weight is not meta_model.get_output_embeddings().weight
        return cls(name if is_free else None, stages)

    @property
    def modules(self) -> tuple[str, ...]:
        """The names of all these modules."""
        return (*filter(None, [self.embedding]), *(stage.module for stage in self.stages))

    def holds(self, name: str) -> bool:
        """Tell whether a module or a parameter is, or is inside, one of these modules."""
        return f"{name}.".startswith(tuple(f"{module}." for module in self.modules))

    def take_from(self, model: nn.Module) -> dict[str, nn.Module]:
        """Replace these modules by identities in `model`, and return them by name."""
        taken = {name: model.get_submodule(name) for name in self.modules}
        for name in taken:
            model.set_submodule(name, _Placeholder())
        return taken


@dataclass(frozen=True)
class _Image:
    key: str
    pixels: torch.Tensor
    grid: torch.Tensor
    cached: torch.Tensor | None


class FrozenInputs:
    """Runs the frozen modules, and puts their outputs into micro-batches as `inputs_embeds` and `pixel_values`."""

    def __init__(
        self,
        frozen: FrozenModules,
        model: nn.Module,
        weights: ModelWeights,
        dtype: torch.dtype,
        device: torch.device,
        cache_gib: float,
    ) -> None:
        """Take the modules out of `model`. The embedding is looked up on the host, in the memory-mapped weight file."""
        self._embedding = weights.view_whole(f"{frozen.embedding}.weight") if frozen.embedding else None
        self._dtype = dtype
        self.encoder = FrozenEncoder(frozen.stages, frozen.take_from(model), weights, dtype, device)
        self._cache = TensorCache(cache_folder() / "features", int(cache_gib * 2**30) if frozen.stages else 0)
        # A step's features take a few tenths of a second to write, for which the GPU should not wait.
        self._writer = ThreadPoolExecutor(max_workers=1)
        self._writes: list[Future[None]] = []
        # Another kernel rounds in another way, and a resumed run must not depend on which machine filled the cache.
        gpu = torch.cuda.get_device_name(device) if device.type == "cuda" else device.type
        self._origin = json_digest([weights.stored.fingerprint, len(frozen.stages), str(dtype), torch.__version__, gpu])

    def global_batches(self, loader: DataLoader, steps: Iterable[Sequence[int]]) -> Iterator[GlobalBatch]:
        """Yield the global batch of each step, ready for the model.

        Loading and lookups run one step ahead, on a thread. The vision encoder runs here, between two steps, when the
        device holds no activations.
        """

        def load(conversations: Sequence[int]) -> tuple[GlobalBatch, list[tuple[MicroBatch, list[_Image]]]]:
            batch = loader.load(conversations)
            own, tokens = batch.micro_batches, sum(len(each.input_ids) for each in batch.micro_batches)
            if (
                self._embedding is not None
                and tokens * self._embedding.shape[1] * self._dtype.itemsize <= WAITING_BYTES
            ):
                own = list(map(self._embed, own))
            return replace(batch, micro_batches=[]), list(map(self._look_up, own))

        for batch, looked_up in prefetch(load, steps):
            yield replace(batch, micro_batches=self._encode_images(looked_up))

    def apply(self, batch: MicroBatch) -> MicroBatch:
        """Return one micro-batch ready for the model, if it is not ready yet."""
        if not batch.has_frozen_inputs:
            (batch,) = self._encode_images([self._look_up(batch)])
            self.finish_writing()
        return self._embed(batch)

    def finish_writing(self) -> None:
        """Wait until the cache has all the features that have been computed."""
        while self._writes:
            self._writes.pop().result()

    def _embed(self, batch: MicroBatch) -> MicroBatch:
        if self._embedding is None or batch.inputs_embeds is not None:
            return batch
        return replace(batch, inputs_embeds=self._embedding.index_select(0, batch.input_ids).to(self._dtype))

    def _look_up(self, batch: MicroBatch) -> tuple[MicroBatch, list[_Image]]:
        """Look up the images in the feature cache."""
        images = []
        if self.encoder.stages and batch.pixel_values is not None and batch.image_grid_thw is not None:
            by_image = batch.pixel_values.split(list(batch.pixel_rows))
            for pixels, grid in zip(by_image, batch.image_grid_thw, strict=True):
                key = json_digest([self._origin, grid.tolist(), xxhash.xxh3_128_hexdigest(raw_bytes(pixels))])[:32]
                images.append(_Image(key, pixels, grid, self._cache.get(key)))
        return replace(batch, has_frozen_inputs=True), images

    def _encode_images(self, looked_up: list[tuple[MicroBatch, list[_Image]]]) -> list[MicroBatch]:
        """Replace pixels by features. This empties `looked_up`, whose pixels would otherwise live through the step."""
        features = self._features({image.key: image for _, own in looked_up for image in own})
        batches = [
            replace(batch, pixel_values=torch.cat([features[image.key] for image in own])) if own else batch
            for batch, own in looked_up
        ]
        looked_up.clear()
        return batches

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
