"""These types record what was noticed while a source was read, for the report and for error messages."""

from collections import Counter
from dataclasses import dataclass, field
from typing import NamedTuple

from finetune.errors import MAX_LISTED, UserError, counted, listing

DROPPED = "dropped"
CUT_TO_TURNS = "cut to whole turns"
TRUNCATED = "truncated"
SPLIT = "split into pieces"
IDENTICAL = "the chosen and the rejected side are identical, which teaches no preference"
OVERLONG = (DROPPED, CUT_TO_TURNS, TRUNCATED, SPLIT)
_MAX_UNUSED_KEYS = 100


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
        problems = self.problems + later.problems
        self.problems = problems[:MAX_LISTED] + [each for each in problems[MAX_LISTED:] if each.fatal][:MAX_LISTED]
        self.bad_rows += later.bad_rows
        self.largest_id = max(self.largest_id, later.largest_id)
        self.failed_fetch |= later.failed_fetch
        self.has_reasoning |= later.has_reasoning
        self.takes_images |= later.takes_images


def bad_rows_error(problems: list[str], count: int, *, can_skip: bool, noun: str = "bad row") -> UserError:
    """Return the error that lists the first of `count` problems, and mentions `data.on_error` if that would help."""
    advice = "\nTo go on without such rows, set data.on_error=skip." if can_skip else ""
    return UserError(f"The data has {counted(count, noun)}:\n{listing(problems, count)}{advice}")
