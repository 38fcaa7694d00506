"""From a recipe's sources to checked, tokenized corpora. With a warm cache, this loads no tokenizer and no torch."""

import json
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from finetune.config.schema import DataSection, Recipe, Source
from finetune.data.cache import Show, entry_key, open_entry
from finetune.data.dataset import Dataset, RowPool, TokenizedSource, hold_out, weighted
from finetune.data.findings import DROPPED
from finetune.data.sources import list_files
from finetune.errors import UserError, brief, counted, listing

if TYPE_CHECKING:
    from finetune.chat.processor import Processor

Progress = Callable[[str, float], None]
"""Gets a source's name, and the share of it that is done."""


@dataclass(frozen=True)
class PreparedData:
    settings: DataSection
    train: Dataset
    eval: Dataset | None
    parts: list[TokenizedSource]
    """Of both, each once."""

    @property
    def max_length(self) -> int:
        return self.parts[0].entry.summary.max_length

    @property
    def skipped(self) -> int:
        return sum(part.findings.bad_rows for part in self.parts)

    def skipped_lines(self) -> Iterator[str]:
        """JSON Lines, one for each bad row."""
        for part in self.parts:
            for (file, line, row), text, _ in part.entry.problems():
                entry = {"file": part.files.labels[file], "line": line or None, "row": row or None, "problem": text}
                yield json.dumps(entry, ensure_ascii=False) + "\n"


def prepare(
    recipe: Recipe,
    processor_fingerprint: str,
    load_processor: Callable[[], "Processor"],
    progress: Progress | None = None,
) -> PreparedData:
    data, seed = recipe.data, recipe.train.seed
    tokenized = partial(
        _tokenized, recipe, processor_fingerprint, cache(load_processor), progress or (lambda _name, _share: None)
    )
    train = [tokenized(source, held_out=False) for source in data.train]
    held = [tokenized(source, held_out=True) for source in data.eval or ()]
    parts = list({part.entry.folder: part for part in (*train, *held)}.values())
    _refuse_bad_rows(parts, data)
    _check_columns_exist(list(zip((*data.train, *(data.eval or ())), (*train, *held), strict=True)), data)
    for part in parts:
        _refuse_empty(part)
    pool = RowPool(train)
    rows, evaluation = np.arange(len(pool)), None
    if data.eval_fraction:
        rows, held_rows = hold_out(pool, data.eval_fraction, seed)
        evaluation = Dataset(pool, held_rows)
    elif held:
        evaluation = Dataset(held_pool := RowPool(held), np.arange(len(held_pool)))
    return PreparedData(data, Dataset(pool, weighted(pool, rows, seed)), evaluation, parts)


def _tokenized(
    recipe: Recipe,
    processor_fingerprint: str,
    load_processor: Callable[[], "Processor"],
    progress: Progress,
    source: Source,
    *,
    held_out: bool,
) -> TokenizedSource:
    data, pairs = recipe.data, recipe.train.objective_spec.pairs
    files, read_options = list_files(source, held_out=held_out), data.read_options_of(source)

    def tokenize(folder: Path, show: Show) -> None:
        from finetune.data.tokenizing import RowTokenizer, build

        build(folder, files.paths, source.limit, RowTokenizer(load_processor(), data, read_options, pairs), show)

    fitting = [data.max_length, data.overlong, data.supervise]
    settings = [processor_fingerprint, read_options.model_dump_json(), source.limit, pairs, *fitting]
    # Under `skip`, a second try could give the ranks, or a resumed run, other rows.
    retry = data.on_error == "error"
    entry = open_entry(entry_key(files.paths, settings), tokenize, partial(progress, files.name), retry_fetches=retry)
    return TokenizedSource(files, entry, source.weight)


def _refuse_bad_rows(parts: Sequence[TokenizedSource], data: DataSection) -> None:
    def can_skip(part: TokenizedSource) -> bool:
        """Not if a file is unreadable, or if that would leave nothing of a source."""
        return bool(part.findings.formats) and not any(problem.fatal for problem in part.findings.problems)

    failing = [part for part in parts if part.findings.bad_rows and not (data.on_error == "skip" and can_skip(part))]
    if not failing:
        return
    problems = [(part.files.labels, problem) for part in failing for problem in part.findings.problems]
    if data.on_error == "skip":
        problems.sort(key=lambda pair: not pair[1].fatal)
    lines = [f"{problem.place.describe(labels)}: {problem.text}" for labels, problem in problems]
    count = sum(part.findings.bad_rows for part in failing)
    what = "problem" if any(problem.fatal for _, problem in problems) else "bad row"
    advice = "\nTo go on without such rows, set data.on_error=skip." * all(map(can_skip, failing))
    raise UserError(f"The data has {counted(count, what)}:\n{listing(lines, count)}{advice}")


def _check_columns_exist(sources: Sequence[tuple[Source, TokenizedSource]], data: DataSection) -> None:
    """A misspelt name would leave the usual columns in use."""
    for source, part in sources:
        own = "columns" in source.model_fields_set
        seen = {name for _, other in sources if other is part or not own for name in other.findings.mapped}
        for field, name in data.read_options_of(source).columns.items():
            if field not in ("role", "content") and name not in seen and part.findings.formats:
                raise UserError(
                    f"data.columns.{field} is {brief(name)}, but no row of {part.files.name} has that column. "
                    "Correct the name."
                )


def _refuse_empty(part: TokenizedSource) -> None:
    if len(part.entry.table):
        return
    if part.findings.events[DROPPED]:
        raise UserError(
            f"{part.files.name} has no supervised token: no conversation has a reply that fits in "
            f"{counted(part.entry.summary.max_length, 'token')}. Raise data.max_length, "
            "if the model's context is longer than that, or see data.overlong."
        )
    raise UserError(f"{part.files.name} holds no rows. Check the path, and how the file was made.")
