"""Token sequences in Arrow: written in batches, and read through a memory map that the ranks of a machine share."""

import json
from array import array
from pathlib import Path

import numpy as np
import pyarrow as pa

from finetune.chat.messages import IGNORE_INDEX, PlacedImage, Tokens
from finetune.data.findings import RowLocation

GOES_ON, OPENS_CONVERSATION, OPENS_ROW = range(3)
_FACTS = {
    "opens": pa.int8(),
    "digest": pa.uint64(),
    "file": pa.int32(),
    "line": pa.int64(),
    "row": pa.int64(),
    "length": pa.int32(),
    "supervised": pa.int32(),
    "image_count": pa.int32(),
    "is_rejected": pa.int8(),
    "images": pa.string(),
}
SCHEMA = pa.schema(_FACTS | {"input_ids": pa.list_(pa.int32()), "has_loss": pa.list_(pa.bool_())})
"""An entry for each sequence. A row is one conversation, or the pieces of a document. The digest is the row's."""


class TableBuilder:
    def __init__(self) -> None:
        self._facts: list[tuple[int | str, ...]] = []
        self._ids, self._labels, self._offsets = array("i"), array("i"), [0]

    def add(self, place: RowLocation, digest: int, conversations: list[list[Tokens]]) -> None:
        for number, sequences in enumerate(conversations):
            for index, tokens in enumerate(sequences):
                opens = GOES_ON if index else OPENS_CONVERSATION if number else OPENS_ROW
                counts = (tokens.length, tokens.supervised, len(tokens.images), int(tokens.is_rejected))
                images = json.dumps(tokens.images, default=str) if tokens.images else ""
                self._facts.append((opens, digest, *place, *counts, images))
                self._ids.fromlist(tokens.input_ids)
                self._labels.fromlist(tokens.labels)
                self._offsets.append(len(self._ids))

    @property
    def largest_id(self) -> int:
        return int(np.asarray(self._ids).max(initial=0))

    def batch(self) -> pa.RecordBatch:
        facts = [pa.array([entry[index] for entry in self._facts], kind) for index, kind in enumerate(_FACTS.values())]
        offsets = pa.array(self._offsets, pa.int32())
        values = (np.asarray(self._ids), np.asarray(self._labels) != IGNORE_INDEX)
        lists = [pa.ListArray.from_arrays(offsets, pa.array(each)) for each in values]
        return pa.RecordBatch.from_arrays([*facts, *lists], schema=SCHEMA)


def map_table(path: Path) -> pa.Table:
    return pa.ipc.open_file(pa.memory_map(str(path))).read_all()


def column_of(table: pa.Table, name: str) -> np.ndarray:
    # Arrow's own `to_numpy` imports pandas, which takes longer than all else in a start from the cache.
    kind = table.schema.field(name).type
    dtype = np.dtype(f"{'u' if pa.types.is_unsigned_integer(kind) else 'i'}{kind.bit_width // 8}")
    return np.concatenate([np.empty(0, dtype), *(np.from_dlpack(chunk) for chunk in table[name].chunks if len(chunk))])


def tokens_at(table: pa.Table, index: int) -> Tokens:
    (entry,) = table.slice(index, 1).to_pylist()
    ids = entry["input_ids"]
    labels = [token if has_loss else IGNORE_INDEX for token, has_loss in zip(ids, entry["has_loss"], strict=True)]
    images = [PlacedImage(Path(path), *rest) for path, *rest in json.loads(entry["images"] or "[]")]
    return Tokens(ids, labels, images, bool(entry["is_rejected"]))
