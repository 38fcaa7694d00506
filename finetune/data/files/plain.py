"""Plain text, as documents."""

from collections.abc import Iterator
from typing import IO

from finetune.config.schema import Reading
from finetune.data.files.records import Record, UnreadableFile, bounded_lines
from finetune.data.limits import ROW_CHARACTERS


def read_documents(text: IO[str], reading: Reading) -> Iterator[Record]:
    held: list[str] = []
    first = size = 0

    def document() -> Record:
        content = "".join(held).rstrip("\n")
        held.clear()
        column = reading.columns.get("text", "text")
        return Record(f"plain text, a document for each {reading.document}", first, 0, {column: content}, len(content))

    for number, line in bounded_lines(text):
        if not held:
            first, size = number, 0
        if line is None or (size := size + len(line)) > ROW_CHARACTERS:
            problem = (
                f"the document is over the limit of {ROW_CHARACTERS:,} characters. Split it, or see data.document."
            )
            raise UnreadableFile(problem, first)
        is_blank = not line.strip()
        if not is_blank or (held and reading.document == "file"):
            held.append(line)
        if held and (reading.document == "line" or (is_blank and reading.document == "paragraph")):
            yield document()
    if held:
        yield document()
