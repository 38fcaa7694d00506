"""Tokenized conversations, memory-mapped from an Arrow file that all ranks of a machine share."""

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyarrow as pa
from datasets import Dataset

from finetune.chat.messages import Tokens

SCHEMA = pa.schema(
    {
        "conversation": pa.int64(),
        "input_ids": pa.list_(pa.int32()),
        "labels": pa.list_(pa.int32()),
        "image": pa.string(),
        "image_at": pa.int32(),
        "length": pa.int32(),
        "supervised": pa.int32(),
    }
)
"""A row for each sequence. A conversation's sequences are adjacent."""


@dataclass(frozen=True)
class Report:
    fingerprint: str
    """Of the ids, the labels and the images' bytes: the same wherever the files are."""
    largest_id: int
    shortened: list[int]
    """Lines that lost their last turns to `data.max_length`."""
    dropped: list[int]
    """Lines of which no whole turn fits."""


class Corpus:
    def __init__(self, table: Path, report: Report) -> None:
        self.report = report
        self._dataset = Dataset.from_file(str(table))
        columns = self._dataset.data
        self.lengths: np.ndarray = columns["length"].to_numpy()
        self.supervised: np.ndarray = columns["supervised"].to_numpy()
        self.has_image: np.ndarray = columns["image_at"].to_numpy() >= 0
        conversation = columns["conversation"].to_numpy()
        self._first_sequence = np.searchsorted(conversation, np.arange(conversation[-1] + 2))

    def __len__(self) -> int:
        """The number of conversations."""
        return len(self._first_sequence) - 1

    def sequences_of(self, conversations: Iterable[int]) -> list[int]:
        first = self._first_sequence
        return [sequence for index in conversations for sequence in range(first[index], first[index + 1])]

    def tokens(self, sequence: int) -> Tokens:
        row = self._dataset[sequence]
        return Tokens(row["input_ids"], row["labels"], Path(row["image"]) if row["image"] else None, row["image_at"])
