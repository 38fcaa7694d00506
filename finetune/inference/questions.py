"""A data file's rows as prompts, each with its reference if it has one."""

import pickle
import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Self

from finetune.chat.codec import ChatCodec
from finetune.chat.messages import UNLIMITED, Message, RowError, Tokens
from finetune.chat.replies import Answer, Tools
from finetune.config.schema import Asking, DataSection, Source
from finetune.data.build import read_chunks
from finetune.data.encoder import Encoder
from finetune.data.findings import Place
from finetune.data.pictures import Pictures
from finetune.data.rows import Row, read_row
from finetune.data.sources import Files
from finetune.errors import MOST_LISTED, UserError, counted, listing


@dataclass(frozen=True)
class Question:
    prompt: Tokens | None
    """None for a row that gets no reply."""
    asked: str = ""
    tools: Tools = ()
    reference: Sequence[Message] = ()
    """The assistant turns that end the conversation."""
    sequences: Sequence[Tokens] = ()
    """As training would see the row."""
    place: str = ""
    problem: str = ""
    number: int = 0
    """With the seed, it decides what is sampled."""

    @classmethod
    def of(cls, row: Row, codec: ChatCodec) -> "Question":
        """A document is continued."""
        if row.document:
            tokens = Tokens()
            tokens.add([*codec.tokenizer.prefix, *codec.tokenizer.encode(row.document)])
            return cls(tokens, row.document)
        end = len(row.messages)
        while end and row.messages[end - 1].role == "assistant":
            end -= 1
        before = row.messages[:end]
        if not any(message.role == "user" for message in before):
            raise RowError("it has no user turn, so nothing to reply to. Add the question, or remove the row.")
        tools = [tool for message in before for tool in message.tools]
        return cls(codec.prompt(before), before[-1].content, tools, row.messages[end:])

    @property
    def expected(self) -> Answer:
        return Answer.of(self.reference)

    def within(self, context: int | None) -> Self:
        if self.prompt and self.prompt.length >= (context or UNLIMITED):
            raise RowError(
                f"its prompt has {self.prompt.length:,} tokens, which leaves no room for a reply in the model's "
                f"context of {context:,}. Shorten it."
            )
        return self


def read_questions(
    files: Files,
    source: Source,
    data: DataSection,
    codec: ChatCodec,
    *,
    to_score: bool,
    wanted: Callable[[Place], bool] = lambda _place: True,
) -> Iterator[Question]:
    """A bad row gives a question with a `problem`. One `to_score` needs a reply, and is fitted to `data.max_length`."""
    reading = data.reading_of(source)
    reading = reading if to_score else Asking(**dict(reading))
    # A preference pair counts as its chosen side.
    pairs = "response" not in reading.columns
    encoder = Encoder(codec, data, reading)
    for chunk in read_chunks(files.paths, source.limit, reading):
        pictures = Pictures(chunk.folder, reading)
        for record in chunk.records:
            if not wanted(place := Place(chunk.file, record.line, record.row)):
                continue
            try:
                if record.problem:
                    raise RowError(record.problem)
                if not (row := read_row(record.value, record.line, reading, pictures.find, pairs=pairs)):
                    # In the output of `generate` it keeps its line, so that the two files align.
                    yield from [] if to_score else [Question(None, place=place.describe(files.labels))]
                    continue
                for image in (image for message in row.messages for image in message.images):
                    pictures.digest(image.path)
                question = _to_score(row, encoder) if to_score else Question.of(row, codec).within(codec.context)
            except RowError as error:
                if record.fatal:
                    raise UserError(f"{place.describe(files.labels)}: {error}") from error
                question = Question(None, problem=str(error))
            yield replace(question, place=place.describe(files.labels))


def _to_score(row: Row, encoder: Encoder) -> Question:
    sequences = [tokens for conversation in encoder.encode(row)[0] for tokens in conversation]
    question = Question(None) if row.document else Question.of(row, encoder.codec)
    fits = sequences and question.prompt and question.prompt.length < encoder.max_length
    return replace(question, sequences=sequences, prompt=question.prompt if fits and question.reference else None)


class Questions:
    """Checked before any weights load, and then kept in a temporary file: memory does not grow with their number."""

    def __init__(self, questions: Iterable[Question], *, skips_bad_rows: bool) -> None:
        self._file = tempfile.TemporaryFile()  # noqa: SIM115
        self._count = self.bad_rows = 0
        problems: list[str] = []
        for question in questions:
            pickle.dump(replace(question, number=self._count), self._file)
            self._count += 1
            if question.problem:
                self.bad_rows += 1
                problems = [*problems, f"{question.place}: {question.problem}"][:MOST_LISTED]
        can_skip = self.bad_rows < self._count
        if problems and not (skips_bad_rows and can_skip):
            advice = "\nTo go on without such rows, add data.on_error=skip." * can_skip
            raise UserError(
                f"The data has {counted(self.bad_rows, 'bad row')}:\n{listing(problems, self.bad_rows)}{advice}"
            )

    def __len__(self) -> int:
        return self._count

    def __iter__(self) -> Iterator[Question]:
        place = 0
        for _ in range(self._count):
            self._file.seek(place)
            question = pickle.load(self._file)
            place = self._file.tell()
            yield question

    def close(self) -> None:
        self._file.close()
