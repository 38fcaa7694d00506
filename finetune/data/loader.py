"""The data loader, which turns the conversations of a step into this rank's micro-batches."""

import hashlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from io import BytesIO
from typing import Literal, NamedTuple, TypeVar

import numpy as np
import torch

from finetune.chat.images import ImageInput
from finetune.chat.messages import IGNORE_INDEX, PlacedImage, Tokens
from finetune.data.batch import GlobalBatch, MicroBatch, collate, with_dummy_image
from finetune.data.dataset import Dataset
from finetune.data.packing import Packer
from finetune.data.sharing import own_slice
from finetune.distributed.parallel_dims import ParallelDims
from finetune.errors import InputChanged

T = TypeVar("T")

DummyImages = Literal["never", "with_other_ranks", "each_step", "each_micro_batch"]
"""When a micro-batch without an image gets a blank one.

Vision weights inside the engine are gathered from all ranks, so a rank must run them `with_other_ranks` or the job
hangs. Trained ones also need a gradient in `each_step`, if only of zero. If nothing else is trained, the loss of
`each_micro_batch` must depend on them.
"""


class StepLayout(NamedTuple):
    """How the steps whose conversations all have at most `longest` tokens are divided among the ranks."""

    longest: int
    dims: ParallelDims
    packer: Packer


@dataclass(frozen=True)
class DataLoader:
    """Loads one rank's share of each step.

    Every rank computes the packing of the whole step, so no rank has to ask what the others will run. A micro-batch
    lists all samples of each conversation that it has a sequence of, with these columns:

    - `sample_index`: the sample's index in the global batch.
    - `supervised_tokens`: its number of targets, in all micro-batches together.
    - `is_counted`: 1 in the micro-batch that has the conversation's first sequence, and 0 in any other.
    - `is_rejected`: 1 for the rejected side of a pair.
    """

    layouts: Sequence[StepLayout]
    """These are for ever shorter conversations. A step takes the last one that it is within, or else the first."""
    images: ImageInput | None
    rank: int
    dummy_images: DummyImages
    planned_tokens: int = 0
    """A step is laid out as if it had a conversation of at least this many tokens."""

    @property
    def dataset(self) -> Dataset:
        """The dataset that the layouts pack."""
        return self.layouts[0].packer.dataset

    def load(self, conversations: Sequence[int]) -> GlobalBatch:
        """Pack the conversations, and collate the micro-batches of this rank."""
        dataset, sides = self.dataset, self.dataset.samples_per_conversation
        groups = [dataset.sequences_of(conversation) for conversation in conversations]
        longest = max(self.planned_tokens, *(dataset.lengths[group].sum() for group in groups))
        tier = sum(int(longest <= layout.longest) for layout in self.layouts[1:])
        dims, assignments = self.layouts[tier].dims, self.layouts[tier].packer.assign(conversations)
        has_image = [any(dataset.images[own].any() for own in by_rank) for by_rank in assignments]
        has_image[0] |= self.dummy_images == "each_step" and not any(has_image)
        sample_of = {index: sides * n + int(dataset.sides[index]) for n, group in enumerate(groups) for index in group}
        supervised = np.bincount(list(sample_of.values()), dataset.supervised[list(sample_of)]).astype(np.int64)
        micro_batches, changed = [], None
        for by_rank, runs_encoder in zip(assignments, has_image, strict=True):
            own = by_rank[dims.data_rank(self.rank)]
            try:
                batch = self._collate_checked(own)
            except InputChanged as error:
                # The other ranks do not know yet, so this one runs along until they have all agreed to stop.
                batch, changed = collate([self._blank(index) for index in own], self.images), changed or str(error)
            batch = self._with_samples(batch, own, [sample_of[index] for index in own], groups, supervised)
            batch = replace(own_slice(batch, self.rank % dims.sequence, dims.sequence), tier=tier)
            if self.dummy_images == "each_micro_batch" or (runs_encoder and self.dummy_images != "never"):
                batch = with_dummy_image(batch, self.images)
            micro_batches.append(batch)
        pieces = sum(len({sample_of[index] // sides for index in own}) for by_rank in assignments for own in by_rank)
        tokens = int(dataset.lengths[list(sample_of)].sum())
        splits = pieces > len(groups)
        return GlobalBatch(micro_batches, dataset, conversations, tokens, int(supervised.sum()), splits, dims, changed)

    def _blank(self, sequence: int) -> Tokens:
        """Return a stand-in for a sequence, with the sizes that any ranks which share it expect."""
        length, supervised = self.dataset.lengths.item(sequence), self.dataset.supervised.item(sequence)
        return Tokens([0] * length, [IGNORE_INDEX] * (length - supervised) + [0] * supervised)

    def _with_samples(
        self, batch: MicroBatch, own: list[int], samples: list[int], groups: list[range], supervised: np.ndarray
    ) -> MicroBatch:
        """Describe the `samples` of the sequences `own`. `groups` has the sequences of each conversation."""
        dataset, sides = self.dataset, self.dataset.samples_per_conversation
        present = np.unique(np.array(samples, dtype=np.int64) // sides)
        listed = (sides * present[:, None] + np.arange(sides)).ravel()
        columns = {
            "sample_index": listed,
            "supervised_tokens": supervised[listed],
            "is_counted": np.isin([groups[n][0] for n in listed // sides], own).astype(np.int64),
            "is_rejected": listed % sides * dataset.has_pairs,
        }
        return replace(
            batch,
            sample_ids=torch.from_numpy(np.repeat(np.searchsorted(listed, samples), dataset.supervised[own])),
            columns={name: torch.from_numpy(values) for name, values in columns.items()},
        )

    def _collate_checked(self, own: list[int]) -> MicroBatch:
        """Collate sequences. Each image is read once, so the bytes that are decoded are those that were checked."""
        dataset = self.dataset
        sequences = list(map(dataset.tokens, own))
        sequence_of = {image: index for index, tokens in zip(own, sequences, strict=True) for image in tokens.images}
        return collate(sequences, self.images, lambda image: read_checked(dataset, sequence_of[image], image))


def read_checked(dataset: Dataset, sequence: int, image: PlacedImage) -> BytesIO:
    """Return the bytes of a sequence's image. Raise `InputChanged` if they are not those that were tokenized."""
    try:
        content = image.path.read_bytes()
        if hashlib.sha256(content).hexdigest().startswith(image.digest):
            return BytesIO(content)
        change = "has changed since the run began"
    except OSError as error:
        change = f"can no longer be read ({error.strerror})"
    for part in dataset.pool.parts:
        part.entry.invalidate()
    raise InputChanged(f"The image {image.path}, of {dataset.place_of(sequence)}, {change}.")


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
