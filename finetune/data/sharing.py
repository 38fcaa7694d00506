"""Cuts a micro-batch into the slices that the ranks of a sequence-parallel group hold."""

from dataclasses import replace
from itertools import accumulate

import torch
from torch.nn.functional import pad

from finetune.data.batch import MicroBatch


def own_slice(batch: MicroBatch, rank: int, ranks: int) -> MicroBatch:
    """Return a micro-batch with only one rank's tokens, and the images that have an embedding among them.

    The slices are equal. If the tokens do not divide, a last sequence of padding makes up the rest. `lengths`,
    `targets` and all that describes the samples stay whole.
    """
    if ranks == 1:
        return batch
    padding = -len(batch.input_ids) % ranks
    size = (len(batch.input_ids) + padding) // ranks
    own = slice(rank * size, (rank + 1) * size)
    supervised = _within(batch.logits_to_keep, own)
    sliced = replace(
        batch,
        input_ids=pad(batch.input_ids, (0, padding))[own].clone(),
        position_ids=pad(batch.position_ids, (0, padding))[:, own].clone(),
        lengths=[*batch.lengths, padding] if padding else batch.lengths,
        logits_to_keep=batch.logits_to_keep[supervised] - own.start,
        sequence_ranks=ranks,
        padding=min(max(own.stop - len(batch.input_ids), 0), size),
        first_target=supervised.start,
    )
    return _with_own_images(sliced, own)


def _within(positions: torch.Tensor, tokens: slice) -> slice:
    """Return the run of the sorted `positions` that lie among these tokens."""
    return slice(*torch.searchsorted(positions, torch.tensor([tokens.start, tokens.stop])).tolist())


def _with_own_images(batch: MicroBatch, tokens: slice) -> MicroBatch:
    """An image that straddles two ranks goes through the vision encoder on both, and each takes its own embeddings."""
    if batch.pixel_values is None or batch.image_positions is None or batch.image_grid_thw is None:
        return batch
    embeddings = _within(batch.image_positions, tokens)
    if embeddings.start == embeddings.stop:
        return replace(batch, pixel_values=None, pixel_rows=(), image_grid_thw=None, image_positions=None)
    starts, rows = [0, *accumulate(batch.image_lengths)], [0, *accumulate(batch.pixel_rows)]
    first = sum(start <= embeddings.start for start in starts) - 1
    last = sum(start < embeddings.stop for start in starts)
    return replace(
        batch,
        pixel_values=batch.pixel_values[rows[first] : rows[last]].clone(),
        pixel_rows=batch.pixel_rows[first:last],
        image_lengths=batch.image_lengths[first:last],
        image_grid_thw=batch.image_grid_thw[first:last],
        image_positions=batch.image_positions[embeddings] - tokens.start,
        first_image_embedding=embeddings.start - starts[first],
    )
