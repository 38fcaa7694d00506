"""What there is to say of prepared data, for `finetune data` and for the summary before step 1."""

from collections import Counter
from itertools import pairwise
from typing import Any

import numpy as np

from finetune.data import findings as events
from finetune.data.dataset import Dataset, TokenizedSource
from finetune.data.findings import RowLocation
from finetune.data.prepare import PreparedData
from finetune.errors import counted

EXAMPLES = 5
_SHORTEST_BIN = 16


def figures(dataset: Dataset) -> dict[str, Any]:
    """`rows` counts each once. The other counts are an epoch's, so after weights and after splitting documents."""
    parts = dataset.pool.parts
    happened = sum((part.findings.events for part in parts), Counter())
    rows = _distinct(dataset)
    _, first, kind_of_row = np.unique(dataset.pool.digests[rows], return_index=True, return_inverse=True)
    originals = rows[first[kind_of_row]]
    repeats = np.flatnonzero(originals != rows)
    return {
        "rows": len(rows),
        "conversations": len(dataset),
        "tokens": int(dataset.lengths.sum()),
        "supervised_tokens": int(dataset.supervised.sum()),
        "images": int(dataset.images.sum()),
        "dropped": happened[events.DROPPED],
        "cut": happened[events.CUT_TO_TURNS] + happened[events.TRUNCATED],
        "split": happened[events.SPLIT],
        "identical": happened[events.IDENTICAL],
        "skipped": sum(part.findings.bad_rows for part in parts),
        "duplicates": len(repeats),
        "duplicate_examples": [
            [dataset.pool.place_of(rows[index]), dataset.pool.place_of(originals[index])]
            for index in repeats[:EXAMPLES]
        ],
        "median_length": int(np.median(dataset.lengths)),
        "longest": int(dataset.lengths.max()),
        "histogram": _histogram(dataset.lengths),
        "sources": [
            {"path": part.files.name, "files": len(part.files.paths), "weight": part.weight}
            | {"formats": dict(part.findings.formats.most_common())}
            for part in parts
        ],
    }


def shared_rows(train: Dataset, evaluation: Dataset) -> tuple[int, list[list[str]]]:
    """How many evaluation rows are also trained on, and both places of the first few."""
    rows, held = _distinct(train), _distinct(evaluation)
    trained = train.pool.digests[rows]
    shared = held[np.isin(evaluation.pool.digests[held], trained)]
    return len(shared), [
        [evaluation.pool.place_of(row), train.pool.place_of(rows[np.argmax(trained == evaluation.pool.digests[row])])]
        for row in shared[:EXAMPLES]
    ]


def notes(prepared: PreparedData) -> list[str]:
    """A line for each way in which what is trained on differs from what is in the files."""
    limit = "data.max_length" if prepared.max_length == prepared.settings.max_length else "the model's context"
    over = f"over {prepared.max_length:,} tokens ({limit})"
    lines = [line for part in prepared.parts for line in _notes_on(part, over)]
    if prepared.eval and (shared := shared_rows(prepared.train, prepared.eval))[0]:
        pairs = [" = ".join(pair) for pair in shared[1]]
        lines.append(f"{counted(shared[0], 'evaluation row')} also in the training data: {_some(pairs, shared[0])}")
    return lines


def _notes_on(part: TokenizedSource, over: str) -> list[str]:
    findings, files, lines = part.findings, part.files, []
    for event, count in findings.events.items():
        places = _places(findings.examples[event], files.labels, count)
        rows = counted(count, "row")
        lines.append(f"{rows} {over} {event}: {places}" if event in events.OVERLONG else f"In {rows} {event}: {places}")
    if findings.bad_rows:
        places = _places([problem.place for problem in findings.problems], files.labels, findings.bad_rows)
        lines.append(f"{counted(findings.bad_rows, 'bad row')} skipped: {places}")
    if findings.unused:
        lines.append(
            f"{files.name}: keys that are not used: {_some(sorted(findings.unused), len(findings.unused), 12)}"
        )
    if files.left_out:
        lines.append(
            f"{files.name}: files that are not read: {_some(list(map(str, files.left_out)), len(files.left_out))}"
        )
    return lines


def _places(places: list[RowLocation], labels: list[str], count: int) -> str:
    """A file is named once for a run of its lines."""
    items = [place.describe(labels) for place in places]
    for index, (before, place) in enumerate(pairwise(places), 1):
        if place.file == before.file:
            items[index] = items[index].removeprefix(labels[place.file]).lstrip(": ")
    return _some(items, count)


def _some(items: list[str], count: int, most: int = EXAMPLES) -> str:
    return ", ".join(items[:most]) + ", ..." * (count > most)


def _distinct(dataset: Dataset) -> np.ndarray:
    return np.flatnonzero(np.bincount(dataset.rows))


def _histogram(lengths: np.ndarray) -> list[dict[str, int]]:
    """Sequences by their length, in bins that double."""
    bins = np.ceil(np.log2(np.maximum(lengths, _SHORTEST_BIN))).astype(int)
    counts = np.bincount(bins)
    return [{"up_to": 2**power, "sequences": int(counts[power])} for power in range(bins.min(), len(counts))]
