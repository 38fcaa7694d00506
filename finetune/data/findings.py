"""What was noticed in a source while it was read."""

from collections import Counter
from dataclasses import dataclass, field
from typing import NamedTuple

from finetune.errors import MAX_LISTED

DROPPED = "dropped"
CUT_TO_TURNS = "cut to whole turns"
TRUNCATED = "truncated"
SPLIT = "split into pieces"
IDENTICAL = "the chosen and the rejected side are identical, which teaches no preference"
OVERLONG = (DROPPED, CUT_TO_TURNS, TRUNCATED, SPLIT)
_MOST_NAMES = 100


class RowLocation(NamedTuple):
    file: int
    """Its index among the source's files."""
    line: int
    row: int

    def describe(self, labels: list[str]) -> str:
        return labels[self.file] + f":{self.line}" * bool(self.line) + f" (row {self.row})" * bool(self.row)


class Problem(NamedTuple):
    place: RowLocation
    text: str
    fatal: bool = False
    """Of a whole file, which `data.on_error` does not skip."""


@dataclass
class Findings:
    formats: Counter[str] = field(default_factory=Counter)
    """Rows by their file's kind and their own."""
    events: Counter[str] = field(default_factory=Counter)
    """Rows by what happened to them, or by what is worth a remark."""
    examples: dict[str, list[RowLocation]] = field(default_factory=dict)
    unused: set[str] = field(default_factory=set)
    mapped: set[str] = field(default_factory=set)
    """The names in `data.columns` that some row has."""
    problems: list[Problem] = field(default_factory=list)
    bad_rows: int = 0
    largest_id: int = 0
    failed_fetch: bool = False
    has_reasoning: bool = False

    def note(self, event: str, place: RowLocation) -> None:
        self.events[event] += 1
        self.examples.setdefault(event, []).append(place)

    def add(self, later: "Findings") -> None:
        """Of the places, only the first few are kept, so that memory does not grow with the file."""
        self.formats += later.formats
        self.events += later.events
        for event, places in later.examples.items():
            self.examples[event] = (self.examples.get(event, []) + places)[:MAX_LISTED]
        self.unused = set(sorted(self.unused | later.unused)[:_MOST_NAMES])
        self.mapped |= later.mapped
        problems = self.problems + later.problems
        self.problems = problems[:MAX_LISTED] + [each for each in problems[MAX_LISTED:] if each.fatal][:MAX_LISTED]
        self.bad_rows += later.bad_rows
        self.largest_id = max(self.largest_id, later.largest_id)
        self.failed_fetch |= later.failed_fetch
        self.has_reasoning |= later.has_reasoning
