"""This module turns a recipe's data sources into checked, tokenized train and eval datasets.

When every source is in the cache, it loads no tokenizer and does not import torch.
"""

import json
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from finetune.config.schema import DataSection, ReadOptions, Recipe, Source
from finetune.config.template import columns_in
from finetune.data.cache import OnProgress, cache_folder, open_entry
from finetune.data.dataset import Dataset, RowPool, TokenizedSource, hold_out, weighted
from finetune.data.eviction import evict, max_cache_bytes
from finetune.data.findings import DROPPED, BadRows
from finetune.data.formats.columns import describe_missing, nearest_column, normalize_name
from finetune.data.formats.purposes import read_options_for
from finetune.data.label_files import images_by_stem
from finetune.data.rows import first_columns
from finetune.data.sources import list_files
from finetune.errors import UserError, brief, counted

if TYPE_CHECKING:
    from finetune.chat.processor import Processor

Progress = Callable[[str, float], None]
"""This callback gets a source's name, and the fraction of it that is done."""


@dataclass(frozen=True)
class PreparedData:
    """Holds a recipe's train and eval datasets, and the tokenized sources that they are made of."""

    settings: DataSection
    train: Dataset
    eval: Dataset | None
    parts: list[TokenizedSource]
    """The tokenized sources of the train and eval data, each listed once."""
    label_weights: tuple[float, float] = (1.0, 1.0)
    """The recipe's `train.label_weights`, against which the report weighs the labels."""

    @property
    def max_length(self) -> int:
        """The most tokens in a sequence: `data.max_length`, or the model's context if that is shorter."""
        return self.train.max_length

    @property
    def skipped(self) -> int:
        """The number of bad rows that `data.on_error=skip` left out."""
        return sum(part.findings.bad_rows for part in self.parts)

    def skipped_lines(self) -> Iterator[str]:
        """Yield the lines of `skipped.jsonl`, one for each bad row."""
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
    """Tokenize the recipe's sources, or find them in the cache, and return the datasets.

    Bad rows raise one `UserError` that lists them. `load_processor` is called only if a source must be tokenized, and
    `processor_fingerprint` stands for that processor in the cache key.
    """
    data, max_bytes = recipe.data, max_cache_bytes()
    processor, objective = cache(load_processor), recipe.train.objective_spec

    def tokenized(source: Source, *, held_out: bool) -> TokenizedSource:
        files, read_options = list_files(source, held_out=held_out), _read_options(recipe, source)

        def build(folder: Path, show: OnProgress) -> None:
            from finetune.data.tokenizing import RowTokenizer, tokenize_source

            tokenizer = RowTokenizer(processor(), data, read_options, objective.pairs)
            tokenize_source(folder, files.paths, source.limit, tokenizer, show)

        labelling = [
            source.limit,
            objective.pairs,
            type(read_options).__name__,
            data.max_length,
            data.overlong,
            data.supervise,
        ]
        images = images_by_stem(files.paths, read_options)
        settings = [processor_fingerprint, read_options.model_dump_json(), labelling, images]
        show = partial(progress, files.name) if progress else lambda _fraction: None
        # Under `skip`, retrying a download could give the ranks, or a resumed run, different rows.
        retries = data.on_error == "error"
        entry = open_entry(files.paths, settings, build, show, retry_fetches=retries)
        return TokenizedSource(files, entry, source.weight)

    train = [tokenized(source, held_out=False) for source in data.train]
    held = [tokenized(source, held_out=True) for source in data.eval or ()]
    if processor.cache_info().misses:
        # The cache has grown. This recipe's own entries are leased by now.
        evict(cache_folder(), max_bytes)
    parts = list({part.entry.folder: part for part in (*train, *held)}.values())
    sources = list(zip((*data.train, *(data.eval or ())), (*train, *held), strict=True))
    _check_needed_columns(sources, recipe)
    _refuse_bad_rows(parts, data)
    _check_columns_exist(sources, recipe)
    for part in parts:
        _refuse_empty(part, has_prompts=objective.prompts)
    return PreparedData(data, *_datasets(recipe, train, held), parts, recipe.train.label_weights)


def _read_options(recipe: Recipe, source: Source) -> ReadOptions:
    return read_options_for(
        recipe.train.objective_spec, recipe.data.read_options_of(source), has_rewards=bool(recipe.rewards)
    )


