"""A data file's rows as prompts, each with its reference if it has one."""

import pickle
import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Self

from finetune.chat.messages import UNLIMITED, Message, RowError, Tokens
from finetune.chat.processor import Processor
from finetune.chat.replies import Answer, Tools
from finetune.config.schema import DataSection, PromptReadOptions, Source
from finetune.data.findings import RowLocation
from finetune.data.formats import Row, read_row
from finetune.data.images import ImageResolver
from finetune.data.sources import SourceFiles
from finetune.data.tokenizing import RowTokenizer, read_chunks
from finetune.errors import MAX_LISTED, UserError, counted, listing


@dataclass(frozen=True)
class Request:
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
    def of(cls, row: Row, processor: Processor) -> "Request":
        """A document is continued."""
        if row.document:
            tokens = Tokens()
            tokens.add([*processor.tokenizer.prefix, *processor.tokenizer.encode(row.document)])
            return cls(tokens, row.document)
        end = len(row.messages)
        while end and row.messages[end - 1].role == "assistant":
            end -= 1
        before = row.messages[:end]
        if not any(message.role == "user" for message in before):
            raise RowError("it has no user turn, so nothing to reply to. Add the question, or remove the row.")
        tools = [tool for message in before for tool in message.tools]
        return cls(processor.prompt(before), before[-1].content, tools, row.messages[end:])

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


def read_requests(
    files: SourceFiles,
    source: Source,
    data: DataSection,
    processor: Processor,
    *,
    to_score: bool,
    wanted: Callable[[RowLocation], bool] = lambda _place: True,
) -> Iterator[Request]:
    """A bad row gives a question with a `problem`. One `to_score` needs a reply, and is fitted to `data.max_length`."""
    read_options = data.read_options_of(source)
    read_options = read_options if to_score else PromptReadOptions(**dict(read_options))
    # A preference pair counts as its chosen side.
    pairs = "response" not in read_options.columns
    encoder = RowTokenizer(processor, data, read_options)
    for chunk in read_chunks(files.paths, source.limit, read_options):
        pictures = ImageResolver(chunk.folder, read_options)
        for record in chunk.records:
            if not wanted(place := RowLocation(chunk.file, record.line, record.row)):
                continue
            try:
                if record.problem:
                    raise RowError(record.problem)
                if not (row := read_row(record.value, record.line, read_options, pictures.find, pairs=pairs)):
                    # In the output of `generate` it keeps its line, so that the two files align.
                    yield from [] if to_score else [Request(None, place=place.describe(files.labels))]
                    continue
                for image in (image for message in row.messages for image in message.images):
                    pictures.digest(image.path)
                request = _to_score(row, encoder) if to_score else Request.of(row, processor).within(processor.context)
            except RowError as error:
                if record.fatal:
                    raise UserError(f"{place.describe(files.labels)}: {error}") from error
                request = Request(None, problem=str(error))
            yield replace(request, place=place.describe(files.labels))


def _to_score(row: Row, encoder: RowTokenizer) -> Request:
    sequences = [tokens for conversation in encoder.encode(row)[0] for tokens in conversation]
    request = Request(None) if row.document else Request.of(row, encoder.processor)
    fits = sequences and request.prompt and request.prompt.length < encoder.max_length
    return replace(request, sequences=sequences, prompt=request.prompt if fits and request.reference else None)


class RequestSpool:
    """Checked before any weights load, and then kept in a temporary file: memory does not grow with their number."""

    def __init__(self, requests: Iterable[Request], *, skips_bad_rows: bool) -> None:
        self._file = tempfile.TemporaryFile()  # noqa: SIM115
        self._count = self.bad_rows = 0
        problems: list[str] = []
        for request in requests:
            pickle.dump(replace(request, number=self._count), self._file)
            self._count += 1
            if request.problem:
                self.bad_rows += 1
                problems = [*problems, f"{request.place}: {request.problem}"][:MAX_LISTED]
        can_skip = self.bad_rows < self._count
        if problems and not (skips_bad_rows and can_skip):
            advice = "\nTo go on without such rows, add data.on_error=skip." * can_skip
            raise UserError(
                f"The data has {counted(self.bad_rows, 'bad row')}:\n{listing(problems, self.bad_rows)}{advice}"
            )

    def __len__(self) -> int:
        return self._count

    def __iter__(self) -> Iterator[Request]:
        place = 0
        for _ in range(self._count):
            self._file.seek(place)
            request = pickle.load(self._file)
            place = self._file.tell()
            yield request

    def close(self) -> None:
        self._file.close()
