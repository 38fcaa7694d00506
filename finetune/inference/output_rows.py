"""This module makes the rows that `finetune generate` writes: our keys, and the input's columns beside them."""

import base64
import csv
import io
import json
import re
from collections.abc import Iterable
from dataclasses import asdict
from functools import cached_property
from typing import Any

import pyarrow as pa

from finetune.chat.replies import Reply
from finetune.inference.requests import Request, RequestSpool
from finetune.storage.digests import file_digest, json_digest

# A CSV file is resumed by how its rows end, so `key` must stay last.
OWN_KEYS = (
    *("row", "place", "question", "response", "token_ids", "finish_reason", "content", "reasoning", "tool_calls"),
    *("error", "reference", "reference_tool_calls", "key"),
)
_OWN_TYPES = {"row": pa.int64(), "token_ids": pa.list_(pa.int64())}
# JSON allows these characters unescaped, but some readers end a line at them.
_ESCAPE_LINE_BREAKS = {code: f"\\u{code:04x}" for code in (0x85, 0x2028, 0x2029)}
# Spreadsheets may skip blanks before a formula, and Chinese and Japanese ones accept full-width signs. Apostrophes
# are skipped too, so that the one which we add can be told from the user's own.
_FORMULA = re.compile(r"'*(?:[\t\r\n]|[\s\x00-\x1f\ufeff\u200b]*[=+\-@\uff1d\uff0b\uff0d\uff20])")
_NEGATIVE_NUMBER = re.compile(r"-[0-9]+(\.[0-9]+)?([eE][-+]?[0-9]+)?")


class OutputRows:
    """Makes the output rows of one job. `job` is a JSON value with all that decides the replies."""

    def __init__(self, requests: RequestSpool, job: Any) -> None:
        self.requests, self._job = requests, json_digest(job)
        self._renamed: dict[str, str] = {}
        for column in requests.columns:
            name = column
            while name in OWN_KEYS or (name != column and name in requests.columns):
                name = f"input_{name}"
            self._renamed[column] = name
        self.kept_names = list(self._renamed.values())
        """The output's names for the input's columns. One that clashes with a key of ours begins with `input_`."""
        self.names = [*OWN_KEYS, *self.kept_names]

    def key(self, request: Request) -> str:
        """Return a hash of the job and of the request, by which a later launch knows the row for its own."""
        prompt = request.prompt
        inputs = prompt and [prompt.input_ids, [file_digest(image.path) for image in prompt.images]]
        return json_digest([self._job, request.number, inputs, asdict(request.expected)])[:16]

    def own(self, request: Request, reply: Reply | None) -> dict[str, Any]:
        """Return our keys of a row. Without a reply, they have the input's error in its place."""
        row: dict[str, Any] = {"row": request.number + 1, "place": request.place, "question": request.asked}
        row |= asdict(reply) if reply else {"response": None, "token_ids": [], "finish_reason": "error"}
        row |= {} if reply else {"error": request.problem or "it is empty."}
        row["reference"] = "\n".join(turn.content for turn in request.reference) if request.reference else None
        return row | {"reference_tool_calls": list(map(asdict, request.expected.tool_calls)), "key": self.key(request)}

    def kept(self, request: Request) -> dict[str, Any]:
        """Return the input's columns of a row, under their names in the output."""
        return {self._renamed[column]: value for column, value in request.columns.items()}

    def _typed(self, request: Request) -> dict[str, pa.Scalar]:
        """Return the kept numbers and dates that came from a Parquet or Arrow file, in their own types."""
        return {self._renamed[column]: value[0] for column, value in (request.typed or {}).items()}

    @cached_property
    def parquet_schema(self) -> pa.Schema:
        """The columns of a Parquet file. One whose values are not all of one simple type holds text."""
        found: dict[str, set[pa.DataType]] = {name: set() for name in self.kept_names}
        for request in self.requests:
            for name, value in (self.kept(request) | self._typed(request)).items():
                if value is not None:
                    found[name].add(_arrow_type(value))
        types = _OWN_TYPES | {name: kinds.pop() for name, kinds in found.items() if len(kinds) == 1}
        return pa.schema([(_encodable(name), types.get(name, pa.string())) for name in self.names])

    def parquet_row(self, own: dict[str, Any], request: Request) -> dict[str, Any]:
        """Return our keys and the input's columns, with each value in the type of its column in `parquet_schema`."""
        values, typed, row = own | self.kept(request), self._typed(request), {}
        for name, column in zip(self.names, self.parquet_schema, strict=True):
            if column.type == pa.string():
                row[column.name] = None if values.get(name) is None else _as_text(values[name])
            else:
                row[column.name] = typed.get(name, values.get(name))
        return row

    def is_parquet_row_of(self, stored: dict[str, Any], request: Request) -> bool:
        """Tell whether a row of a Parquet file was written for this request, and has only the input's columns."""
        kept = {_encodable(name): value for name, value in self.kept(request).items()}
        typed = kept | {_encodable(name): value.as_py() for name, value in self._typed(request).items()}
        others = stored.keys() - OWN_KEYS
        is_same = all(
            _as_text(stored[name]) in (_as_text(kept.get(name)), _as_text(typed.get(name))) for name in others
        )
        return is_same and stored.keys() >= {*OWN_KEYS} and stored["key"] == self.key(request)


def as_json(value: Any) -> str:
    """Return a value as one line of JSON."""
    return _encodable(json.dumps(value, ensure_ascii=False, default=_as_text).translate(_ESCAPE_LINE_BREAKS))


def csv_record(values: Iterable[Any]) -> bytes:
    """Return one row of CSV. A cell that a spreadsheet could take for a formula gets an apostrophe before it."""
    cells = (
        f"'{text}" if _FORMULA.match(text) and not _NEGATIVE_NUMBER.fullmatch(text) else text
        for text in map(_as_text, values)
    )
    csv.writer(record := io.StringIO(), quoting=csv.QUOTE_ALL).writerow(cells)
    return record.getvalue().encode()


def _as_text(value: Any) -> str:
    """Return a value for a cell that holds text: bytes in Base64, and lists, objects and numbers as JSON."""
    if isinstance(value, bytes):
        return base64.b64encode(value).decode()
    if isinstance(value, dict | list | int | float):
        return as_json(value)
    return "" if value is None else _encodable(str(value))


def _encodable(text: str) -> str:
    """Escape the surrogates that a file's name or a damaged cell may hold. In JSON, the escapes mean the same."""
    return text.encode(errors="backslashreplace").decode()


def _arrow_type(value: Any) -> pa.DataType:
    if isinstance(value, pa.Scalar):
        return value.type
    if isinstance(value, bool):
        return pa.bool_()
    if isinstance(value, int) and -(2**63) <= value < 2**63:
        return pa.int64()
    return pa.float64() if isinstance(value, float) else pa.binary() if isinstance(value, bytes) else pa.string()
