"""The tokenized dataset, with the split into train and eval rows and the weighting of sources."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np
import pyarrow as pa

from finetune.chat.messages import Tokens
from finetune.data.cache import Entry
from finetune.data.findings import Findings, RowLocation
from finetune.data.sources import SourceFiles
from finetune.data.table import GOES_ON, OPENS_ROW, column_of, tokens_at
from finetune.errors import UserError

if TYPE_CHECKING:
    from finetune.data.prompts import PromptRow


@dataclass(frozen=True)
class TokenizedSource:
    """One entry of `data.train` or `data.eval`, with its tokens in the cache."""

    files: SourceFiles
    entry: Entry
    weight: float

    @property
    def findings(self) -> Findings:
        """What tokenizing counted and noticed in this source."""
        return self.entry.summary.findings


class RowPool:
    """The rows of several sources in one Arrow table, which has an entry for each sequence.

    `columns` names the columns that each prompt has for the rewards, if only as None.
    """

    def __init__(self, parts: Sequence[TokenizedSource], columns: Sequence[str] = ()) -> None:
        self.parts, self.columns = parts, columns
        self.table = pa.concat_tables([part.entry.table for part in parts])
        self.opens = column_of(self.table, "opens")
        self.row_starts = np.append(np.flatnonzero(self.opens == OPENS_ROW), len(self.table))
        self.digests = column_of(self.table, "digest")[self.row_starts[:-1]]
        self.token_digests = column_of(self.table, "token_digest")[self.row_starts[:-1]]
        part_ends = np.cumsum([len(part.entry.table) for part in parts])
        self.part_of_row = np.searchsorted(part_ends, self.row_starts[:-1], side="right")

    def __len__(self) -> int:
        return len(self.digests)

    def place_of(self, row: int) -> str:
        """Name the file and the line of a row, for a message."""
        place = RowLocation(*(self.table[name][int(self.row_starts[row])].as_py() for name in RowLocation._fields))
        return place.describe(self.parts[self.part_of_row[row]].files.labels)


class Dataset:
    """The given rows of a pool, in that order. A row may be listed more than once.

    A row has one conversation, unless it is a document that was cut into pieces, or a pair that KTO took apart. A
    conversation has one or more sequences. The arrays `lengths`, `supervised`, `images` and `sides` are [sequences],
    and hold each one's number of tokens, of supervised tokens and of images, and whether it is the rejected side of a
    pair. A prompt is a conversation of one sequence, with no supervised token.
    """

    def __init__(self, pool: RowPool, rows: np.ndarray) -> None:
        self.pool, self.rows = pool, rows
        starts, counts = pool.row_starts[rows], np.diff(pool.row_starts)[rows]
        self._entries = np.repeat(starts - (np.cumsum(counts) - counts), counts) + np.arange(counts.sum())
        self.lengths: np.ndarray = column_of(pool.table, "length")[self._entries]
        self.supervised: np.ndarray = column_of(pool.table, "supervised")[self._entries]
        self.images: np.ndarray = column_of(pool.table, "image_count")[self._entries]
        self.sides: np.ndarray = column_of(pool.table, "is_rejected")[self._entries]
        self.has_pairs = bool(self.sides.any())
        self.samples_per_conversation = 2 if self.has_pairs else 1
        self.has_prompts = not self.supervised.any()
        self.unit = "pair" if self.has_pairs else "prompt" if self.has_prompts else "conversation"
        self._first_sequence = np.append(np.flatnonzero(pool.opens[self._entries] != GOES_ON), len(self._entries))

    def __len__(self) -> int:
        """Count the conversations. Each piece of a document is one, and so is a pair."""
        return len(self._first_sequence) - 1

    @cached_property
    def fingerprint(self) -> str:
        """A hash of all that training sees of the rows. It does not depend on the files' paths or format."""
        return hashlib.sha256(self.pool.digests[self.rows].astype("<u8")).hexdigest()

    @cached_property
    def token_fingerprint(self) -> str:
        """A hash of the tokens and the images alone, without what only rewards see."""
        return hashlib.sha256(self.pool.token_digests[self.rows].astype("<u8")).hexdigest()

    @property
    def max_length(self) -> int:
        """The most tokens in a sequence: `data.max_length`, or the model's context if that is shorter."""
        return self.pool.parts[0].entry.summary.max_length

    @cached_property
    def desirable(self) -> np.ndarray | None:
        """Whether each conversation's reply is labelled as desirable, [conversations], or None if none has a label."""
        verdicts = column_of(self.pool.table, "verdict")[self._entries[self._first_sequence[:-1]]]
        return verdicts > 0 if verdicts.any() else None

    @property
    def has_reference(self) -> np.ndarray:
        """Whether each prompt has a reference, [conversations]."""
        return column_of(self.pool.table, "has_reference")[self._entries[self._first_sequence[:-1]]] > 0

    def prompt_row(self, conversation: int) -> "PromptRow":
        """Read what rewards get of a prompt from the cache. Each call gives new objects, which a reward may change."""
        # That module imports the chat formats, which a start from the cache does not need.
        from finetune.data.prompts import PromptRow

        sequence = int(self._first_sequence[conversation])
        text = self.pool.table["prompt_row"][int(self._entries[sequence])].as_py()
        return PromptRow.from_json(text, self.pool.columns, self.place_of(sequence))

    def by_conversation(self, counts: np.ndarray) -> np.ndarray:
        """Sum `counts`, [sequences], over each conversation."""
        return np.add.reduceat(counts, self._first_sequence[:-1], dtype=np.int64)

    def sequences_of(self, conversation: int) -> range:
        """Return the indices of a conversation's sequences."""
        return range(self._first_sequence[conversation], self._first_sequence[conversation + 1])

    def tokens(self, sequence: int) -> Tokens:
        """Read a sequence's ids, labels and images from the cache."""
        return tokens_at(self.pool.table, int(self._entries[sequence]))

    def place_of(self, sequence: int) -> str:
        """Name the file and the line that a sequence came from, for a message."""
        return self.pool.place_of(int(np.searchsorted(self.pool.row_starts, self._entries[sequence], side="right")) - 1)


