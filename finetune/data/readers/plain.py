"""Plain text, as documents."""

from collections.abc import Iterator
from typing import IO

from finetune.config.schema import ReadOptions
from finetune.data.limits import ROW_CHARACTERS
from finetune.data.readers.records import Record, UnreadableFile, bounded_lines


def read_documents(text: IO[str], read_options: ReadOptions) -> Iterator[Record]:
    held: list[str] = []
    first = size = 0

    def document() -> Record:
        content = "".join(held).rstrip("\n")
        held.clear()
        column = read_options.columns.get("text", "text")
        return Record(
            f"plain text, a document for each {read_options.document}", first, 0, {column: content}, len(content)
        )

    for number, line in bounded_lines(text):
        if not held:
            first, size = number, 0
        if line is None or (size := size + len(line)) > ROW_CHARACTERS:
            problem = (
                f"the document is over the limit of {ROW_CHARACTERS:,} characters. Split it, or see data.document."
            )
            raise UnreadableFile(problem, first)
        is_blank = not line.strip()
        if not is_blank or (held and read_options.document == "file"):
            held.append(line)
        if held and (read_options.document == "line" or (is_blank and read_options.document == "paragraph")):
            yield document()
    if held:
        yield document()
