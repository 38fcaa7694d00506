"""These statistics and notes on prepared data are printed by `finetune data`, and before a run's first step."""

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
# KTO's paper lets the desirable side weigh up to 4/3 of the other. The same slack is given the other way, so that data
# which is about even gets no note.
_LABEL_RATIO = 4 / 3


def dataset_stats(dataset: Dataset) -> dict[str, Any]:
    """Return a dataset's counts, under the keys of `finetune data --json`.

    `rows` counts each row once. Conversations, tokens and images are those of one epoch, so they include the repeats
    that a source's weight asks for, and each piece of a split document.
    """
    pool, parts = dataset.pool, dataset.pool.parts
    counts_by_event = sum((part.findings.events for part in parts), Counter())
    rows = _distinct_rows(dataset)
    _, first, group_of_row = np.unique(pool.token_digests[rows], return_index=True, return_inverse=True)
    originals = rows[first[group_of_row]]
    repeats = np.flatnonzero(originals != rows)
    return {
        "rows": len(rows),
        "conversations": len(dataset),
        "tokens": int(dataset.lengths.sum()),
        "supervised_tokens": int(dataset.supervised.sum()),
        "images": int(dataset.images.sum()),
        "prompts": _prompt_stats(dataset) if dataset.has_prompts else None,
        "labels": label_counts(dataset),
        "dropped": counts_by_event[events.DROPPED],
        "cut": counts_by_event[events.CUT_TO_TURNS] + counts_by_event[events.TRUNCATED],
        "split": counts_by_event[events.SPLIT],
        "identical": counts_by_event[events.IDENTICAL],
        "skipped": sum(part.findings.bad_rows for part in parts),
        "duplicates": len(repeats),
        "duplicate_examples": [[pool.place_of(rows[i]), pool.place_of(originals[i])] for i in repeats[:EXAMPLES]],
        "median_length": int(np.median(dataset.lengths)),
        "longest": int(dataset.lengths.max()),
        "histogram": _histogram(dataset.lengths),
        "sources": [
            {"path": part.files.name, "files": len(part.files.paths), "weight": part.weight}
            | {"formats": dict(part.findings.formats.most_common())}
            for part in parts
        ],
    }


def _prompt_stats(dataset: Dataset) -> dict[str, Any]:
    return {"with_reference": int(dataset.has_reference.sum()), "columns": list(dataset.pool.columns)}


def label_counts(dataset: Dataset) -> dict[str, int] | None:
    """Count the desirable and the undesirable replies of an epoch. Return None if the data has no labels."""
    if dataset.desirable is None:
        return None
    return {"desirable": int(dataset.desirable.sum()), "undesirable": int((~dataset.desirable).sum())}


def contents(stats: dict[str, Any]) -> str:
    """Describe a dataset's prompts or labels, given its `dataset_stats`. Return "" for any other data."""
    if prompts := stats["prompts"]:
        names = prompts["columns"]
        columns = f"; other columns: {_list_first(names, len(names), 12)}" if names else ""
        return f"{prompts['with_reference']:,} with a reference{columns}"
    return ", ".join(f"{count:,} {label}" for label, count in (stats["labels"] or {}).items())


def targets_text(dataset: Dataset) -> str:
    """Say what a dataset has to learn from, for a run's summary."""
    if dataset.has_prompts:
        return f"{dataset.has_reference.sum():,} with a reference"
    labels = "".join(f", {count:,} {label}" for label, count in (label_counts(dataset) or {}).items())
    return f"{dataset.supervised.sum():,} supervised{labels.replace(',', ';', 1)}"


def shared_rows(train: Dataset, evaluation: Dataset | None) -> tuple[int, list[list[str]]]:
    """Return how many eval rows are also trained on, and `[eval location, train location]` for the first few."""
    if evaluation is None:
        return 0, []
    rows, held = _distinct_rows(train), _distinct_rows(evaluation)
    trained, digests = train.pool.token_digests[rows], evaluation.pool.token_digests
    shared = held[np.isin(digests[held], trained)]
    return len(shared), [
        [evaluation.pool.place_of(row), train.pool.place_of(rows[np.argmax(trained == digests[row])])]
        for row in shared[:EXAMPLES]
    ]


