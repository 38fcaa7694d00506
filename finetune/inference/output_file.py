"""This is the output file of `finetune generate`, in JSON Lines, CSV or Parquet. A stopped job can resume it."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import islice
from pathlib import Path
from typing import IO, Any

from pyarrow import ArrowException, Table, parquet

from finetune.chat.replies import Reply
from finetune.errors import UserError
from finetune.inference.output_rows import OWN_KEYS, OutputRows, as_json, csv_record
from finetune.inference.requests import Request, RequestSpool
from finetune.storage.durable import explain_write_errors, sole_writer, staging_path, sync, try_lock

_ROW_GROUP_BYTES = 1 << 24


class OutputFile:
    """Appends replies to a JSON Lines file, and tells how far an earlier job got. Subclasses write the other formats.

    Each row has a `key`, a hash of the job's settings and of its input, so resuming needs nothing beside the file.
    """

    _rows: OutputRows

    def __init__(self, path: Path, file: IO[bytes], job: Any) -> None:
        self._path, self._file, self._job = path, file, job

    @staticmethod
    @contextmanager
    def opened(path: Path, job: Any, *, overwrite: bool = False) -> Iterator["OutputFile"]:
        """Open and lock the file for the block. `job` is a JSON value with all that decides the replies.

        The name gives the format, but a file that was begun as JSON Lines stays so. `overwrite` empties the file.
        """
        with _writable(path):
            path.parent.mkdir(parents=True, exist_ok=True)
            if path.exists() and not path.is_file():
                raise UserError(f"--output: {path} is not a regular file, so a job could not resume it. Name a file.")
            kind = _TABLES.get(path.suffix.lower(), OutputFile)
            if path.exists() and not overwrite:
                with path.open("rb") as stored:
                    kind = OutputFile if stored.read(1) == b"{" else kind
        with kind._locked(path) as file:
            output = kind(path, file, job)
            if overwrite:
                with _writable(path):
                    output._empty()
            yield output

    @property
    def is_misnamed(self) -> bool:
        """Whether the file's name promises another format than the one that it was begun in."""
        return not isinstance(self, _TABLES.get(self._path.suffix.lower(), OutputFile))

    def resume(self, requests: RequestSpool) -> int:
        """Return how many rows the file already holds, and remove a last one that was cut short.

        A row from another job raises `UserError`. This must be called before `write`.
        """
        self._rows = OutputRows(requests, self._job)
        done, remaining = 0, iter(requests)
        with Path(self._file.name).open("rb") as stored:
            size = self._read_header(stored)
            for record in self._records(stored):
                request = next(remaining, None)
                # After a power cut, a file may end in zeros where its last bytes were not yet on the disk.
                if request and self._is_cut_short(record.rstrip(b"\0"), request):
                    break
                if request is None or not self._belongs_to(record, request):
                    raise self._foreign(self._place(done + 1))
                done, size = done + 1, size + len(record)
        self._file.truncate(size)
        return done

    def write(self, request: Request, reply: Reply | None) -> None:
        """Append the row for one request. Without a reply, the row has the input's error in its place."""
        self._append(self._encode(self._rows.own(request, reply) | self._rows.kept(request)))

    def finish(self) -> None:
        """Complete the file, once it has every row."""
        with explain_write_errors(self._path):
            sync(self._path)

    @staticmethod
    @contextmanager
    def _locked(path: Path) -> Iterator[IO[bytes]]:
        """Yield the file to which rows are appended, with other jobs locked out."""
        with _writable(path):
            file = path.open("a+b", buffering=0)
        with file:
            if not try_lock(file):
                raise UserError(f"--output: another job is writing {path}. Wait for it, or name another file.")
            yield file

    def _empty(self) -> None:
        self._file.truncate(0)

    def _read_header(self, stored: IO[bytes]) -> int:
        """Read past what comes before the first row, and return its size."""
        return 0

    def _records(self, stored: IO[bytes]) -> Iterator[bytes]:
        """Yield each row's bytes. The last row may be incomplete."""
        yield from stored

    def _is_cut_short(self, record: bytes, request: Request) -> bool:
        """Tell whether a record is the start of this request's row. Anything else is the user's, and must stay."""
        opening = b'{"row": %d, "place": ' % (request.number + 1)
        return not record.endswith(b"\n") and opening.startswith(record[: len(opening)])

    def _belongs_to(self, record: bytes, request: Request) -> bool:
        try:
            line = json.loads(record)
            found = {name: as_json(value) for name, value in line.items() if name not in OWN_KEYS}
            wanted = {name: as_json(value) for name, value in self._rows.kept(request).items()}
            # A line from a release that kept none of the input's columns has nothing to compare.
            return line["key"] == self._rows.key(request) and (not found or wanted.items() <= found.items())
        except (ValueError, AttributeError, KeyError, RecursionError):
            return False

    def _encode(self, row: dict[str, Any]) -> bytes:
        return f"{as_json(row)}\n".encode()

    def _append(self, record: bytes) -> None:
        content = memoryview(record)
        with explain_write_errors(self._path):
            while content:
                content = content[self._file.write(content) :]

    def _place(self, number: int) -> str:
        return f"{self._file.name}:{number}"

    def _foreign(self, place: str) -> UserError:
        return UserError(
            f"--output: {place} is from another job: the input, the model or a setting differs. "
            "Name another file, or add --overwrite."
        )


