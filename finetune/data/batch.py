"""Micro-batches and global batches, and the collation of tokenized sequences into packed tensors.

A *sequence* is what attention stays within. A *sample* is what gets one total log-probability: a conversation, one
side of a preference pair, or one sampled reply. Most samples are one sequence, but a chat format that rewrites earlier
turns needs several.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np
import torch

from finetune.chat.images import ImageFile, ImageInput, Pixels
from finetune.chat.messages import IGNORE_INDEX, PlacedImage, Tokens
from finetune.data.dataset import Dataset
from finetune.data.rollout import Rollout
from finetune.distributed.parallel_dims import ParallelDims
from finetune.distributed.transfers import all_to_device, to_device

# A rank without data runs this one masked token, so that it still takes part in every collective.
_IDLE = Tokens(input_ids=[0], labels=[IGNORE_INDEX])


class PackedSequences(NamedTuple):
    """What attention must know about the sequences of a micro-batch."""

    lengths: Sequence[int]
    cu_seqlens: torch.Tensor | None = None
    """Their offsets, on the device. Without them, attention runs one sequence at a time."""
    kv_cache: Any = None
    """In generation, the `CacheView` that the layers store their keys and values in."""
    ranks: int = 1
    """The number of ranks that each hold an equal slice of the tokens."""
    few_heads: bool = False
    """Whether attention saves memory by taking a few heads at a time."""


class CacheUse(NamedTuple):
    """What a micro-batch of generation does with the slots of the KV cache."""

    slots: Sequence[int]
    """The slot of each sequence."""
    new_slots: Sequence[int]
    """The slots that start empty."""
    decodes: bool = False
    """Whether each sequence is one more token, which releases all other slots. Otherwise each is a whole prompt."""
    copies: Mapping[int, tuple[int, int]] = {}
    """The slots that first become a copy of a prompt, each with the slot that held the prompt, and its length."""
    is_first: bool = False
    """Whether a generation begins here. Nothing is kept of an earlier one, whose weights may have been others."""


@dataclass(frozen=True)
class MicroBatch:
    """The input of one forward pass on one rank: sequences packed end to end, with no padding.

    Under sequence parallelism, `sharing.py` leaves only this rank's slice of the tokens, and of what indexes them.
    """

    input_ids: torch.Tensor
    """The token ids, [tokens]."""
    position_ids: torch.Tensor
    """The positions, [axes, tokens]. They restart with each sequence. Only multimodal RoPE has several axes."""
    lengths: list[int]
    """The length of each sequence. They stay on the host, where attention is split by them."""
    logits_to_keep: torch.Tensor
    """The positions whose next token is supervised, [targets]. The head runs on no others."""
    targets: torch.Tensor
    """The id of that next token, [targets]."""
    cu_seqlens: torch.Tensor | None = None
    """The offset of each sequence and then the total, int32 [sequences + 1]. The model adds it for varlen attention."""
    sample_ids: torch.Tensor | None = None
    """The sample of each target, as an index into `columns`, [targets]."""
    columns: Mapping[str, torch.Tensor] = field(default_factory=dict)
    """Values for each sample, [samples, ...]. `DataLoader` says which there are, and an objective may add more."""
    token_columns: Mapping[str, torch.Tensor] = field(default_factory=dict)
    """Values for each target, [targets], which an objective has added."""
    temperature: float | None = None
    """If the targets were sampled, their temperature, at which the head then scores them."""
    teacher_hidden: torch.Tensor | None = None
    """In distillation, the input of the teacher's LM head at `logits_to_keep`, [len(logits_to_keep), width]."""
    teacher_head: Any = None
    """The `HeadWeights` that turn it into the teacher's logits."""
    inputs_embeds: torch.Tensor | None = None
    """The embeddings, [tokens, hidden_size], if a frozen embedding was looked up on the host."""
    pixel_values: torch.Tensor | None = None
    """The images, concatenated. If a frozen vision encoder has already run, these are its features instead."""
    pixel_rows: Sequence[int] = ()
    """The number of rows that each image has in `pixel_values`."""
    image_lengths: Sequence[int] = ()
    """The number of embeddings that each image gives."""
    image_grid_thw: torch.Tensor | None = None
    """Each image's size in patches, [images, 3]. It stays on the host, where the encoder's shapes are computed."""
    image_positions: torch.Tensor | None = None
    """The positions that image embeddings replace. It is empty if the only image is a dummy."""
    first_image_embedding: int = 0
    """The first image's embeddings before this one belong to another rank's slice."""
    sequence_ranks: int = 1
    """The number of ranks that share the micro-batch."""
    padding: int = 0
    """The number of tokens at the end of this rank's slice that only make the slices equal."""
    first_target: int = 0
    """The index in `targets` of the first of `logits_to_keep`."""
    tier: int = 0
    """Which of the plan's strategies runs it. The first is for the longest sequences, and so is safe for any."""
    has_frozen_inputs: bool = False
    """Whether the micro-batch has been through `FrozenInputs`, as it must before the model runs it."""
    cache_use: CacheUse | None = None
    """In generation, the slots of the KV cache that the sequences are in."""
    kv_cache: Any = None
    """The `CacheView` for `cache_use`, which the model fills in."""

    @property
    def sequences(self) -> PackedSequences:
        """The micro-batch as attention sees it."""
        return PackedSequences(self.lengths, self.cu_seqlens, self.kv_cache, self.sequence_ranks)

    def with_image_embeddings(self, hidden: torch.Tensor, embeddings: torch.Tensor) -> torch.Tensor:
        """Put the images' embeddings, [embeddings, hidden_size], into their places in [tokens, hidden_size].

        A dummy image takes no position, but stays in the graph, so the vision encoder's gradient is zero.
        """
        assert self.image_positions is not None
        own = embeddings.narrow(0, self.first_image_embedding, len(self.image_positions))
        return hidden.index_copy(0, self.image_positions, own)

    def with_cu_seqlens(self) -> "MicroBatch":
        """Return the micro-batch with the offsets of its sequences, on the device that holds its ids."""
        offsets = torch.tensor([0, *accumulate(self.lengths)], dtype=torch.int32)
        return replace(self, cu_seqlens=to_device(offsets, self.input_ids.device))

    def with_columns(self, **columns: torch.Tensor) -> "MicroBatch":
        """Add columns. Each is given for all samples of the global batch, and this micro-batch keeps its own rows."""
        own = {name: values[self.columns["sample_index"]] for name, values in columns.items()}
        return replace(self, columns={**self.columns, **own})

    def to(self, device: torch.device) -> "MicroBatch":
        """Return the micro-batch with its tensors on `device`. The host does not wait for the copies."""
        if self.input_ids.device.type == torch.device(device).type:
            return self
        tensors = {name: value for name, value in vars(self).items() if isinstance(value, torch.Tensor)}
        tensors.pop("image_grid_thw", None)
        tensors |= {f"columns.{name}": values for name, values in self.columns.items()}
        tensors |= {f"token_columns.{name}": values for name, values in self.token_columns.items()}
        moved: dict[str, Any] = all_to_device(tensors, torch.device(device))
        columns = {name: moved.pop(f"columns.{name}") for name in self.columns}
        token_columns = {name: moved.pop(f"token_columns.{name}") for name in self.token_columns}
        return replace(self, columns=columns, token_columns=token_columns, **moved)