# `Sampler` seeds its streams with the epoch. These numbers are far beyond any epoch.
_HOLD_OUT_STREAM, _WEIGHT_STREAM = 2**32 - 1, 2**32 - 2


def hold_out(pool: RowPool, fraction: float, seed: int) -> tuple[np.ndarray, np.ndarray]:
    """Split the rows into those for training and those for evaluation.

    Duplicate rows stay together, in train or in eval. At most one such group is split, to reach the requested size.
    """
    if len(pool) < 2:
        raise UserError("data.eval_fraction needs two rows or more, but the data has one. Remove the setting.")
    count = min(max(round(fraction * len(pool)), 1), len(pool) - 1)
    distinct, group_of_row = np.unique(pool.token_digests, return_inverse=True)
    order_of_group = np.random.RandomState([seed, _HOLD_OUT_STREAM]).permutation(len(distinct))
    shuffled = np.argsort(order_of_group[group_of_row], kind="stable")
    return np.sort(shuffled[count:]), np.sort(shuffled[:count])


def weighted(pool: RowPool, rows: np.ndarray, seed: int) -> np.ndarray:
    """Repeat rows by their source's weight. A weight of 2.5 takes each row twice, and a seeded half once more."""
    times = np.zeros(len(rows), dtype=np.int64)
    for index, part in enumerate(pool.parts):
        own = np.flatnonzero(pool.part_of_row[rows] == index)
        whole, more = divmod(max(round(part.weight * len(own)), 1), max(len(own), 1))
        times[own] = whole
        if more:
            times[np.random.RandomState([seed, _WEIGHT_STREAM, index]).permutation(own)[:more]] += 1
    return np.concatenate([rows[times > copy] for copy in range(times.max())])
