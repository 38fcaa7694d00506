"""From a file's bytes to its rows, one at a time. The content tells the format; the extension only breaks ties."""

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
from finetune.data.readers.arrow import is_arrow, read_arrow
from finetune.data.readers.json_text import read_json_rows
from finetune.data.readers.plain import read_documents
from finetune.data.readers.records import Record, UnreadableFile
from finetune.data.readers.tables import find_header, is_regular, read_table
from finetune.data.sources import suffix_of
from finetune.errors import brief
from finetune.storage.text import ENCODING_LABELS, detect_encoding

_HEAD = 1 << 16
_UNPACKERS = {b"\x1f\x8b": gzip, b"\xfd7zXZ\x00": lzma} | {b"BZh%d1AY" % level: bz2 for level in range(1, 10)}
_REFUSED = {
    b"PK\x03\x04": "it is an Excel, Word or zip file. Save the sheet as CSV UTF-8, or unpack it.",
    b"\xd0\xcf\x11\xe0": "it is an Excel or Word file. Save the sheet as CSV UTF-8.",
    b"%PDF": "it is a PDF. Extract its text.",
    b"\x28\xb5\x2f\xfd": "it is packed with zstd. Unpack it, or use gzip.",
    b"version https://git-lfs": "it is only a Git LFS pointer. Run `git lfs pull`.",
}
_UNDECODED = re.compile("[\udc80-\udcff]")
_JSON_START = re.compile(r'\A(?:[ \t]*(?://.*|#.*|```.*)?\n){0,50}+\s*(?:\{\s*["\'}]|\[\s*[{\[\]])')
_PLAINLY_JSON = re.compile(r'\s*(\[\s*){0,2}\{\s*"[^"\n]*"\s*:')

Kind = Literal["json", "csv", "text"]


def read_file(path: Path, raw: IO[bytes], read_options: ReadOptions) -> Iterator[Record]:
    """`raw` is the open file. Whatever is wrong with it comes as a record with a problem, not as an exception."""
    line = 0
    try:
        for record in _records(path, raw, read_options):
            line = record.line
            yield record
    except UnreadableFile as error:
        yield Record(line=error.line, problem=str(error), fatal=True)
    except UnicodeError as error:
        problem = f"it cannot be decoded ({brief(str(error), 200)}). Save it as UTF-8, or set data.encoding."
        yield Record(line=line and line + 1, problem=problem, fatal=True)
    except (OSError, EOFError, zlib.error, lzma.LZMAError) as error:
        yield Record(
            line=line and line + 1,
            problem=f"it is cut or damaged ({brief(str(error), 200)}). Copy it again.",
            fatal=True,
        )


def _records(path: Path, raw: IO[bytes], read_options: ReadOptions) -> Iterator[Record]:
    magic = _peek(raw)
    if unpacker := next((module for start, module in _UNPACKERS.items() if magic.startswith(start)), None):
        raw = cast(IO[bytes], unpacker.open(raw))
        magic = _peek(raw)
    if refusal := next((reason for start, reason in _REFUSED.items() if magic.startswith(start)), None):
        raise UnreadableFile(refusal)
    if magic[257:262] == b"ustar":
        raise UnreadableFile("it is a tar archive. Unpack it, and give the folder.")
    if is_arrow(magic, suffix_of(path)):
        yield from read_arrow(raw, magic)
        return
    encoding = codecs.lookup(read_options.encoding or detect_encoding(raw)).name
    label = "" if encoding.startswith("utf-8") else f" in {ENCODING_LABELS.get(encoding, encoding)}"
    # Undecodable bytes survive as surrogates, so that the row which holds them can be named.
    text = io.TextIOWrapper(raw, encoding, "surrogatepass" if "16" in encoding else "surrogateescape")
    try:
        head = text.read(_HEAD).removeprefix("\ufeff")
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
    if not head.strip() and len(head) < _HEAD:
        return iter(())
    if "\0" in head and _UNDECODED.search(head):
        raise UnreadableFile("it is not text, Parquet or Arrow. Check the path; if it is text, set data.encoding.")
    kind = read_options.format
    if kind == "auto":
        kind = (
            _kind_of_plain(head, suffix, read_options) if suffix in TEXT_SUFFIXES else _kind(head, suffix, read_options)
        )
    if kind == "json":
        return read_json_rows(text, head)
    header = find_header(head, read_options, suffix, required=True) if kind == "csv" else None
    return read_table(text, header, read_options) if header else read_documents(text, read_options)


def _kind(head: str, suffix: str, read_options: ReadOptions) -> Kind:
    if _JSON_START.match(head):
        return "json"
    if suffix in (".csv", ".tsv") or find_header(head, read_options, suffix, required=False):
        return "csv"
    if suffix in (".json", ".jsonl", ".ndjson"):
        return "json"
    raise UnreadableFile("neither its content nor its name tells its format. Set data.format to json, csv or text.")


def _kind_of_plain(head: str, suffix: str, read_options: ReadOptions) -> Kind:
    """Prose may hold anything, so under such a name only an unmistakable start counts."""
    if read_options.document != "line" or suffix == ".md":
        return "text"
    if _PLAINLY_JSON.match(head):
        return "json"
    if (header := find_header(head, read_options, suffix, required=False)) and is_regular(head, header):
        return "csv"
    tabs = [line.strip().count("\t") for line in head.split("\n")[:-1] if line.strip()]
    if len(tabs) > 1 and min(tabs) == max(tabs) > 0:
        raise UnreadableFile(
            "every line has as many tabs, so it may be a table, but no header names a format. "
            "Set data.format=csv and data.columns, or data.format=text."
        )
    return "text"
