"""The frozen modules below the decoder, which run outside the engine."""

from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import partial
from itertools import takewhile

import torch
import xxhash
from torch import nn
from transformers import PreTrainedModel

from finetune.data.batch import MicroBatch
from finetune.data.cache import cache_folder
from finetune.data.loader import DataLoader, GlobalBatch, prefetch
from finetune.models.family import Family, Stage
from finetune.models.frozen_encoder import FrozenEncoder
from finetune.models.weights import ModelWeights
from finetune.storage.digests import json_digest
from finetune.storage.tensor_cache import TensorCache
from finetune.storage.tensors import raw_bytes


class _Gap(nn.Identity):
    def __call__(self, values: torch.Tensor) -> torch.Tensor:
        """Without hooks: ZeRO-3's would notice that only some ranks have an image."""
        return values


@dataclass(frozen=True)
class FrozenModules:
    embedding: str | None
    stages: Sequence[Stage]

    @classmethod
    def of(cls, family: Family, meta_model: PreTrainedModel) -> "FrozenModules":
        def is_frozen(name: str) -> bool:
            return not any(parameter.requires_grad for parameter in meta_model.get_submodule(name).parameters())

        stages = list(takewhile(lambda stage: is_frozen(stage.module), family.encoder_stages(meta_model.config)))
        if any(p.requires_grad and family.part_of(name) == "vision" for name, p in meta_model.named_parameters()):
            # What little lies below a tower's adapters is cheaper to compute than to store.
            stages = []
        table = meta_model.get_input_embeddings()
        name = next(name for name, module in meta_model.named_modules() if module is table)
        # Other code may scale what it looks up. A tied table is needed whole, as the head.
        is_free = family.is_known and is_frozen(name) and table.weight is not meta_model.get_output_embeddings().weight
        return cls(name if is_free else None, stages)

    @property
    def modules(self) -> tuple[str, ...]:
        return (*filter(None, [self.embedding]), *(stage.module for stage in self.stages))

    def holds(self, name: str) -> bool:
        return f"{name}.".startswith(tuple(f"{module}." for module in self.modules))

    def take_from(self, model: nn.Module) -> dict[str, nn.Module]:
        taken = {}
        for name in self.modules:
            taken[name] = model.get_submodule(name)
            model.set_submodule(name, _Gap())
        return taken


class HostEmbedding:
    def __init__(self, name: str, weights: ModelWeights, dtype: torch.dtype) -> None:
        self._table, self._dtype = weights.view_whole(f"{name}.weight"), dtype

    def __call__(self, input_ids: torch.Tensor) -> torch.Tensor:
        return self._table.index_select(0, input_ids).to(self._dtype)


@dataclass(frozen=True)
class _Image:
    key: str
    pixels: torch.Tensor
    grid: torch.Tensor
    cached: torch.Tensor | None


class FrozenInputs:
    def __init__(
        self,
        frozen_modules: FrozenModules,
        model: nn.Module,
        weights: ModelWeights,
        dtype: torch.dtype,
        device: torch.device,
        cache_gib: float,
    ) -> None:
        """Takes those parts out of `model`."""
        self._embedding = HostEmbedding(frozen_modules.embedding, weights, dtype) if frozen_modules.embedding else None
        self.encoder = FrozenEncoder(frozen_modules.stages, frozen_modules.take_from(model), weights, dtype, device)
        self._cache = TensorCache(cache_folder() / "features", int(cache_gib * 2**30) if frozen_modules.stages else 0)
        # A step's features take a few tenths of a second to write, for which the GPU should not wait.
        self._writer = ThreadPoolExecutor(max_workers=1)
        self._writes: list[Future[None]] = []
        # Another kernel rounds in another way, and a resumed run must not depend on who filled the cache.
        card = torch.cuda.get_device_name(device) if device.type == "cuda" else device.type
        self._origin = json_digest(
            [weights.stored.fingerprint, len(frozen_modules.stages), str(dtype), torch.__version__, card]
        )

    def of(self, feed: DataLoader, steps: Iterable[Sequence[int]]) -> Iterator[GlobalBatch]:
        """Lookups are a step ahead. The tower runs between two steps, when the device holds no activations."""
        for data, looked_up in prefetch(partial(self._load, feed), steps):
            yield replace(data, batches=self._seen(looked_up))

    def ready(self, batch: MicroBatch) -> MicroBatch:
        (batch,) = self._seen([self._look_up(batch)])
        self.finish_writing()
        return batch

    def finish_writing(self) -> None:
        """Wait until the cache has all the features that have been computed."""
        while self._writes:
            self._writes.pop().result()

    def _load(
        self, feed: DataLoader, conversations: Sequence[int]
    ) -> tuple[GlobalBatch, list[tuple[MicroBatch, list[_Image]]]]:
        data = feed.load(conversations)
        return replace(data, batches=[]), list(map(self._look_up, data.batches))

    def _look_up(self, batch: MicroBatch) -> tuple[MicroBatch, list[_Image]]:
        inputs_embeds = self._embedding(batch.input_ids) if self._embedding else None
        return replace(batch, inputs_embeds=inputs_embeds), list(self._images(batch))

    def _seen(self, looked_up: list[tuple[MicroBatch, list[_Image]]]) -> list[MicroBatch]:
        """Empties `looked_up`, whose pixels would otherwise live as long as the step."""
        features = self._features({image.key: image for _, own in looked_up for image in own})
        batches = [
            replace(batch, pixel_values=torch.cat([features[image.key] for image in own])) if own else batch
            for batch, own in looked_up
        ]
        looked_up.clear()
        return batches

    def _images(self, batch: MicroBatch) -> Iterator[_Image]:
        if self.encoder.stages and batch.pixel_values is not None and batch.image_grid_thw is not None:
            for pixels, grid in zip(
                batch.pixel_values.split(list(batch.pixel_rows)), batch.image_grid_thw, strict=True
            ):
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
