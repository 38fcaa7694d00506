"""The data loader, which turns the conversations of a step into this rank's micro-batches."""

import hashlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from io import BytesIO
from typing import Literal, TypeVar

import numpy as np
import torch

from finetune.chat.images import ImageInput
from finetune.chat.messages import PlacedImage
from finetune.data.batch import GlobalBatch, MicroBatch, collate, with_dummy_image
from finetune.data.packing import Packer
from finetune.errors import InputChanged

T = TypeVar("T")

DummyImages = Literal["never", "with_other_ranks", "each_step", "each_micro_batch"]
"""When a micro-batch without an image gets a blank one.

Vision weights inside the engine are gathered from all ranks, so a rank must run them `with_other_ranks` or the job
hangs. Trained ones also need a gradient in `each_step`, if only of zero. If nothing else is trained, the loss of
`each_micro_batch` must depend on them.
"""


@dataclass(frozen=True)
class DataLoader:
    """Loads one data-parallel rank's share of each step.

    Every rank computes the packing of the whole step, so no rank has to ask what the others will run. A micro-batch
    lists all samples of each conversation that it has a sequence of, with these columns:

    - `sample_index`: the sample's index in the global batch.
    - `supervised_tokens`: its number of targets, in all micro-batches together.
    - `is_counted`: 1 in the micro-batch that has the conversation's first sequence, and 0 in any other.
    - `is_rejected`: 1 for the rejected side of a pair.
    """

    packer: Packer
    images: ImageInput | None
    data_rank: int
    dummy_images: DummyImages

    def load(self, conversations: Sequence[int]) -> GlobalBatch:
        """Pack the conversations, and collate the micro-batches of this rank."""
        dataset, assignments = self.packer.dataset, self.packer.assign(conversations)
        sides = dataset.samples_per_conversation
        has_image = [any(dataset.images[own].any() for own in by_rank) for by_rank in assignments]
        has_image[0] |= self.dummy_images == "each_step" and not any(has_image)
        groups = [dataset.sequences_of(conversation) for conversation in conversations]
        sample_of = {index: sides * n + int(dataset.sides[index]) for n, group in enumerate(groups) for index in group}
        supervised = np.bincount(list(sample_of.values()), dataset.supervised[list(sample_of)]).astype(np.int64)
        micro_batches, changed = [], None
        for by_rank, runs_encoder in zip(assignments, has_image, strict=True):
            own = by_rank[self.data_rank]
            try:
                batch = self._collate(own, [sample_of[index] for index in own], groups, supervised)
            except InputChanged as error:
                # The other ranks do not know yet, so this one runs along idly until they have all agreed to stop.
                batch, changed = self._collate([], [], groups, supervised), changed or str(error)
            if self.dummy_images == "each_micro_batch" or (runs_encoder and self.dummy_images != "never"):
                batch = with_dummy_image(batch, self.images)
            micro_batches.append(batch)
        pieces = sum(len({sample_of[index] // sides for index in own}) for by_rank in assignments for own in by_rank)
        tokens = int(dataset.lengths[list(sample_of)].sum())
        splits = pieces > len(groups)
        return GlobalBatch(micro_batches, dataset, conversations, tokens, int(supervised.sum()), splits, changed)

    def _collate(self, own: list[int], samples: list[int], groups: list[range], supervised: np.ndarray) -> MicroBatch:
        """Collate the sequences `own`, which belong to `samples`. `groups` has the sequences of each conversation."""
        dataset, sides = self.packer.dataset, self.packer.dataset.samples_per_conversation
        present = np.unique(np.array(samples, dtype=np.int64) // sides)
        listed = (sides * present[:, None] + np.arange(sides)).ravel()
        columns = {
            "sample_index": listed,
            "supervised_tokens": supervised[listed],
            "is_counted": np.isin([groups[n][0] for n in listed // sides], own).astype(np.int64),
            "is_rejected": listed % sides,
        }
        return replace(
            self._collate_checked(own),
            sample_ids=torch.from_numpy(np.repeat(np.searchsorted(listed, samples), dataset.supervised[own])),
            columns={name: torch.from_numpy(values) for name, values in columns.items()},
        )

    def _collate_checked(self, own: list[int]) -> MicroBatch:
        """Collate sequences. Each image is read once, so the bytes that are decoded are those that were checked."""
        dataset = self.packer.dataset
        sequences = list(map(dataset.tokens, own))
        sequence_of = {image: index for index, tokens in zip(own, sequences, strict=True) for image in tokens.images}

        def read_checked(image: PlacedImage) -> BytesIO:
            try:
                content = image.path.read_bytes()
                if hashlib.sha256(content).hexdigest().startswith(image.digest):
                    return BytesIO(content)
                change = "has changed since the run began"
            except OSError as error:
                change = f"can no longer be read ({error.strerror})"
            for part in dataset.pool.parts:
                part.entry.invalidate()
            raise InputChanged(f"The image {image.path}, of {dataset.place_of(sequence_of[image])}, {change}.")

        return collate(sequences, self.images, read_checked)


def prefetch(load: Callable[[Sequence[int]], T], steps: Iterable[Sequence[int]]) -> Iterator[T]:
    """Yield `load(step)` for each step. A thread loads the next one while the caller uses the current one."""
    with ThreadPoolExecutor(max_workers=1) as thread:
        current = None
        for conversations in steps:
            upcoming = thread.submit(load, conversations)
            if current:
                yield current.result()
            current = upcoming
        if current:
            yield current.result()
