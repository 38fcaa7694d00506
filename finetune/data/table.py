"""Tokenized sequences are stored in an Arrow table, which the ranks of a machine share through a memory map.

The table has no `labels` column. A label is either its own token id or `IGNORE_INDEX`, so one bit for each token is
enough: `loss_mask` is true where the token gets loss, and `tokens_at` makes the labels from it again.
"""

import json
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from finetune.chat.messages import IGNORE_INDEX, PlacedImage, Tokens
from finetune.data.findings import RowLocation

GOES_ON, OPENS_CONVERSATION, OPENS_ROW = range(3)
"""The `opens` column says whether a sequence continues a conversation, starts one, or also starts a row."""
SCHEMA = pa.schema(
    {
        "opens": pa.int8(),
        "digest": pa.uint64(),
        "token_digest": pa.uint64(),
        "file": pa.int32(),
        "line": pa.int64(),
        "row": pa.int64(),
        "length": pa.int32(),
        "supervised": pa.int32(),
        "image_count": pa.int32(),
        "is_rejected": pa.int8(),
        "verdict": pa.int8(),
        "has_reference": pa.int8(),
        "prompt_row": pa.string(),
        "images": pa.string(),
        "input_ids": pa.list_(pa.int32()),
        "loss_mask": pa.list_(pa.bool_()),
    }
)
"""The table has one entry for each sequence. The digests, `file`, `line` and `row` describe the row that it came from.

`verdict` is 1 for a reply that is labelled as desirable, -1 for an undesirable one, and 0 without a label.
"""


class EncodedRow(NamedTuple):
    """Holds what the table stores of one row."""

    conversations: list[list[Tokens]]
    """A row is one conversation, or several if it is a document in pieces or a pair that was taken apart."""
    digest: int
    """A hash of all that training sees of the row."""
    token_digest: int
    """A hash of its tokens and images alone, by which duplicates are found."""
    labels: Sequence[bool] = ()
    """Whether each conversation's reply is desirable, if the objective asks."""
    prompt_row: str = ""
    """The `PromptRow` as JSON, if the row is a prompt."""
    has_reference: bool = False


def table_entries(
    location: RowLocation, row: EncodedRow, image_digest: Callable[[Path], str]
) -> Iterator[dict[str, Any]]:
    """Yield the table's entries for one row."""
    for number, sequences in enumerate(row.conversations):
        for index, tokens in enumerate(sequences):
            images = [image._replace(digest=image_digest(image.path)[:16]) for image in tokens.images]
            yield {
                "opens": GOES_ON if index else OPENS_CONVERSATION if number else OPENS_ROW,
                "digest": row.digest,
                "token_digest": row.token_digest,
                **location._asdict(),
                "length": tokens.length,
                "supervised": tokens.num_supervised,
                "image_count": len(tokens.images),
                "is_rejected": int(tokens.is_rejected),
                "verdict": (1 if row.labels[number] else -1) if row.labels else 0,
                "has_reference": int(row.has_reference),
                "prompt_row": row.prompt_row,
                "images": json.dumps(images, default=str) if images else "",
                "input_ids": np.array(tokens.input_ids, np.int32),
                "loss_mask": np.array(tokens.labels, np.int32) != IGNORE_INDEX,
            }


def map_table(path: Path) -> pa.Table:
    """Open a stored table through a memory map, without copying it into memory."""
    return pa.ipc.open_file(pa.memory_map(str(path))).read_all()


def column_of(table: pa.Table, name: str) -> np.ndarray:
    """Return an integer column as an array of shape `[sequences]`."""
    # Arrow's own `to_numpy` imports pandas, which takes longer than all else in a start from the cache.
    kind = table.schema.field(name).type
    dtype = np.dtype(f"{'u' if pa.types.is_unsigned_integer(kind) else 'i'}{kind.bit_width // 8}")
    return np.concatenate([np.empty(0, dtype), *(np.from_dlpack(chunk) for chunk in table[name].chunks if len(chunk))])


def tokens_at(table: pa.Table, index: int) -> Tokens:
    """Return one sequence of the table, with `IGNORE_INDEX` as the label of each masked token."""
    (entry,) = table.select(["input_ids", "loss_mask", "images", "is_rejected"]).slice(index, 1).to_pylist()
    input_ids, loss_mask = entry["input_ids"], entry["loss_mask"]
    labels = [token if has_loss else IGNORE_INDEX for token, has_loss in zip(input_ids, loss_mask, strict=True)]
    images = [PlacedImage(Path(path), *rest) for path, *rest in json.loads(entry["images"] or "[]")]
    return Tokens(input_ids, labels, images, bool(entry["is_rejected"]))
