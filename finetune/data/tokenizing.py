r"""This module tokenizes rows into `input_ids` and `labels`, fits them to `data.max_length`, and writes the cache.

The labels are the loss mask: `labels[i]` is `input_ids[i]` where that token gets loss, and `IGNORE_INDEX` (-100) where
it is masked. They are not shifted here. A conversation gets its labels in three steps:

1. `_mask_replies` decides which replies get loss. All do, except those that the row itself masks (`"weight": 0`, the
   turns of a prompt that is a list of messages, what both sides of a preference pair share) and, under
   `data.supervise=last`, all but the last. System, user and tool turns are always masked.
2. `Processor.encode` renders the chat format. It labels the tokens of each of those replies, with the token that ends
   it, and masks all the others.
3. `cut_to_fit` shortens a sequence that is too long, so that it ends on a token with loss.

For example, in GLM-4's format, where `<|user|>` ends a reply:

    input_ids  [gMASK]  <sop>  <|user|>  \n    Hi    <|assistant|>  \n  Hello  <|user|>
    labels     -100     -100   -100      -100  -100  -100           \n  Hello  <|user|>
"""

import hashlib
import json
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from finetune.chat.messages import IGNORE_INDEX, Message, RowError, Tokens, last_reply_start
from finetune.chat.processor import Processor
from finetune.config.schema import DataSection, ReadOptions
from finetune.data import findings as events
from finetune.data.cache import PROBLEMS, TABLE, OnProgress, Summary
from finetune.data.eviction import STAMPS
from finetune.data.findings import Findings, Problem, RowLocation
from finetune.data.formats import Row
from finetune.data.formats.columns import normalize_name
from finetune.data.formats.purposes import LabelReadOptions, RolloutReadOptions
from finetune.data.images import ImageResolver
from finetune.data.parallel import parallel_map
from finetune.data.prompts import PromptRow, prompt_tokens, split_reply
from finetune.data.readers import Record
from finetune.data.remarks import remarks
from finetune.data.rows import Chunk, RowReader, read_chunks
from finetune.data.table import SCHEMA, EncodedRow, table_entries
from finetune.storage.digests import Stamp

_BATCH_BYTES = 1 << 24
_CONTINUED = (
    "the prompt is a document, which the model continues without its chat template "
    "(to ask it as a question, set data.columns.prompt=text)"
)


@dataclass(frozen=True)
class TokenizedChunk:
    """Holds what a worker process returns for one chunk of records."""

    batch: pa.RecordBatch
    findings: Findings
    stamps: dict[str, Stamp]
    bytes_read: int


