"""This is the one row reader, which training, `generate`, `eval` and `Model.generate` all use.

`read_chunks` cuts files into raw records (see `readers/`), and `RowReader` turns each record into a `Row`: a
conversation, a preference pair or a document (see `formats/`), whose images are files on this machine.
"""

import sys
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

from finetune.chat.messages import RowError
from finetune.config.schema import ReadOptions
from finetune.data.formats import Row, read_row
from finetune.data.images import ImageResolver
from finetune.data.readers import Record, read_file

# Chunks are small enough that rows with images, which are slow, spread over the worker processes.
_CHUNK_ROWS, _CHUNK_CHARACTERS = 256, 1 << 20


class RowReader:
    """Turns raw records into rows. `folder` is the data file's folder, where its images are looked for first.

    With `pairs`, a row may be a preference pair. Without it, such a row is an error.
    """

    def __init__(self, folder: Path, read_options: ReadOptions, *, pairs: bool) -> None:
        self._read_options, self._pairs = read_options, pairs
        self.images = ImageResolver(folder, read_options)

    def read(self, record: Record) -> Row | None:
        """Return the record's row, or None if it is empty. A bad row raises `RowError`, which names no location."""
        if record.problem:
            raise RowError(record.problem)
        return read_row(record.value, record.line, self._read_options, self.images.find, pairs=self._pairs)


@dataclass(frozen=True)
class Chunk:
    """Holds consecutive records of one file, which one worker process handles together."""

    file: int
    """The file's index among the source's files."""
    folder: Path
    records: list[Record]
    bytes_read: int
    """How many bytes of the file were read since the previous chunk, for the progress bar."""


def read_chunks(paths: list[Path], limit: int | None, read_options: ReadOptions) -> Iterator[Chunk]:
    """Yield the records of the files in order, a chunk at a time, and stop after `limit` records in all."""
    remaining = limit or sys.maxsize
    for index, path in enumerate(paths):
        records: list[Record] = []
        size = position = 0
        with path.open("rb") as raw:
            for record in islice(read_file(path, raw, read_options), remaining):
                records.append(record)
                size, remaining = size + record.size, remaining - 1
                if len(records) == _CHUNK_ROWS or size > _CHUNK_CHARACTERS:
                    yield Chunk(index, path.parent, records, raw.tell() - position)
                    records, size, position = [], 0, raw.tell()
        if records:
            yield Chunk(index, path.parent, records, path.stat().st_size - position)