def _datasets(
    recipe: Recipe, train: Sequence[TokenizedSource], held: Sequence[TokenizedSource]
) -> tuple[Dataset, Dataset | None]:
    """Return the train and the eval dataset. The same rewards score both, so their prompts have the same columns."""
    columns = list({name: None for part in (*train, *held) for name in part.findings.columns})
    pool, seed = RowPool(train, columns), recipe.train.seed
    rows, evaluation = np.arange(len(pool)), None
    if recipe.data.eval_fraction:
        rows, held_rows = hold_out(pool, recipe.data.eval_fraction, seed)
        evaluation = Dataset(pool, held_rows)
    elif held:
        evaluation = Dataset(held_pool := RowPool(held, columns), np.arange(len(held_pool)))
    return Dataset(pool, weighted(pool, rows, seed)), evaluation


def _refuse_bad_rows(parts: Sequence[TokenizedSource], data: DataSection) -> None:
    def can_skip(part: TokenizedSource) -> bool:
        """Return False if a file is unreadable, or if skipping would leave nothing of the source."""
        return bool(part.findings.formats) and not any(problem.fatal for problem in part.findings.problems)

    failing = [part for part in parts if part.findings.bad_rows and not (data.on_error == "skip" and can_skip(part))]
    if not failing:
        return
    bad_rows, has_fatal = BadRows(), any(problem.fatal for part in failing for problem in part.findings.problems)
    # Under `skip`, the problems that cannot be skipped come first.
    for wanted in [{True}, {False}] if has_fatal and data.on_error == "skip" else [{True, False}]:
        for part in failing:
            for problem in (problem for problem in part.entry.problems() if problem.fatal in wanted):
                bad_rows.add(problem.place.describe(part.files.labels), problem.text)
    raise bad_rows.error(can_skip=all(map(can_skip, failing)), noun="problem" if has_fatal else "bad row")


def _check_needed_columns(sources: Sequence[tuple[Source, TokenizedSource]], recipe: Recipe) -> None:
    """Name a misspelt column once, in place of every row that fails for lack of it, or is read without the template."""
    unmatched, is_used = "", False
    for source, part in sources:
        read_options, has_failed = _read_options(recipe, source), not part.findings.formats
        if not (read_options.template or (has_failed and read_options.columns)):
            continue
        if not (names := first_columns(part.files.paths, read_options)):
            continue
        problem = describe_missing(names, read_options, source=part.files.name, is_unreadable=True)
        if has_failed and problem:
            raise UserError(problem)
        wanted = {*map(normalize_name, columns_in(read_options.template))}
        is_own = "template" in source.model_fields_set
        if wanted and wanted.isdisjoint(map(normalize_name, names)):
            unmatched = problem
            if is_own:
                raise UserError(unmatched)
        elif not is_own:
            is_used = True
    if unmatched and not is_used:
        raise UserError(unmatched)


def _check_columns_exist(sources: Sequence[tuple[Source, TokenizedSource]], recipe: Recipe) -> None:
    """Refuse a name in `data.columns` that no row has. A typo would silently leave the usual columns in use."""
    for source, part in sources:
        own = "columns" in source.model_fields_set
        seen = {name for _, other in sources if other is part or not own for name in other.findings.mapped}
        for field, name in (read_options := _read_options(recipe, source)).named_columns.items():
            if field not in ("role", "content") and name not in seen and part.findings.formats:
                raise UserError(
                    f"data.columns.{field} is {brief(name)}, but no row of {part.files.name} has that column. "
                    f"Correct the name.{nearest_column(name, first_columns(part.files.paths, read_options))}"
                )


def _refuse_empty(part: TokenizedSource, *, has_prompts: bool) -> None:
    if len(part.entry.table):
        return
    if part.findings.events[DROPPED] and has_prompts:
        raise UserError(
            f"{part.files.name} has no prompt that fits in {counted(part.entry.summary.max_length, 'token')}. "
            "Raise data.max_length, if the model's context is longer than that, or shorten the prompts."
        )
    if part.findings.events[DROPPED]:
        raise UserError(
            f"{part.files.name} has no supervised token: no conversation has a reply that fits in "
            f"{counted(part.entry.summary.max_length, 'token')}. Raise data.max_length, "
            "if the model's context is longer than that, or set data.overlong=truncate."
        )
    raise UserError(f"{part.files.name} holds no rows. Check the path, and how the file was made.")
