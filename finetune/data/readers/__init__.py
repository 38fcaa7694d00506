"""These readers cut a file into records, one for each row, without holding the file in memory.

The content decides the type of file, and the extension only breaks ties. What a row means is left to `formats/`.
"""

import bz2
import codecs
import gzip
import io
import lzma
import re
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Literal, cast

from finetune.config.paths import TEXT_SUFFIXES
from finetune.config.schema import ReadOptions
from finetune.data.formats.purposes import RolloutReadOptions
from finetune.data.limits import ROW_CHARACTERS
from finetune.data.readers.arrow import is_arrow, read_arrow
from finetune.data.readers.headers import find_header, is_regular
from finetune.data.readers.json_text import read_json_rows
from finetune.data.readers.records import Record, UnreadableFile, bounded_lines
from finetune.data.readers.tables import read_table
from finetune.data.readers.workbook import ZIP, read_workbook
from finetune.data.sources import suffix_of
from finetune.errors import brief
from finetune.storage.text import ENCODING_LABELS, detect_encoding

_HEAD_CHARACTERS = 1 << 16
_DECOMPRESSORS = {b"\x1f\x8b": gzip, b"\xfd7zXZ\x00": lzma} | {b"BZh%d1AY" % level: bz2 for level in range(1, 10)}
_REFUSED = {
    b"\xd0\xcf\x11\xe0": "it is an .xls or Word file, or has a password. Save the sheet as CSV UTF-8 or .xlsx.",
    b"%PDF": "it is a PDF. Extract its text into a .txt or .jsonl file.",
    b"\x28\xb5\x2f\xfd": "it is compressed with zstd. Decompress it, or use gzip, bzip2 or xz.",
    b"version https://git-lfs": "it is only a Git LFS pointer. Run `git lfs pull`.",
}
_UNDECODED = re.compile("[\udc80-\udcff]")
_JSON_START = re.compile(r'\A(?:[ \t]*(?://.*|#.*|```.*)?\n){0,50}+\s*(?:\{\s*["\'}]|\[\s*[{\[\]])')
_PLAINLY_JSON = re.compile(r'\s*(\[\s*){0,2}\{\s*"[^"\n]*"\s*:')

Kind = Literal["json", "csv", "text"]


def read_file(path: Path, raw: IO[bytes], read_options: ReadOptions) -> Iterator[Record]:
    """Yield the records of `raw`, which is `path` opened in binary mode.

    A fault in the file raises nothing. It comes as a record with a `problem`.
    """
    line = 0
    try:
        for record in _records(path, raw, read_options):
            line = record.line
            yield record
    except UnreadableFile as error:
        yield Record(line=error.line, value=dict.fromkeys(error.columns), problem=str(error), fatal=True)
    except UnicodeError as error:
        problem = f"it cannot be decoded ({brief(str(error), 200)}). Copy it again, or set data.encoding."
        yield Record(line=line and line + 1, problem=problem, fatal=True)
    except (OSError, EOFError, zlib.error, lzma.LZMAError) as error:
        problem = f"it is cut or damaged ({brief(str(error), 200)}). Download or copy it again."
        yield Record(line=line and line + 1, problem=problem, fatal=True)


def _records(path: Path, raw: IO[bytes], read_options: ReadOptions) -> Iterator[Record]:
    """Decompress the file if need be, and read it as a workbook, Parquet, Arrow or text."""
    magic = _peek(raw)
    if decompressor := next((module for start, module in _DECOMPRESSORS.items() if magic.startswith(start)), None):
        raw = cast(IO[bytes], decompressor.open(raw))
        magic = _peek(raw)
    if refusal := next((reason for start, reason in _REFUSED.items() if magic.startswith(start)), None):
        raise UnreadableFile(refusal)
    if magic[257:262] == b"ustar":
        raise UnreadableFile("it is a tar archive. Unpack it, and give the folder.")
    if magic.startswith(ZIP):
        yield from read_workbook(raw, read_options)
        return
    if is_arrow(magic, suffix_of(path)):
        is_rollout = isinstance(read_options, RolloutReadOptions)
        keeps_types = not (read_options.needs_reply or is_rollout)
        yield from read_arrow(raw, magic, keeps_types=keeps_types, keeps_values=is_rollout)
        return
    encoding = codecs.lookup(read_options.encoding or detect_encoding(raw)).name
    label = "" if encoding.startswith("utf-8") else f" in {ENCODING_LABELS.get(encoding, encoding)}"
    # Undecodable bytes survive as surrogates, so that the row which holds them can be named.
    text = io.TextIOWrapper(raw, encoding, "surrogatepass" if "16" in encoding else "surrogateescape")
    try:
        head = text.read(_HEAD_CHARACTERS).removeprefix("\ufeff")
        if suffix_of(path) in (".csv", ".tsv") or read_options.format == "csv":
            # The header of a wide table is longer than that.
            head += text.readline(ROW_CHARACTERS)
        text.seek(0)
        if text.read(1) != "\ufeff":
            text.seek(0)
        for record in _text_records(text, head, suffix_of(path), read_options):
            yield record._replace(container=record.container + label) if label else record
    finally:
        text.detach()


