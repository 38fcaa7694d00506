"""The slices of a micro-batch that the ranks of a sequence-parallel group hold."""

from pathlib import Path

import numpy as np
import torch
from hypothesis import given
from hypothesis import strategies as st

from finetune.chat.images import Pixels
from finetune.chat.messages import PlacedImage, Tokens
from finetune.data.batch import collate
from finetune.data.sharing import own_slice


class NumberedImages:
    """An image's file is named `NUMBER-TOKENS`, and each of its rows of pixels is its own embedding."""

    axes, margin = 1, 0

    def pixels(self, path):
        number, count = map(int, path.name.split("-"))
        return Pixels(100.0 * number + np.arange(count)[:, None], (1, 1, count), np.arange(count)[None])


# An entry is a token with or without loss, or an image of that many embeddings.
@given(st.lists(st.lists(st.booleans() | st.integers(2, 9), min_size=1, max_size=8), max_size=4), st.integers(2, 5))
def test_the_slices_together_are_the_whole(shapes, ranks):
    sequences, numbers = [], iter(range(1, 99))
    for entries in shapes:
        sequences.append(tokens := Tokens())
        for entry in entries:
            if not isinstance(entry, bool):
                tokens.images.append(PlacedImage(Path(f"{next(numbers)}-{entry}"), len(tokens.input_ids), entry))
            tokens.add([next(numbers)], supervised=entry is True)
    whole = collate(sequences, NumberedImages())
    slices = [own_slice(whole, rank, ranks) for rank in range(ranks)]

    def embedded(batch):
        hidden = -batch.input_ids[:, None].double()
        return hidden if batch.pixel_values is None else batch.with_image_embeddings(hidden, batch.pixel_values)

    size, tokens = len(slices[0].input_ids), len(whole.input_ids)
    assert all(len(each.input_ids) == size and sum(each.lengths) == ranks * size for each in slices)
    assert torch.equal(torch.cat([each.input_ids[: size - each.padding] for each in slices]), whole.input_ids)
    assert torch.equal(torch.cat(list(map(embedded, slices)))[:tokens], embedded(whole))
    assert torch.equal(torch.cat([each.position_ids for each in slices], dim=1)[:, :tokens], whole.position_ids)
    for rank, each in enumerate(slices):
        own = whole.logits_to_keep.narrow(0, each.first_target, len(each.logits_to_keep))
        assert torch.equal(each.logits_to_keep + rank * size, own)
        # No image is encoded on a rank that has none of its embeddings.
        assert each.pixel_values is None or each.first_image_embedding < each.image_lengths[0]
    assert sum(len(each.logits_to_keep) for each in slices) == len(whole.targets)
