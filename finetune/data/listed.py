"""Datasets that a run derives from its data, such as sampled replies. They are packed like any other."""

from collections.abc import Sequence

import numpy as np

from finetune.chat.messages import Tokens
from finetune.data.dataset import Dataset


class DerivedDataset(Dataset):
    """A dataset whose conversations each stem from one of `origin`, which messages about them then name."""

    def __init__(self, origin: Dataset, conversations: Sequence[int], sizes: Sequence[int], samples: int) -> None:
        """`sizes` counts the sequences of each conversation. With several `samples`, each sequence is one."""
        self.pool, self.has_pairs, self.unit = origin.pool, False, origin.unit
        self.origin, self.origin_conversations, self.samples_per_conversation = origin, conversations, samples
        self._first_sequence = np.append(0, np.cumsum(sizes))
        self.sides = np.arange(self._first_sequence[-1]) % samples

    def place_of(self, sequence: int) -> str:
        """Name the file and the line of the row that a sequence stems from."""
        return self.origin.place_of(self._origin_of(sequence))

    def _origin_of(self, sequence: int) -> int:
        """Return the first sequence of the conversation in `origin` that a sequence stems from."""
        conversation = int(np.searchsorted(self._first_sequence, sequence, side="right")) - 1
        return self.origin.sequences_of(self.origin_conversations[conversation])[0]


class ListedDataset(DerivedDataset):
    """Sequences that are held in memory."""

    def __init__(
        self, origin: Dataset, conversations: Sequence[int], sequences: Sequence[Sequence[Tokens]], samples: int = 1
    ) -> None:
        """`sequences` has those of each new conversation, and `conversations` says which of `origin` it stems from."""
        super().__init__(origin, conversations, list(map(len, sequences)), samples)
        self._sequences = [tokens for own in sequences for tokens in own]
        counts = [(tokens.length, tokens.num_supervised, len(tokens.images)) for tokens in self._sequences]
        self.lengths, self.supervised, self.images = np.array(counts).T

    def tokens(self, sequence: int) -> Tokens:
        """Return a sequence's ids, labels and images."""
        return self._sequences[sequence]