def notes(prepared: PreparedData) -> list[str]:
    """Return a line for each way in which what is trained on differs from what is in the files."""
    limit = "data.max_length" if prepared.max_length == prepared.settings.max_length else "the model's context"
    over = f"over {prepared.max_length:,} tokens ({limit})"
    lines = [line for part in prepared.parts for line in _notes_on(part, over)]
    count, examples = shared_rows(prepared.train, prepared.eval)
    if count:
        pairs = [" = ".join(pair) for pair in examples]
        lines.append(f"{counted(count, 'evaluation row')} also in the training data: {_list_first(pairs, count)}")
    return lines + _balance_notes(prepared)


def _balance_notes(prepared: PreparedData) -> list[str]:
    """Advise on `train.label_weights` if the weighted labels are outside the range that KTO's paper recommends."""
    counts = label_counts(prepared.train)
    if not counts or not all(counts.values()):
        return []
    (good, bad), (good_weight, bad_weight) = counts.values(), prepared.label_weights
    ratio = good * good_weight / (bad * bad_weight)
    if 1 / _LABEL_RATIO <= ratio <= _LABEL_RATIO:
        return []
    weights = f"{bad / good:.3g},1" if good < bad else f"1,{good / bad:.3g}"
    heavier, factor = ("desirable", ratio) if ratio > 1 else ("undesirable", 1 / ratio)
    return [
        f"With {good:,} desirable and {bad:,} undesirable replies, the {heavier} ones weigh "
        f"{factor:.3g} times as much in the loss. To balance them, set 'train.label_weights=[{weights}]'."
    ]


def warnings(prepared: PreparedData) -> list[str]:
    """Return a line for each sign that the whole run would learn the wrong thing. They are shown apart from notes."""
    lines = []
    if not prepared.train.images.any() and any(part.findings.takes_images for part in prepared.parts):
        lines.append(
            "NO IMAGES: this is a vision model, but no image was found in any row that is trained on, so it learns "
            'from text alone. If the rows have images, list them under "images", or name their column in '
            "data.columns.images."
        )
    if (counts := label_counts(prepared.train)) and not all(counts.values()):
        lines.append(
            f"ONE LABEL: every reply that is trained on is {max(counts, key=counts.__getitem__)}, so KTO has nothing "
            "to contrast it with. Check the labels, or name their column in data.columns.label."
        )
    return lines


def _notes_on(part: TokenizedSource, over: str) -> list[str]:
    findings, files, lines = part.findings, part.files, []
    for event, count in findings.events.items():
        places = _list_places(findings.examples[event], files.labels, count)
        rows = counted(count, "row")
        lines.append(f"{rows} {over} {event}: {places}" if event in events.OVERLONG else f"In {rows} {event}: {places}")
    if findings.bad_rows:
        places = _list_places([problem.place for problem in findings.problems], files.labels, findings.bad_rows)
        lines.append(f"{counted(findings.bad_rows, 'bad row')} skipped: {places}")
    if unused := sorted(findings.unused):
        lines.append(f"{files.name}: keys that are not used: {_list_first(unused, len(unused), 12)}")
    if left_out := list(map(str, files.left_out)):
        lines.append(f"{files.name}: files that are not read: {_list_first(left_out, len(left_out))}")
    return lines


def _list_places(places: list[RowLocation], labels: list[str], count: int) -> str:
    """List the first of `count` locations, without repeating a file's name: `a.jsonl:3, 7, b.jsonl:1`."""
    items = [place.describe(labels) for place in places]
    for index, (before, place) in enumerate(pairwise(places), 1):
        if place.file == before.file:
            items[index] = items[index].removeprefix(labels[place.file]).lstrip(": ")
    return _list_first(items, count)


def _list_first(items: list[str], count: int, limit: int = EXAMPLES) -> str:
    return ", ".join(items[:limit]) + (", ..." if count > limit else "")


def _distinct_rows(dataset: Dataset) -> np.ndarray:
    return np.flatnonzero(np.bincount(dataset.rows))


def _histogram(lengths: np.ndarray) -> list[dict[str, int]]:
    """Count the sequences by length, in bins whose upper bounds are powers of two."""
    bins = np.ceil(np.log2(np.maximum(lengths, _SHORTEST_BIN))).astype(int)
    counts = np.bincount(bins)
    return [{"up_to": 2**power, "sequences": int(counts[power])} for power in range(bins.min(), len(counts))]
