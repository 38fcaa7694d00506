"""Checking and tokenizing a data file once, into a cache that later starts and the other ranks reuse."""

import hashlib
import json
import os
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from filelock import FileLock

from finetune.chat.codec import ChatCodec
from finetune.chat.images import open_image
from finetune.chat.messages import NO_LOSS, RowError, Tokens
from finetune.data.corpus import SCHEMA, Corpus, Report
from finetune.data.lengths import whole_turns_that_fit
from finetune.data.rows import parse_row, read_lines
from finetune.errors import MOST_LISTED, UserError, listing
from finetune.storage.digests import file_digest, json_digest
from finetune.storage.durable import building, explain_write_errors

_ROWS_PER_BATCH = 1000


def cache_folder() -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "glm-finetune")
    return Path(os.environ.get("FINETUNE_CACHE") or default).expanduser()


def prepare(path: Path, codec: ChatCodec, codec_fingerprint: str, max_length: int) -> Corpus:
    package = Path(__file__).parent.parent
    code = [file_digest(file) for file in sorted(package.rglob("*.py"))]
    # Image paths are resolved against the file's folder and the working directory.
    key = json_digest([str(path.absolute()), str(Path.cwd()), file_digest(path), codec_fingerprint, max_length, code])
    entry = cache_folder() / "data" / key[:32]
    with explain_write_errors(entry):
        entry.parent.mkdir(parents=True, exist_ok=True)
    # The other ranks wait on a file lock, which unlike a collective has no timeout.
    with FileLock(entry.with_suffix(".lock")):
        if not _is_current(entry):
            with building(entry) as staged:
                _tokenize(path, codec, max_length, staged)
        return Corpus(entry / "sequences.arrow", Report(**json.loads((entry / "report.json").read_text())))


def _stamp(path: str) -> list[int]:
    status = Path(path).stat()
    return [status.st_size, status.st_mtime_ns]


def _is_current(entry: Path) -> bool:
    try:
        stamps = json.loads((entry / "images.json").read_text())
        return (entry / "sequences.arrow").exists() and all(_stamp(image) == stamp for image, stamp in stamps.items())
    except (OSError, ValueError):
        return False


class _Table:
    """Writes sequences in batches, and fingerprints them on the way."""

    def __init__(self, writer: Any, codec: ChatCodec) -> None:
        self._writer, self._codec = writer, codec
        self._pending: list[dict[str, Any]] = []
        self.conversations = self.largest_id = 0
        self.digest = hashlib.sha256()
        self.image_digests: dict[str, str] = {}

    def check_image(self, image: Path) -> None:
        if str(image) not in self.image_digests:
            open_image(image)
            self.image_digests[str(image)] = file_digest(image)

    def add(self, sequences: list[Tokens]) -> None:
        for tokens in sequences:
            image = str(tokens.image or "")
            numbers = [self.conversations, len(tokens.input_ids), *tokens.input_ids, *tokens.labels]
            self.digest.update(np.array(numbers, dtype="<i8").tobytes() + self.image_digests.get(image, "").encode())
            self.largest_id = max(self.largest_id, *tokens.input_ids)
            supervised = len(tokens.labels) - tokens.labels.count(NO_LOSS)
            counts = {
                "conversation": self.conversations,
                "length": self._codec.length(tokens),
                "supervised": supervised,
            }
            self._pending.append(vars(tokens) | counts | {"image": image})
        self.conversations += 1
        if len(self._pending) >= _ROWS_PER_BATCH:
            self.flush()

    def flush(self) -> None:
        if self._pending:
            self._writer.write_batch(pa.RecordBatch.from_pylist(self._pending, SCHEMA))
            self._pending.clear()


def _tokenize(path: Path, codec: ChatCodec, max_length: int, folder: Path) -> None:
    problems, bad_rows = [], 0
    shortened: list[int] = []
    dropped: list[int] = []
    with pa.ipc.new_stream(str(folder / "sequences.arrow"), SCHEMA) as writer:
        table = _Table(writer, codec)
        for number, line in read_lines(path):
            try:
                sequences = codec.encode(parse_row(line, path.parent))
                for image in {tokens.image for tokens in sequences if tokens.image}:
                    table.check_image(image)
            except RowError as error:
                bad_rows += 1
                if bad_rows <= MOST_LISTED:
                    problems.append(f"{path}:{number}: {error}")
                continue
            fitting = [cut for tokens in sequences if (cut := whole_turns_that_fit(tokens, codec, max_length))]
            if fitting != sequences:
                (shortened if fitting else dropped).append(number)
            if fitting:
                table.add(fitting)
        table.flush()
    if problems:
        raise UserError(f"{path} has {bad_rows:,} bad row{'s' * (bad_rows > 1)}:\n{listing(problems, bad_rows)}")
    if dropped and not table.conversations:
        raise UserError(
            f"{path}: no conversation has a whole reply within {max_length:,} tokens. "
            "Raise data.max_length, if the model's context is longer than that, or shorten the rows."
        )
    if not table.conversations:
        raise UserError(f"{path} holds no conversation.")
    (folder / "report.json").write_text(
        json.dumps(asdict(Report(table.digest.hexdigest(), table.largest_id, shortened, dropped)))
    )
    (folder / "images.json").write_text(json.dumps({image: _stamp(image) for image in table.image_digests}))
