"""This reader cuts JSON Lines, a JSON array, or a series of indented objects into rows, without parsing them."""

import re
from collections.abc import Iterator
from typing import IO

from finetune.data.formats.values import json_mistake
from finetune.data.limits import NESTING, ROW_CHARACTERS, ROW_TOO_LARGE
from finetune.data.readers.records import Record, UnreadableFile, bounded_lines

_BLOCK = 1 << 20
_TOO_LARGE = f"{ROW_TOO_LARGE} If one object holds all the rows, save only their list as the file."
_STRING = r'"(?:[^"\\\n]++|\\.)*+"'
# Matches up to a bracket, to a quote that its line does not close, or to the end.
_TO_BRACKET = re.compile(rf'(?:[^"\[\]{{}}]++|{_STRING})*+([\[\]{{}}"]?)')
_GAP = re.compile(r"[\s,\ufeff]*+")
_SCALAR = re.compile(rf"{_STRING}|.[^\n,\[\]{{]*+")
_OPENING = re.compile(r"^[ \t]*([\[{]).*", re.MULTILINE)
_WHOLE_LINE = re.compile(r"^\{.*\}[ \t]*$", re.MULTILINE)
_LIST_OF_MESSAGES = re.compile(r'\s*\[\s*\{\s*"(role|from)"')


def read_json_rows(text: IO[str], head: str) -> Iterator[Record]:
    """Yield a record with the JSON text of each row. `head` is the file's start, which tells its layout."""
    opening = _OPENING.search(head)
    if opening and opening[1] == "[" and not _LIST_OF_MESSAGES.match(opening[0]):
        return _Scanner(text).rows(in_array=True)
    is_indented = opening and opening[0].rstrip().endswith(("{", "[")) and not _WHOLE_LINE.search(head)
    return _Scanner(text).rows(in_array=False) if is_indented else _lines(text)


def _lines(text: IO[str]) -> Iterator[Record]:
    for number, line in bounded_lines(text):
        if line is None:
            yield Record(line=number, problem=_TOO_LARGE)
        # Joining files leaves their byte-order marks in the middle.
        elif line := line.lstrip("\ufeff").strip():
            yield Record("JSON Lines", number, 0, line, len(line))


class _Scanner:
    """Finds where each row ends by its brackets, so that a mistake inside one does not hide the rows after it."""

    def __init__(self, text: IO[str]) -> None:
        self._text, self._buffer, self._position, self._line = text, "", 0, 1

    def rows(self, *, in_array: bool) -> Iterator[Record]:
        """Yield the items of a top-level array or, without `in_array`, the top-level values themselves."""
        container, number, is_open = "JSON array" if in_array else "JSON", 0, False
        while first := self._next_character():
            line = self._line
            if in_array and first == ("]" if is_open else "["):
                is_open = not is_open
                self._take(1)
                continue
            row = self._take(self._bracketed_length() if first in "[{" else self._scalar_length())
            number += first in "[{" or is_open
            yield Record(container, line, number if is_open else 0, row, len(row))
        if is_open:
            raise UnreadableFile("the file ends before its closing ]. Is it cut, or is a bracket missing?", self._line)

    def _read_more(self) -> bool:
        """Extend the buffer, and return False at the end of the file.

        Each call doubles what is held of the current row, so that scanning it again stays linear in all.
        """
        held = len(self._buffer) - self._position
        if held > ROW_CHARACTERS:
            raise self._broken(_TOO_LARGE)
        block = self._text.read(min(max(_BLOCK, held), ROW_CHARACTERS + 1 - held))
        self._buffer, self._position = self._buffer[self._position :] + block, 0
        return bool(block)

    def _take(self, length: int) -> str:
        """Consume and return the next `length` characters."""
        taken = self._buffer[self._position : self._position + length]
        self._position += length
        self._line += taken.count("\n")
        return taken

    def _matched(self, pattern: re.Pattern[str], offset: int = 0) -> re.Match[str]:
        found = pattern.match(self._buffer, self._position + offset)
        assert found
        return found

    def _next_character(self) -> str:
        """Skip spaces and commas, and return the next character without consuming it, or nothing at the end."""
        while True:
            self._take(len(self._matched(_GAP)[0]))
            if self._position < len(self._buffer) or not self._read_more():
                return self._buffer[self._position : self._position + 1]

    def _scalar_length(self) -> int:
        if len(self._buffer) - self._position < _BLOCK // 2:
            self._read_more()
        return len(self._matched(_SCALAR)[0])

    def _bracketed_length(self) -> int:
        """Return the length of the object or array that starts at the current position."""
        depth = length = 0
        while True:
            found = self._matched(_TO_BRACKET, length)
            mark, length = found[1], found.end() - self._position
            if mark in ("", '"'):
                # A quote that is not closed hides the rest of its line, unless that is still to be read.
                if mark and (line_end := self._buffer.find("\n", found.end())) >= 0:
                    length = line_end - self._position
                elif self._read_more():
                    length -= len(mark)
                else:
                    raise self._broken("the file ends inside this row. It may be cut: copy it again.")
            elif (depth := depth + (1 if mark in "[{" else -1)) == 0:
                return length
            elif depth > NESTING:
                raise self._broken(f"the row is nested over {NESTING} levels deep. Flatten it.")

    def _broken(self, otherwise: str) -> UnreadableFile:
        """Return the error for a row that never ends. If it lacks a bracket or a quote, the parser says where."""
        start = self._buffer[self._position : self._position + _BLOCK]
        mistake = json_mistake(start, self._line, unless_cut=True)
        return UnreadableFile(f"{mistake or otherwise} The rows after it cannot be read.", self._line)
