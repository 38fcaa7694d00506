"""The work on one chunk of a file: read each row, tokenize it, and fit it to the length."""

import hashlib
import unicodedata
from dataclasses import dataclass, replace
from itertools import pairwise
from pathlib import Path

import numpy as np
import pyarrow as pa

from finetune.chat.codec import ChatCodec
from finetune.chat.messages import Message, RowError, Tokens, last_reply_start
from finetune.config.schema import DataSection, Reading
from finetune.data import findings as events
from finetune.data.files.records import Record
from finetune.data.findings import Findings, Place, Problem
from finetune.data.lengths import cut_to_fit
from finetune.data.pictures import Pictures
from finetune.data.rows import Row, read_row
from finetune.data.rows.columns import plain_name
from finetune.data.table import TableBuilder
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
class Encoder:
    codec: ChatCodec
    data: DataSection
    reading: Reading
    pairs: bool = False

    @property
    def max_length(self) -> int:
        return min(self.data.max_length, self.codec.context or self.data.max_length)

    def __call__(self, chunk: Chunk) -> Encoded:
        table, findings = TableBuilder(), Findings()
        pictures = Pictures(chunk.folder, self.reading)
        for record in chunk.records:
            place = Place(chunk.file, record.line, record.row)
            try:
                if record.problem:
                    raise RowError(record.problem)
                if not (row := read_row(record.value, record.line, self.reading, pictures.find, pairs=self.pairs)):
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
            findings.mapped.update(name for name in self.reading.columns.values() if plain_name(name) in row.keys)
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
            pieces = [[tokens] for tokens in self.codec.document(row.document, self.max_length)]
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
        whole = self.codec.encode(_supervised(messages, self.data), self.max_length)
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
        if self.codec.format and not self.codec.format.keeps_reasoning and any(m.reasoning for m in row.messages):
            remarks.append("reasoning is left out, because thinking is off or the chat format has no place for it")
        controls = self.codec.tokenizer.controls
        replies = [message.content for message in row.messages if message.role == "assistant"]
        if "</think>" in controls and any("</think>" in text and "<think>" not in text for text in replies):
            remarks.append("a reply has </think> but no <think>, so the text before it counts as reasoning")
        if "<tool_call>" in controls and any("<tool_call>" in text for text in replies):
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


def _digest(conversations: list[list[Tokens]], pictures: Pictures) -> int:
    """Of the ids, the labels and the images' bytes. Checkpoints store a hash of these, so it must not change."""
    digest = hashlib.sha256()
    for tokens in (tokens for sequences in conversations for tokens in sequences):
        digest.update(np.array([len(tokens.input_ids), *tokens.input_ids, *tokens.labels], dtype="<i4").data)
        for image in tokens.images:
            digest.update(f"{pictures.digest(image.path)}{image.vectors}".encode())
    return int.from_bytes(digest.digest()[:8], "little")