def _peek(raw: IO[bytes]) -> bytes:
    magic = raw.read(512)
    raw.seek(0)
    return magic


def _text_records(text: IO[str], head: str, suffix: str, read_options: ReadOptions) -> Iterator[Record]:
    """Read decoded text as JSON, a table or documents. `head` is its start, which tells them apart."""
    if not head.strip() and len(head) < _HEAD_CHARACTERS:
        return iter(())
    if "\0" in head and _UNDECODED.search(head):
        raise UnreadableFile("it is not text, Parquet or Arrow. Check the path; if it is text, set data.encoding.")
    kind = read_options.format
    if kind == "auto":
        detect = _detect_kind_of_plain if suffix in TEXT_SUFFIXES else _detect_kind
        kind = detect(head, suffix, read_options)
    if kind == "json":
        return read_json_rows(text, head)
    header = find_header(head, read_options, suffix, required=True) if kind == "csv" else None
    return read_table(text, header, read_options) if header else _read_documents(text, read_options)


def _detect_kind(head: str, suffix: str, read_options: ReadOptions) -> Kind:
    """Tell JSON from a table, in a file that is not named as plain text."""
    if _JSON_START.match(head):
        return "json"
    if suffix in (".csv", ".tsv") or find_header(head, read_options, suffix, required=False):
        return "csv"
    if suffix in (".json", ".jsonl", ".ndjson"):
        return "json"
    if head.lstrip().startswith("<"):
        raise UnreadableFile(
            "it is HTML or XML. Save a table as CSV UTF-8 or .xlsx. To train on the markup, set data.format=text."
        )
    raise UnreadableFile("neither its content nor its name tells its format. Set data.format to json, csv or text.")


def _detect_kind_of_plain(head: str, suffix: str, read_options: ReadOptions) -> Kind:
    """Tell what a `.txt` or `.md` file holds. Prose may contain anything, so only an unmistakable start counts."""
    if read_options.document != "line" or suffix == ".md":
        return "text"
    if _PLAINLY_JSON.match(head):
        return "json"
    if (header := find_header(head, read_options, suffix, required=False)) and is_regular(head, header, read_options):
        return "csv"
    lines = [line for line in head.split("\n")[:-1] if line.strip()]
    tabs = [line.strip().count("\t") for line in lines]
    # A spreadsheet fills a title, and a row that ends in empty cells, up with tabs.
    is_filled_up = len({line.count("\t") for line in lines}) == 1 and 2 * sum(map(bool, tabs)) > len(tabs)
    if len(tabs) > 1 and (min(tabs) == max(tabs) > 0 or is_filled_up):
        raise UnreadableFile(
            "every line has the same number of tabs, so it may be a table, but it has no header with known columns. "
            "For a table, set data.format=csv and data.columns. For plain text, set data.format=text."
        )
    return "text"


def _read_documents(text: IO[str], read_options: ReadOptions) -> Iterator[Record]:
    """Yield a record for each line or each paragraph of plain text, or one for all of it, as `data.document` says."""
    container = f"plain text, a document for each {read_options.document}"
    held: list[str] = []
    first = size = 0

    def document() -> Record:
        content = "".join(held).rstrip("\n")
        held.clear()
        return Record(container, first, 0, {read_options.columns.get("text") or "text": content}, len(content))

    for number, line in bounded_lines(text):
        if not held:
            first, size = number, 0
        if line is None or (size := size + len(line)) > ROW_CHARACTERS:
            problem = f"the document is over the limit of {ROW_CHARACTERS:,} characters."
            raise UnreadableFile(f"{problem} Split it, or set data.document to line or paragraph.", first)
        is_blank = not line.strip()
        if not is_blank or (held and read_options.document == "file"):
            held.append(line)
        if held and (read_options.document == "line" or (is_blank and read_options.document == "paragraph")):
            yield document()
    if held:
        yield document()