@dataclass(frozen=True)
class GlobalBatch:
    """The data of one optimizer step: this rank's micro-batches, and facts about the batch on all ranks together."""

    micro_batches: list[MicroBatch]
    """This rank's micro-batches, on the host. Every rank has the same number of them."""
    dataset: Dataset
    conversations: Sequence[int]
    """Indices into `dataset`. A preference pair is one conversation of two samples: chosen, and then rejected."""
    tokens: int
    supervised_tokens: int
    splits_conversations: bool
    """Whether the sequences of some conversation are in different micro-batches."""
    dims: ParallelDims
    """How the ranks divide this step."""
    changed_input: str | None = None
    """If an image of this rank has changed, a sentence that says so. The batch must then be used for no update."""
    rollout: Rollout | None = None
    """If the model has sampled the targets itself, the rollout that `dataset` was made of. The counts of tokens are
    then those of the whole rollout, even if `conversations` leaves out some of its prompts."""

    def with_columns(self, **columns: torch.Tensor) -> "GlobalBatch":
        """Add columns, [samples, ...], of which each micro-batch gets its own rows."""
        return replace(self, micro_batches=[each.with_columns(**columns) for each in self.micro_batches])

    def with_token_columns(self, **columns: torch.Tensor) -> "GlobalBatch":
        """Add columns, [supervised_tokens], of which each micro-batch gets the values of its own targets."""
        own = []
        for each in self.micro_batches:
            indices = self.target_indices(each)
            own.append(replace(each, token_columns={name: values[indices] for name, values in columns.items()}))
        return replace(self, micro_batches=own)

    def target_indices(self, micro_batch: MicroBatch) -> torch.Tensor:
        """Return the place of each of a micro-batch's targets among all of a rollout's, [targets]."""
        assert self.rollout
        lengths = torch.from_numpy(self.dataset.supervised)
        samples = micro_batch.columns["sample_index"][micro_batch.sample_ids].unique_consecutive()
        size = self.dataset.samples_per_conversation
        samples = torch.tensor(self.conversations)[samples // size] * size + samples % size
        # A sample is one sequence, so its targets are adjacent, both here and there.
        shifts = lengths.cumsum(0)[samples] - lengths[samples].cumsum(0)
        return shifts.repeat_interleave(lengths[samples]) + torch.arange(len(micro_batch.targets))


def collate(
    sequences: Sequence[Tokens],
    images: ImageInput | None,
    file_of: Callable[[PlacedImage], ImageFile] = lambda image: image.path,
) -> MicroBatch:
    """Pack sequences into a micro-batch, and load each image from what `file_of` returns for it.

    Labels are shifted here, within each sequence, so no token predicts the start of the next one. Positions whose
    label is masked with `IGNORE_INDEX` are left out of `logits_to_keep` and `targets`.
    """
    ids, labels, positions, pixels = [], [], [], []
    image_positions: list[int] = []
    offset, axes, margin = (0, images.axes, images.margin) if images else (0, 1, 0)
    for tokens in sequences or [_IDLE]:
        # An image is stored as one placeholder token, and is expanded here to one for each of its embeddings.
        repeats = np.ones(len(tokens.input_ids), dtype=np.int64)
        for image in tokens.images:
            repeats[image.at] = image.num_tokens
            start = offset + repeats[: image.at].sum()
            image_positions += range(start - margin, start + image.num_tokens + margin)
        own = [images.pixels(file_of(image)) for image in tokens.images] if images else []
        ids.append(np.repeat(tokens.input_ids, repeats))
        labels.append(np.append(np.repeat(tokens.labels, repeats)[1:], IGNORE_INDEX))
        positions.append(_position_ids(tokens, own, axes))
        pixels += own
        offset += tokens.length
    next_labels = np.concatenate(labels)
    logits_to_keep = np.flatnonzero(next_labels != IGNORE_INDEX)
    batch = MicroBatch(
        input_ids=torch.from_numpy(np.concatenate(ids)),
        position_ids=torch.from_numpy(np.concatenate(positions, axis=1)),
        lengths=list(map(len, ids)),
        logits_to_keep=torch.from_numpy(logits_to_keep),
        targets=torch.from_numpy(next_labels[logits_to_keep]),
    )
    lengths = [image.num_tokens + 2 * margin for tokens in sequences for image in tokens.images]
    return replace(_with_images(batch, pixels, image_positions), image_lengths=lengths) if pixels else batch


def with_dummy_image(batch: MicroBatch, images: ImageInput | None) -> MicroBatch:
    """Give a micro-batch without images a blank one, which goes through the vision encoder and no further."""
    return _with_images(batch, [images.pixels(None)], []) if images and batch.pixel_values is None else batch


def _with_images(batch: MicroBatch, pixels: Sequence[Pixels], image_positions: list[int]) -> MicroBatch:
    return replace(
        batch,
        pixel_values=torch.from_numpy(np.concatenate([each.values for each in pixels])),
        pixel_rows=[len(each.values) for each in pixels],
        image_grid_thw=torch.tensor([each.grid for each in pixels]),
        image_positions=torch.tensor(image_positions, dtype=torch.int64),
    )


def _position_ids(tokens: Tokens, pixels: Sequence[Pixels], axes: int) -> np.ndarray:
    """Return [axes, length]. Text counts up along every axis, and after an image goes on from its largest position."""
    pieces, done, position = [], 0, 0
    for image, found in zip(tokens.images, pixels, strict=True):
        pieces.append(np.tile(position + np.arange(image.at - done), (axes, 1)))
        pieces.append(position + image.at - done + found.positions)
        done, position = image.at + 1, pieces[-1].max() + 1
    return np.concatenate([*pieces, np.tile(position + np.arange(len(tokens.input_ids) - done), (axes, 1))], axis=1)
