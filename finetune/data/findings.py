"""These types record what was noticed while a source was read, for the report and for error messages."""

import re
from collections import Counter
from dataclasses import dataclass, field
from typing import NamedTuple

from finetune.errors import MAX_LISTED, UserError, counted, listing

DROPPED = "dropped"
CUT_TO_TURNS = "cut to whole turns"
TRUNCATED = "truncated"
SPLIT = "split into pieces"
IDENTICAL = "the chosen and the rejected side are identical, which teaches no preference"
SIDE_DROPPED = "dropped on one side of the pair"
OVERLONG = (DROPPED, SIDE_DROPPED, CUT_TO_TURNS, TRUNCATED, SPLIT)
_MAX_UNUSED_KEYS = 100
_FEW_ROWS, _FIX_CHARACTERS = 3, 20
_SETTING = re.compile(r"[ '](data|model|train)\.\w")
_VALUE_START = re.compile(r"['{\[\d]")


class RowLocation(NamedTuple):
    """Says where a row is in a source. `line` and `row` count from 1, and are 0 where they do not apply."""

    file: int
    """The file's index among the source's files."""
    line: int
    row: int

    def describe(self, labels: list[str]) -> str:
        """Return the location as messages show it, such as `a.json:14 (row 4)`. `labels` has the files' names."""
        return labels[self.file] + (f":{self.line}" if self.line else "") + (f" (row {self.row})" if self.row else "")


class Problem(NamedTuple):
    """Says why one row, or the rest of a file, cannot be used."""

    place: RowLocation
    text: str
    fatal: bool = False
    """Whether the rest of the file is unreadable. `data.on_error=skip` does not skip such a problem."""

    def describe(self, labels: list[str]) -> str:
        """Return the problem as one line of a message, beginning with its location."""
        return f"{self.place.describe(labels)}: {self.text}"


@dataclass
class Findings:
    """Collects the counts, remarks and problems of a source, or of one chunk of it."""

    formats: Counter[str] = field(default_factory=Counter)
    """The number of rows of each file type and row format, such as `CSV: Alpaca`."""
    events: Counter[str] = field(default_factory=Counter)
    """The number of rows that each event, such as `DROPPED`, or each remark applies to."""
    examples: dict[str, list[RowLocation]] = field(default_factory=dict)
    """The first few rows of each event."""
    unused: set[str] = field(default_factory=set)
    """The keys that hold something in some row, but are not read."""
    mapped: set[str] = field(default_factory=set)
    """The names in `data.columns` that some row has."""
    columns: dict[str, None] = field(default_factory=dict)
    """The names of the columns that some prompt has for the rewards, as an ordered set."""
    problems: list[Problem] = field(default_factory=list)
    bad_rows: int = 0
    largest_id: int = 0
    """The largest token id, to check against the size of the embedding."""
    failed_fetch: bool = False
    """Whether the download of an image failed."""
    has_reasoning: bool = False
    takes_images: bool = False
    """Whether the source was tokenized for a vision model."""

    def note(self, event: str, place: RowLocation) -> None:
        """Count one more row that `event` applies to, and remember where it is."""
        self.events[event] += 1
        self.examples.setdefault(event, []).append(place)

    def add(self, later: "Findings") -> None:
        """Merge in a later chunk. Only the first few locations are kept, so memory does not grow with the file."""
        self.formats += later.formats
        self.events += later.events
        for event, places in later.examples.items():
            self.examples[event] = (self.examples.get(event, []) + places)[:MAX_LISTED]
        self.unused = set(sorted(self.unused | later.unused)[:_MAX_UNUSED_KEYS])
        self.mapped |= later.mapped
        self.columns |= later.columns
        problems = self.problems + later.problems
        self.problems = problems[:MAX_LISTED] + [each for each in problems[MAX_LISTED:] if each.fatal][:MAX_LISTED]
        self.bad_rows += later.bad_rows
        self.largest_id = max(self.largest_id, later.largest_id)
        self.failed_fetch |= later.failed_fetch
        self.has_reasoning |= later.has_reasoning
        self.takes_images |= later.takes_images


@dataclass
class _Fault:
    """Holds the rows whose problems differ at most in the values that they quote."""

    first: list[tuple[int, str, str]] = field(default_factory=list)
    """The first few rows, each as its position among all the problems, its location and its problem."""
    count: int = 0
    is_one_text: bool = True


class BadRows:
    """Collects the problems of any number of rows for one error, in which a fault that many rows share is said once."""

    def __init__(self) -> None:
        self.count = 0
        self._faults: dict[tuple[str, str], _Fault] = {}

    def add(self, place: str, text: str) -> None:
        """Count the problem of the row at `place`."""
        self.count += 1
        # A problem opens with what is wrong, and ends with the fix. The row's own values come between.
        kind = (_VALUE_START.split(text, 1)[0], text[-_FIX_CHARACTERS:])
        if kind in self._faults or len(self._faults) < MAX_LISTED:
            fault = self._faults.setdefault(kind, _Fault())
            if fault.count < MAX_LISTED:
                fault.first.append((self.count, place, text))
            fault.count += 1
            fault.is_one_text &= text == fault.first[0][2]

    def error(self, *, can_skip: bool, noun: str = "bad row") -> UserError:
        """Return the error that lists the first problems, and mentions `data.on_error` if that would help."""
        entries = []
        for fault in self._faults.values():
            # A few bad rows are each to be fixed, unless none is good and one setting is the fix for them all.
            is_many, needs_setting = fault.count > _FEW_ROWS, fault.count > 1 and _SETTING.search(fault.first[0][2])
            if (is_many or (needs_setting and not can_skip)) if fault.is_one_text else (is_many and not can_skip):
                (position, place, text), *others = fault.first
                places = ", ".join(other for _, other, _ in others[:2]) + (", ..." if len(others) > 2 else "")
                likewise = f"Likewise in {counted(fault.count - 1, 'more row')}: {places}"
                entries.append((position, f"{place}: {text} {likewise}", fault.count))
            else:
                entries += [(position, f"{place}: {text}", 1) for position, place, text in fault.first]
        entries = sorted(entries)[:MAX_LISTED]
        unlisted = self.count - sum(rows for _, _, rows in entries)
        lines = listing([line for _, line, _ in entries], len(entries) + unlisted)
        advice = "\nTo go on without such rows, set data.on_error=skip." if can_skip else ""
        return UserError(f"The data has {counted(self.count, noun)}:\n{lines}{advice}")