@dataclass(frozen=True)
class RowTokenizer:
    """Tokenizes rows for one model and one recipe. With `pairs`, every row must be a preference pair.

    The type of `read_options` says whether the rows are prompts, or labelled replies: see `formats/purposes.py`.
    """

    processor: Processor
    data: DataSection
    read_options: ReadOptions
    pairs: bool = False

    @property
    def max_length(self) -> int:
        """The most tokens in a sequence: `data.max_length`, or the model's context if that is shorter."""
        if not (context := self.processor.context):
            return self.data.max_length
        # A prompt must leave room for a reply.
        return min(self.data.max_length, context - 1 if self._reads_prompts else context)

    @cached_property
    def _reads_prompts(self) -> bool:
        return isinstance(self.read_options, RolloutReadOptions)

    @cached_property
    def _reads_labels(self) -> bool:
        return isinstance(self.read_options, LabelReadOptions)

    def __call__(self, chunk: Chunk) -> TokenizedChunk:
        """Read and tokenize a chunk of records. A bad row raises nothing, and is listed in the findings."""
        entries: list[dict[str, Any]] = []
        findings, columns = Findings(), self.read_options.named_columns.values()
        # A prompt is taken from a pair's chosen side, and KTO takes a pair apart, unless the recipe names one reply.
        reads_pairs = (self._reads_prompts or self._reads_labels) and "response" not in self.read_options.named_columns
        reader = RowReader(chunk.folder, self.read_options, pairs=self.pairs or reads_pairs)
        for record in chunk.records:
            place = RowLocation(chunk.file, record.line, record.row)
            try:
                if not (row := reader.read(record)):
                    continue
                encoded, event = self._encode_row(row, record, reader.images, findings)
            except RowError as error:
                findings.bad_rows += 1
                findings.problems.append(Problem(place, str(error), record.fatal))
                continue
            entries += table_entries(place, encoded, reader.images.digest)
            findings.formats[f"{record.container}: {row.format}"] += 1
            findings.has_reasoning |= any(message.thinks for message in (*row.messages, *row.rejected))
            findings.unused.update(row.unused)
            findings.mapped.update(name for name in columns if normalize_name(name) in row.keys)
            for remark in filter(None, (event, *record.remarks, *row.remarks, *self._remarks(row))):
                findings.note(remark, place)
            if _has_identical_sides(encoded.conversations, is_unpaired=bool(encoded.labels)):
                findings.note(events.IDENTICAL, place)
        findings.largest_id = max((int(entry["input_ids"].max()) for entry in entries), default=0)
        findings.failed_fetch = reader.images.failed_fetch
        findings.takes_images = self.processor.images is not None
        batch = pa.RecordBatch.from_pylist(entries, SCHEMA)
        return TokenizedChunk(batch, findings, reader.images.stamps, chunk.bytes_read)

    def _encode_row(
        self, row: Row, record: Record, images: ImageResolver, findings: Findings
    ) -> tuple[EncodedRow, str]:
        """Return what the cache stores of a row, and an event if the row was too long."""
        if self._reads_prompts:
            conversations, event = self._encode_prompt(row)
            prompt, digest = PromptRow.of(row, record), _digest(conversations, images)
            findings.columns |= dict.fromkeys(prompt.columns)
            whole = _digest_with(digest, prompt.digested())
            return EncodedRow(conversations, whole, digest, (), prompt.to_json(), prompt.reference is not None), event
        if self._reads_labels:
            conversations, labels, event = self._encode_labelled(row)
            digest = _digest(conversations, images)
            return EncodedRow(conversations, _digest_with(digest, json.dumps(labels)), digest, labels), event
        conversations, event = self.encode(row)
        digest = _digest(conversations, images)
        return EncodedRow(conversations, digest, digest), event

    def _remarks(self, row: Row) -> list[str]:
        if not self._reads_prompts:
            return list(remarks(row, self.processor))
        # A reference is never tokenized, so nothing in its text can be misread.
        found = list(remarks(replace(row, messages=list(split_reply(row.messages)[0])), self.processor))
        return [*found, _CONTINUED] if row.document and self.processor.format else found

    def _encode_prompt(self, row: Row) -> tuple[list[list[Tokens]], str]:
        """Return the row's prompt as one conversation, or as none if it is too long. Half a question is no question."""
        tokens = prompt_tokens(row, self.processor)
        if tokens.length <= self.max_length:
            return [[tokens]], ""
        if self.data.overlong == "error":
            raise RowError(
                f"its prompt has {tokens.length:,} tokens, over the limit of {self.max_length:,}. Shorten it, raise "
                "data.max_length if the model's context allows, or set data.overlong=turns to drop such rows."
            )
        return [], events.DROPPED

    def _encode_labelled(self, row: Row) -> tuple[list[list[Tokens]], list[bool], str]:
        """Return a labelled row as one conversation, or a pair as two, with their labels and any event."""
        sides = [(row.messages, True), (row.rejected, False)] if row.rejected else [(row.messages, bool(row.label))]
        conversations, labels, event = [], [], ""
        for messages, label in sides:
            sequences, own_event = self._encode_messages(_only_last_reply(messages))
            # The label is about the whole reply, and not about its first turns.
            if sequences and own_event != events.CUT_TO_TURNS:
                conversations.append(sequences)
                labels.append(label)
                event = event or own_event
        if len(labels) < len(sides):
            event = events.SIDE_DROPPED if labels else events.DROPPED
        return conversations, labels, event

    def encode(self, row: Row) -> tuple[list[list[Tokens]], str]:
        """Return the row's conversations, each a list of sequences, and an event if the row was too long.

        A row is one conversation, none if it is dropped, or several if it is a document in pieces. A preference pair is
        one conversation with the sequences of both sides. The event is one of `findings.OVERLONG`, or empty.
        """
        if self.pairs and not row.rejected:
            raise RowError(
                'it is not a preference pair, which this objective needs. Give it a "chosen" and a "rejected" reply, '
                "set data.columns.chosen and data.columns.rejected, or set train.objective=sft."
            )
        if row.document:
            pieces = [[tokens] for tokens in self.processor.document(row.document, self.max_length)]
            return pieces, events.SPLIT if len(pieces) > 1 else ""
        chosen, event = self._encode_messages(row.messages)
        if not self.pairs:
            return [chosen] if chosen else [], event
        rejected, other_event = self._encode_messages(row.rejected)
        # Without its last turns, a side may no longer be the better one, or the worse.
        if not (chosen and rejected) or events.CUT_TO_TURNS in (event, other_event):
            return [], events.DROPPED
        return [[*chosen, *(replace(tokens, is_rejected=True) for tokens in rejected)]], event or other_event

    def _encode_messages(self, messages: list[Message]) -> tuple[list[Tokens], str]:
        """Return the labelled sequences of a conversation, and the event if `data.overlong` had to shorten them."""
        whole = self.processor.encode(_mask_replies(messages, self.data), self.max_length)
        if (length := max(tokens.length for tokens in whole)) <= self.max_length:
            return whole, ""
        if self.data.overlong == "error":
            raise RowError(
                f"it has {length:,} tokens, over the limit of {self.max_length:,}. "
                "Shorten it, raise data.max_length if the model's context allows, or set data.overlong=turns."
            )
        turns = self.data.overlong == "turns"
        cut = [each for tokens in whole if (each := cut_to_fit(tokens, self.max_length, whole_turns=turns))]
        return (cut, events.CUT_TO_TURNS if turns else events.TRUNCATED) if cut else ([], events.DROPPED)


