"""Tokenizing a source into the cache: choosing the turns that get loss, and fitting rows to `data.max_length`."""

import hashlib
import json
import sys
import unicodedata
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from itertools import islice, pairwise
from pathlib import Path

import numpy as np
import pyarrow as pa

from finetune.chat.messages import IGNORE_INDEX, Message, RowError, Tokens, last_reply_start
from finetune.chat.processor import Processor
from finetune.config.schema import DataSection, ReadOptions
from finetune.data import findings as events
from finetune.data.cache import PROBLEMS, STAMPS, TABLE, Summary
from finetune.data.findings import Findings, Problem, RowLocation
from finetune.data.formats import Row, read_row
from finetune.data.formats.columns import plain_name
from finetune.data.images import ImageResolver
from finetune.data.parallel import parallel_map
from finetune.data.readers import read_file
from finetune.data.readers.records import Record
from finetune.data.table import SCHEMA, TableBuilder
from finetune.storage.digests import Stamp


@dataclass(frozen=True)
class Chunk:
    file: int
    folder: Path
    records: list[Record]
    bytes_read: int
    """Of the file, since the chunk before."""


@dataclass(frozen=True)
class Encoded:
    batch: pa.RecordBatch
    findings: Findings
    stamps: dict[str, Stamp]
    bytes_read: int


@dataclass(frozen=True)
class RowTokenizer:
    processor: Processor
    data: DataSection
    read_options: ReadOptions
    pairs: bool = False

    @property
    def max_length(self) -> int:
        return min(self.data.max_length, self.processor.context or self.data.max_length)

    def __call__(self, chunk: Chunk) -> Encoded:
        table, findings = TableBuilder(), Findings()
        pictures = ImageResolver(chunk.folder, self.read_options)
        for record in chunk.records:
            place = RowLocation(chunk.file, record.line, record.row)
            try:
                if record.problem:
                    raise RowError(record.problem)
                if not (row := read_row(record.value, record.line, self.read_options, pictures.find, pairs=self.pairs)):
                    continue
                conversations, event = self.encode(row)
                digest = _digest(conversations, pictures)
            except RowError as error:
                findings.bad_rows += 1
                findings.problems.append(Problem(place, str(error), record.fatal))
                continue
            table.add(place, digest, conversations)
            findings.formats[f"{record.container}: {row.format}"] += 1
            findings.has_reasoning |= any(message.thinks for message in (*row.messages, *row.rejected))
            findings.unused.update(row.unused)
            findings.mapped.update(name for name in self.read_options.columns.values() if plain_name(name) in row.keys)
            for remark in filter(None, (event, record.remark, *self._remarks(row), _if_identical(conversations))):
                findings.note(remark, place)
        findings.largest_id, findings.failed_fetch = table.largest_id, pictures.failed_fetch
        return Encoded(table.batch(), findings, pictures.stamps, chunk.bytes_read)

    def encode(self, row: Row) -> tuple[list[list[Tokens]], str]:
        """The sequences of each conversation that the row becomes, and what its length cost it."""
        if self.pairs and not row.rejected:
            raise RowError(
                'it is no preference pair, which this objective needs. Give it a "chosen" and a "rejected" reply, '
                "set data.columns.chosen and data.columns.rejected, or set train.objective=sft."
            )
        if row.document:
            pieces = [[tokens] for tokens in self.processor.document(row.document, self.max_length)]
            return pieces, events.SPLIT * (len(pieces) > 1)
        chosen, event = self._fitted(row.messages)
        if not self.pairs:
            return [chosen] * bool(chosen), event
        rejected, other_event = self._fitted(row.rejected)
        # Without its last turns, a side may no longer be the better one, or the worse.
        if not (chosen and rejected) or events.CUT_TO_TURNS in (event, other_event):
            return [], events.DROPPED
        return [[*chosen, *(replace(tokens, is_rejected=True) for tokens in rejected)]], event or other_event

    def _fitted(self, messages: list[Message]) -> tuple[list[Tokens], str]:
        whole = self.processor.encode(_supervised(messages, self.data), self.max_length)
        if (length := max(tokens.length for tokens in whole)) <= self.max_length:
            return whole, ""
        if self.data.overlong == "error":
            raise RowError(
                f"it has {length:,} tokens, over the limit of {self.max_length:,}. "
                "Shorten it, raise data.max_length if the model's context allows, or change data.overlong."
            )
        turns = self.data.overlong == "turns"
        cut = [each for tokens in whole if (each := cut_to_fit(tokens, self.max_length, whole_turns=turns))]
        return (cut, events.CUT_TO_TURNS if turns else events.TRUNCATED) if cut else ([], events.DROPPED)

    def _remarks(self, row: Row) -> list[str]:
        remarks = []
        if (
            self.processor.format
            and not self.processor.format.keeps_reasoning
            and any(m.reasoning for m in row.messages)
        ):
            remarks.append("reasoning is left out, because thinking is off or the chat format has no place for it")
        special_tokens = self.processor.tokenizer.special_tokens
        replies = [message.content for message in row.messages if message.role == "assistant"]
        if "</think>" in special_tokens and any("</think>" in text and "<think>" not in text for text in replies):
            remarks.append("a reply has </think> but no <think>, so the text before it counts as reasoning")
        if "<tool_call>" in special_tokens and any("<tool_call>" in text for text in replies):
            remarks.append('a reply spells <tool_call>, which stays text (a call goes into "tool_calls")')
        pairs = pairwise(row.messages)
        if any(b.role == "observation" and a.role == "assistant" and not (a.calls or a.metadata) for a, b in pairs):
            remarks.append("a tool's result follows a reply that is plain text, not a call in the model's format")
        texts = (row.document, *(message.content for message in row.messages))
        if not all(unicodedata.is_normalized("NFC", text) for text in texts):
            remarks.append("the text is not in Unicode's usual form (separate accents, say), and is kept so")
        if any("\xa0" in text for text in texts):
            remarks.append("the text has no-break spaces, which are kept")
        return remarks


