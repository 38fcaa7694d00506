"""Reading and tokenizing one source into a folder of the cache."""

import json
import sys
from collections.abc import Callable, Iterator
from itertools import islice
from pathlib import Path

import pyarrow as pa

from finetune.config.schema import Reading
from finetune.data.cache import PROBLEMS, STAMPS, TABLE, Summary
from finetune.data.encoder import Chunk, Encoder
from finetune.data.files import read_file
from finetune.data.files.records import Record
from finetune.data.findings import Findings
from finetune.data.parallel import parallel_map
from finetune.data.table import SCHEMA

# Small enough that rows with images, which are slow, spread over the workers.
_CHUNK_ROWS, _CHUNK_CHARACTERS = 256, 1 << 20
_BATCH_BYTES = 1 << 24


def build(folder: Path, paths: list[Path], limit: int | None, encoder: Encoder, show: Callable[[float], None]) -> None:
    """`show` gets the share that is done."""
    findings, held, bytes_read = Findings(), [], 0
    size = sum(path.stat().st_size for path in paths) or 1
    with (
        pa.ipc.new_file(str(folder / TABLE), SCHEMA) as table,
        (folder / PROBLEMS).open("w") as problems,
        (folder / STAMPS).open("w") as stamps,
    ):
        for encoded in parallel_map(encoder, read_chunks(paths, limit, encoder.reading)):
            findings.add(encoded.findings)
            problems.writelines(json.dumps(problem) + "\n" for problem in encoded.findings.problems)
            stamps.write(json.dumps(encoded.stamps) + "\n" if encoded.stamps else "")
            held.append(encoded.batch)
            if sum(batch.get_total_buffer_size() for batch in held) > _BATCH_BYTES:
                table.write_batch(pa.concat_batches(held))
                held.clear()
            bytes_read, rows = bytes_read + encoded.bytes_read, findings.formats.total() + findings.bad_rows
            show(max(bytes_read / size, rows / limit if limit else 0))
        if held:
            table.write_batch(pa.concat_batches(held))
    Summary(findings, encoder.max_length).write(folder)


def read_chunks(paths: list[Path], limit: int | None, reading: Reading) -> Iterator[Chunk]:
    left = limit or sys.maxsize
    for index, path in enumerate(paths):
        records: list[Record] = []
        size = position = 0
        with path.open("rb") as raw:
            for record in islice(read_file(path, raw, reading), left):
                records.append(record)
                size, left = size + record.size, left - 1
                if len(records) == _CHUNK_ROWS or size > _CHUNK_CHARACTERS:
                    yield Chunk(index, path.parent, records, raw.tell() - position)
                    records, size, position = [], 0, raw.tell()
        if records:
            yield Chunk(index, path.parent, records, path.stat().st_size - position)