class _CsvFile(OutputFile):
    """Appends replies to a CSV file. Every cell is quoted, so a row ends at a line break after paired quotes."""

    def _read_header(self, stored: IO[bytes]) -> int:
        header = csv_record(self._rows.names)
        if not header.startswith(found := stored.read(len(header))):
            raise self._foreign(f"the header of {self._path}")
        self._append(header[len(found) :])
        stored.seek(len(header))
        return len(header)

    def _records(self, stored: IO[bytes]) -> Iterator[bytes]:
        lines, quotes = [], 0
        for line in stored:
            lines.append(line)
            quotes += line.count(b'"')
            if line.endswith(b"\n") and quotes % 2 == 0:
                yield b"".join(lines)
                lines = []
        if lines:
            yield b"".join(lines)

    def _is_cut_short(self, record: bytes, request: Request) -> bool:
        # A stray quote in an edited row makes one record of all that follows it, which then holds the row's ending.
        is_open = not record.endswith(b"\n") or record.count(b'"') % 2 == 1
        opening = b'"%d","' % (request.number + 1)
        return is_open and opening.startswith(record[: len(opening)]) and self._ending(request) not in record

    def _belongs_to(self, record: bytes, request: Request) -> bool:
        return record.count(b'"') % 2 == 0 and record.endswith(self._ending(request))

    def _ending(self, request: Request) -> bytes:
        """Return the cells that end a request's row, and that do not depend on the reply."""
        kept = self._rows.kept(request)
        return b"," + csv_record([self._rows.key(request), *map(kept.get, self._rows.kept_names)])

    def _encode(self, row: dict[str, Any]) -> bytes:
        return csv_record(map(row.get, self._rows.names))

    def _place(self, number: int) -> str:
        return f"row {number} of {self._path}"


class _ParquetFile(OutputFile):
    """Keeps the replies in a hidden JSON Lines journal, because Parquet cannot be appended to, and converts it last."""

    _is_complete = False

    @staticmethod
    @contextmanager
    def _locked(path: Path) -> Iterator[IO[bytes]]:
        journal = path.with_name(f".{path.name}.journal")
        with sole_writer(path), OutputFile._locked(journal) as file:
            try:
                yield file
            finally:
                if not journal.stat().st_size:
                    journal.unlink()

    def _empty(self) -> None:
        self._path.unlink(missing_ok=True)
        super()._empty()

    def resume(self, requests: RequestSpool) -> int:
        """Also count the rows of a Parquet file that is there, such as one from a smaller `--limit`."""
        done, remaining, stored = super().resume(requests), iter(requests), 0
        for stored, row in enumerate(self._stored_rows(), 1):
            if (request := next(remaining, None)) is None or not self._rows.is_parquet_row_of(row, request):
                raise self._foreign(f"row {stored} of {self._path}")
        # If the input has gained a column, the file is written again with the replies that it has.
        self._is_complete = stored == len(requests) > 0 and len(row) == len(self._rows.names)
        if not self._is_complete:
            for row in islice(self._stored_rows(), done, None):
                self._append(self._encode({key: row[key] for key in OWN_KEYS}))
        return max(done, stored)

    def write(self, request: Request, reply: Reply | None) -> None:
        """Append the row to the journal. The input's columns are added when that is converted."""
        self._append(self._encode(self._rows.own(request, reply)))

    def finish(self) -> None:
        """Write the Parquet file atomically, and then drop the journal."""
        staged, schema = staging_path(self._path), self._rows.parquet_schema
        with explain_write_errors(self._path):
            if not self._is_complete:
                try:
                    with staged.open("wb") as file, parquet.ParquetWriter(file, schema) as writer:
                        for group in self._row_groups():
                            writer.write_table(Table.from_pylist(group, schema))
                    sync(staged)
                    staged.replace(self._path)
                    sync(self._path.parent)
                finally:
                    staged.unlink(missing_ok=True)
            self._file.truncate(0)

    def _row_groups(self) -> Iterator[list[dict[str, Any]]]:
        group, size = [], 0
        with Path(self._file.name).open("rb") as journal:
            for request, line in zip(self._rows.requests, journal, strict=True):
                group.append(self._rows.parquet_row(json.loads(line), request))
                if (size := size + len(line) + len(as_json(request.columns))) > _ROW_GROUP_BYTES:
                    yield group
                    group, size = [], 0
        yield from [group] if group else []

    def _stored_rows(self) -> Iterator[dict[str, Any]]:
        if not self._path.exists() or not self._path.stat().st_size:
            return
        try:
            with self._path.open("rb") as file:
                for batch in parquet.ParquetFile(file).iter_batches(256):
                    yield from batch.to_pylist()
        except (ArrowException, OSError) as error:
            raise self._foreign(str(self._path)) from error


_TABLES: dict[str, type[OutputFile]] = {".csv": _CsvFile, ".parquet": _ParquetFile}


@contextmanager
def _writable(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise UserError(f"--output: cannot write {path}: {error.strerror}. Name another file.") from error