def _mask_replies(messages: list[Message], data: DataSection) -> list[Message]:
    """Mask the replies that `data.supervise` leaves out of the loss. Raise `RowError` if no reply is left."""
    roles = [message.role for message in messages]
    if "assistant" not in roles:
        raise RowError("it has no assistant turn, so nothing to learn. Add the reply, or remove the row.")
    if data.supervise == "last":
        messages = _only_last_reply(messages)
    first = next((index for index, message in enumerate(messages) if message.supervised), None)
    if first is None:
        raise RowError('no token is supervised, as its replies are left out of the loss. Give a reply "weight": 1.')
    if "user" not in roles:
        raise RowError(
            "it has no user turn. Add the question. To learn the reply as a document, leave only its plain text: "
            '{"text": "..."}.'
        )
    if "user" not in roles[:first]:
        raise RowError('an assistant turn comes before any user turn. Add the question, or give that turn "weight": 0.')
    return messages


def _only_last_reply(messages: list[Message]) -> list[Message]:
    start = last_reply_start(messages)
    return [replace(message, has_loss=False) for message in messages[:start]] + messages[start:]


def _has_identical_sides(conversations: list[list[Tokens]], *, is_unpaired: bool) -> bool:
    """Return whether a row is a preference pair whose two sides are the same."""
    if is_unpaired or not conversations:
        return len(conversations) == 2 and conversations[0] == conversations[1]
    sequences = conversations[0]
    rejected = [replace(tokens, is_rejected=False) for tokens in sequences if tokens.is_rejected]
    return bool(rejected) and rejected == sequences[: -len(rejected)]


def _digest(conversations: list[list[Tokens]], images: ImageResolver) -> int:
    """Hash a row's ids, labels and image bytes. Checkpoints store a hash of these, so this must never change."""
    digest = hashlib.sha256()
    for tokens in (tokens for sequences in conversations for tokens in sequences):
        digest.update(np.array([len(tokens.input_ids), *tokens.input_ids, *tokens.labels], dtype="<i4").data)
        for image in tokens.images:
            digest.update(f"{images.digest(image.path)}{image.num_tokens}".encode())
    return int.from_bytes(digest.digest()[:8], "little")


def _digest_with(digest: int, text: str) -> int:
    """Extend a row's digest by what its tokens do not show. Like `_digest`, this must never change."""
    return int.from_bytes(hashlib.sha256(f"{digest} {text}".encode()).digest()[:8], "little")


def cut_to_fit(tokens: Tokens, max_length: int, *, whole_turns: bool) -> Tokens | None:
    """Cut a sequence to at most `max_length` positions. Return None if all the labels that are left are masked.

    The result ends on a token with loss, so never inside an image, and no stop token is added. With `whole_turns`, it
    ends where a reply ends.
    """
    if tokens.length <= max_length:
        return tokens
    # An image is one placeholder in `input_ids`, but takes `image.num_tokens` positions in the model.
    end = max_length
    for image in tokens.images:
        if image.at < end:
            end = max(end - (image.num_tokens - 1), image.at)
    labels = tokens.labels
    while end > 0 and (labels[end - 1] == IGNORE_INDEX or (whole_turns and labels[end] != IGNORE_INDEX)):
        end -= 1
    images = [image for image in tokens.images if image.at < end]
    return Tokens(tokens.input_ids[:end], labels[:end], images) if end else None


def tokenize_source(
    folder: Path, paths: list[Path], limit: int | None, tokenizer: RowTokenizer, show: OnProgress
) -> None:
    """Tokenize the first `limit` rows of the files in worker processes, and write a cache entry into `folder`."""
    findings, pending, bytes_read = Findings(), [], 0
    size = sum(path.stat().st_size for path in paths) or 1
    with (
        pa.ipc.new_file(str(folder / TABLE), SCHEMA) as table,
        (folder / PROBLEMS).open("w") as problems,
        (folder / STAMPS).open("w") as stamps,
    ):
        for chunk in parallel_map(tokenizer, read_chunks(paths, limit, tokenizer.read_options)):
            findings.add(chunk.findings)
            problems.writelines(json.dumps(problem) + "\n" for problem in chunk.findings.problems)
            stamps.write(json.dumps(chunk.stamps) + "\n" if chunk.stamps else "")
            pending.append(chunk.batch)
            if sum(batch.get_total_buffer_size() for batch in pending) > _BATCH_BYTES:
                table.write_batch(pa.concat_batches(pending))
                pending.clear()
            bytes_read, rows = bytes_read + chunk.bytes_read, findings.formats.total() + findings.bad_rows
            show(max(bytes_read / size, rows / limit if limit else 0))
        if pending:
            table.write_batch(pa.concat_batches(pending))
    Summary(findings, tokenizer.max_length).write(folder)
