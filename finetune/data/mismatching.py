"""The mismatched conversations of a step, on which KTO estimates how far the model has moved from its reference."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from finetune.chat.messages import IGNORE_INDEX, Tokens
from finetune.data.dataset import Dataset
from finetune.data.listed import ListedDataset
from finetune.data.tokenizing import cut_to_fit


def mismatched(dataset: Dataset, conversations: Sequence[int]) -> Dataset:
    """Return a dataset with the prompt of each conversation, followed by the reply of another.

    It depends on which conversations there are, and not on their order. Each takes the reply of the one before it in
    the data, as in TRL, and is cut at `data.max_length`.
    """
    parts = {each: _prompt_and_reply(dataset, each) for each in sorted(conversations)}
    by_prompt = defaultdict(list)
    for conversation, (prompt, _) in parts.items():
        by_prompt[*prompt.input_ids, *(image.digest for image in prompt.images)].append(conversation)
    order = [each for group in by_prompt.values() for each in group]
    # Replies to one prompt, such as the sides of a pair, would be no mismatch for each other.
    shift = min(max(map(len, by_prompt.values())), len(order) // 2)
    replies = [parts[order[index - shift]][1] for index in range(len(order))]
    if len(order) == 1:
        # The reply of a neighbour in the data is the likeliest to be one to the same prompt.
        replies = [_prompt_and_reply(dataset, (order[0] + len(dataset) // 2) % len(dataset))[1]]
    sequences = [
        [_joined(parts[each][0], reply, dataset.max_length)] for each, reply in zip(order, replies, strict=True)
    ]
    return ListedDataset(dataset, order, sequences)


def longest_mismatch(dataset: Dataset) -> int:
    """Return the most tokens that a mismatched conversation can have, which may be more than any row has."""
    return min(int((dataset.lengths - dataset.supervised).max() + dataset.supervised.max()), dataset.max_length)


def _prompt_and_reply(dataset: Dataset, conversation: int) -> tuple[Tokens, list[int]]:
    """Return what comes before a conversation's first supervised token, and the ids of its supervised tokens."""
    tokens = dataset.tokens(dataset.sequences_of(conversation)[0])
    supervised = np.flatnonzero(np.array(tokens.labels) != IGNORE_INDEX)
    prompt = Tokens.masked(tokens.input_ids[: supervised[0]])
    images = [image for image in tokens.images if image.at < supervised[0]]
    return replace(prompt, images=images), [tokens.input_ids[index] for index in supervised]


def _joined(prompt: Tokens, reply: list[int], max_length: int) -> Tokens:
    whole = Tokens([*prompt.input_ids, *reply], [*prompt.labels, *reply], prompt.images)
    cut = cut_to_fit(whole, max_length, whole_turns=False)
    assert cut, "The prompt had room for a token of its own reply."
    return cut