def _supervised(messages: list[Message], data: DataSection) -> list[Message]:
    """With loss on the turns that the recipe asks for. Raises if that leaves nothing to learn."""
    roles = [message.role for message in messages]
    if "assistant" not in roles:
        raise RowError("it has no assistant turn, so nothing to learn. Add the reply, or remove the row.")
    if data.supervise == "last":
        start = last_reply_start(messages)
        messages = [replace(message, has_loss=False) for message in messages[:start]] + messages[start:]
    first = next((index for index, message in enumerate(messages) if message.supervised), None)
    if first is None:
        raise RowError("no token is supervised, as its replies are left out of the loss. Give one weight 1.")
    if "user" not in roles[:first]:
        raise RowError('an assistant turn comes before any user turn. Add the question, or give that turn "weight": 0.')
    return messages


def _if_identical(conversations: list[list[Tokens]]) -> str:
    sequences = conversations[0] if conversations else []
    rejected = [replace(tokens, is_rejected=False) for tokens in sequences if tokens.is_rejected]
    return events.IDENTICAL * bool(rejected and rejected == sequences[: -len(rejected)])


def _digest(conversations: list[list[Tokens]], pictures: ImageResolver) -> int:
    """Of the ids, the labels and the images' bytes. Checkpoints store a hash of these, so it must not change."""
    digest = hashlib.sha256()
    for tokens in (tokens for sequences in conversations for tokens in sequences):
        digest.update(np.array([len(tokens.input_ids), *tokens.input_ids, *tokens.labels], dtype="<i4").data)
        for image in tokens.images:
            digest.update(f"{pictures.digest(image.path)}{image.vectors}".encode())
    return int.from_bytes(digest.digest()[:8], "little")


def cut_to_fit(tokens: Tokens, max_length: int, *, whole_turns: bool) -> Tokens | None:
    """None if no supervised token is left. A cut ends on one, so never inside an image, and adds no stop token."""
    if tokens.length <= max_length:
        return tokens
    end = max_length
    for image in tokens.images:
        if image.at < end:
            end = max(end - (image.vectors - 1), image.at)
    labels = tokens.labels
    while end > 0 and (labels[end - 1] == IGNORE_INDEX or (whole_turns and labels[end] != IGNORE_INDEX)):
        end -= 1
    images = [image for image in tokens.images if image.at < end]
    return Tokens(tokens.input_ids[:end], labels[:end], images) if end else None


# Small enough that rows with images, which are slow, spread over the workers.
_CHUNK_ROWS, _CHUNK_CHARACTERS = 256, 1 << 20
_BATCH_BYTES = 1 << 24


def build(
    folder: Path, paths: list[Path], limit: int | None, encoder: RowTokenizer, show: Callable[[float], None]
) -> None:
    """`show` gets the share that is done."""
    findings, held, bytes_read = Findings(), [], 0
    size = sum(path.stat().st_size for path in paths) or 1
    with (
        pa.ipc.new_file(str(folder / TABLE), SCHEMA) as table,
        (folder / PROBLEMS).open("w") as problems,
        (folder / STAMPS).open("w") as stamps,
    ):
        for encoded in parallel_map(encoder, read_chunks(paths, limit, encoder.read_options)):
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


def read_chunks(paths: list[Path], limit: int | None, read_options: ReadOptions) -> Iterator[Chunk]:
    left = limit or sys.maxsize
    for index, path in enumerate(paths):
        records: list[Record] = []
        size = position = 0
        with path.open("rb") as raw:
            for record in islice(read_file(path, raw, read_options), left):
                records.append(record)
                size, left = size + record.size, left - 1
                if len(records) == _CHUNK_ROWS or size > _CHUNK_CHARACTERS:
                    yield Chunk(index, path.parent, records, raw.tell() - position)
                    records, size, position = [], 0, raw.tell()
        if records:
            yield Chunk(index, path.parent, records, path.stat().st_size - position)
