"""This reader takes Parquet and Arrow files, and removes the nulls that a table adds for the keys of other rows."""

import json
import re
from collections import Counter
from collections.abc import Callable, Iterator
from typing import IO, Any

import numpy as np
import pyarrow as pa

from finetune.data.formats.values import without_table_nulls
from finetune.data.limits import NESTING, ROW_CHARACTERS, ROW_TOO_LARGE
from finetune.data.readers.records import Record, UnreadableFile
from finetune.errors import brief

_PARQUET, _ARROW_FILE, _ARROW_STREAM = b"PAR1", b"ARROW1", b"\xff\xff\xff\xff"
_BATCH_ROWS, _BATCH_BYTES = 64, 1 << 24
_NO_TIME = re.compile(r" 00:00:00(\.0+)?$|\.0+$")

Converter = Callable[[Any], Any]


def is_arrow(magic: bytes, suffix: str) -> bool:
    """Return whether a file that starts with the bytes `magic` is Parquet or Arrow."""
    is_likely = magic.startswith((_PARQUET, _ARROW_STREAM)) and suffix in (".parquet", ".arrow")
    return is_likely or magic.startswith((_PARQUET + b"\x15", _ARROW_FILE))


def read_arrow(
    raw: IO[bytes], magic: bytes, *, keeps_types: bool = False, keeps_values: bool = False
) -> Iterator[Record]:
    """Yield a record for each row of a Parquet file, an Arrow file or an Arrow stream.

    With `keeps_types`, each record also has its numbers and dates as they are stored. With `keeps_values`, it has all
    its values as JSON would hold them.
    """
    container, number = "Parquet" if magic.startswith(_PARQUET) else "Arrow", 0
    try:
        for batch in _batches(raw, magic):
            names, converters = batch.schema.names, {field.name: _converter(field.type) for field in batch.schema}
            if len(converters) < len(names):
                repeated = Counter(names).most_common(1)[0][0]
                raise UnreadableFile(f"two columns are named {brief(repeated)}. Rename or remove one.")
            batch.validate(full=True)
            labels = list(map(_class_labels(batch.schema).get, names))
            stored = {
                name: column
                for name, column, classes in zip(names, batch.columns, labels, strict=True)
                if keeps_types and not classes and _is_number_or_date(column.type)
            }
            original, batch = batch, pa.RecordBatch.from_arrays(list(map(_as_written, batch.columns, labels)), names)
            step = _BATCH_ROWS if batch.nbytes < _BATCH_BYTES else 1
            for start in range(0, len(batch), step):
                piece = batch.slice(start, step)
                if (size := piece.nbytes // len(piece)) > ROW_CHARACTERS:
                    yield Record(row=(number := number + 1), problem=ROW_TOO_LARGE)
                    continue
                values = _json_rows(original.slice(start, step)) if keeps_values else [None] * len(piece)
                for index, (row, own) in enumerate(zip(piece.to_pylist(), values, strict=True), start):
                    columns = {name: None if value is None else converters[name](value) for name, value in row.items()}
                    # A slice would keep the whole column, and a scalar loses its nanoseconds when it is pickled.
                    typed = {name: column.take([index]) for name, column in stored.items()}
                    yield Record(container, 0, (number := number + 1), columns, size, typed=typed, stored=own)
    except (pa.ArrowException, ValueError, OverflowError, RecursionError) as error:
        reason = brief(str(error), 200)
        raise UnreadableFile(f"it cannot be read as {container} ({reason}). Copy or write it again.") from error


def _batches(raw: IO[bytes], magic: bytes) -> Iterator[pa.RecordBatch]:
    if magic.startswith(_ARROW_STREAM):
        yield from pa.ipc.open_stream(raw)
    elif magic.startswith(_ARROW_FILE):
        file = pa.ipc.open_file(raw)
        yield from map(file.get_batch, range(file.num_record_batches))
    else:
        from pyarrow.parquet import ParquetFile

        parquet = ParquetFile(raw, buffer_size=1 << 20, pre_buffer=False)
        for index in range(parquet.num_row_groups):
            group = parquet.metadata.row_group(index)
            # The metadata tells the size before anything is decompressed.
            if (size := group.total_byte_size // max(group.num_rows, 1)) > ROW_CHARACTERS:
                raise UnreadableFile(f"in row group {index + 1}, {ROW_TOO_LARGE}")
            rows = max(1, min(_BATCH_ROWS, _BATCH_BYTES // max(size, 1)))
            yield from parquet.iter_batches(rows, [index], use_threads=False)


def _json_rows(batch: pa.RecordBatch) -> list[Any]:
    """Return the rows as `datasets` gives them, except that a date is text, and that NaN is None."""
    columns = []
    for column in batch.columns:
        if pa.types.is_floating(column.type) or pa.types.is_decimal(column.type):
            columns.append([text and float(text) for text in _as_written(column, None).to_pylist()])
        else:
            convert = _converter(column.type, restores=False)
            columns.append([None if each is None else convert(each) for each in _as_written(column, None).to_pylist()])
    return [dict(zip(batch.schema.names, row, strict=True)) for row in zip(*columns, strict=True)]


def _is_number_or_date(kind: pa.DataType) -> bool:
    is_number = pa.types.is_integer(kind) or pa.types.is_floating(kind) or pa.types.is_decimal(kind)
    return is_number or (pa.types.is_temporal(kind) and not pa.types.is_interval(kind))


def _as_written(column: pa.Array, labels: list[str] | None) -> pa.Array:
    """Turn floats, dates and class numbers into text as a person would write it: `42`, not `42.0`."""
    if labels and pa.types.is_integer(column.type):
        return pa.array([dict(enumerate(labels)).get(index) for index in column.to_pylist()], pa.string())
    if pa.types.is_floating(column.type):
        numbers = column.to_numpy(zero_copy_only=False)
        texts = [None if np.isnan(number) else np.format_float_positional(number, trim="-") for number in numbers]
        return pa.array(texts, pa.string())
    if pa.types.is_temporal(column.type):
        texts = column.cast(pa.string()).to_pylist()
        return pa.array([text and _NO_TIME.sub("", text) for text in texts], pa.string())
    return column.cast(pa.string()) if pa.types.is_decimal(column.type) else column


def _class_labels(schema: pa.Schema) -> dict[str, list[str]]:
    """Return the class names of each `ClassLabel` column, which `datasets` stores in the schema's metadata."""
    try:
        features = json.loads((schema.metadata or {})[b"huggingface"])["info"]["features"]
        return {name: kind["names"] for name, kind in features.items() if isinstance(kind, dict) and "names" in kind}
    except (LookupError, TypeError, AttributeError, ValueError):
        return {}


def _converter(kind: pa.DataType, depth: int = 0, *, restores: bool = True) -> Converter:
    """Return a function that turns a non-null value of this Arrow type into what JSON would have held.

    With `restores`, it also undoes what a table does to objects of different shapes.
    """
    if depth > NESTING:
        raise UnreadableFile(f"its columns are nested over {NESTING} levels deep. Flatten them.")
    if pa.types.is_struct(kind):
        fields = {field.name: _converter(field.type, depth + 1, restores=restores) for field in kind}
        if not restores:
            return lambda value: {name: None if item is None else fields[name](item) for name, item in value.items()}
        return lambda value: {name: fields[name](item) for name, item in value.items() if item is not None}
    if pa.types.is_map(kind):
        entry = _converter(kind.item_type, depth + 1, restores=restores)
        return lambda value: {str(name): entry(item) for name, item in value if item is not None}
    if pa.types.is_list(kind) or pa.types.is_large_list(kind) or pa.types.is_fixed_size_list(kind):
        inner = _converter(kind.value_type, depth + 1, restores=restores)
        return lambda value: [None if item is None else inner(item) for item in value]
    if getattr(kind, "extension_name", "") == "arrow.json":
        return json.loads
    if depth and restores and pa.types.is_floating(kind):
        return without_table_nulls
    is_foreign = depth and (pa.types.is_temporal(kind) or pa.types.is_decimal(kind))
    return str if is_foreign else lambda value: value
