"""This module formats what `finetune data` prints: the report, the previews of conversations, and the JSON."""

import re
from collections.abc import Iterator
from dataclasses import asdict
from itertools import groupby
from typing import TYPE_CHECKING, Any

from rich.console import Console
from rich.text import Text

from finetune.chat.messages import IGNORE_INDEX, Tokens
from finetune.console import printable
from finetune.data.dataset import Dataset
from finetune.data.prepare import PreparedData
from finetune.data.report import contents, dataset_stats, notes, shared_rows, warnings
from finetune.errors import brief, counted, listing, one_line

if TYPE_CHECKING:
    from finetune.chat.processor import Processor
    from finetune.data.prompts import PromptRow

_BAR_WIDTH, _VALUE_WIDTH = 40, 400


def as_json(prepared: PreparedData, show: int) -> dict[str, Any]:
    """Return the object that `--json` prints, with the ids and labels of the first `show` conversations."""
    train, evaluation = prepared.train, prepared.eval
    shared, shared_examples = shared_rows(train, evaluation)
    examples = [
        {"conversation": number, "place": train.place_of(sequence), "input_ids": tokens.input_ids}
        | {"labels": tokens.labels, "images": [str(image.path) for image in tokens.images]}
        | {"side": _side(train, tokens)}
        | _annotations(train, number - 1)
        for number, sequence, tokens in _first_sequences(train, show)
    ]
    return dataset_stats(train) | {
        "max_length": prepared.max_length,
        "eval": evaluation and dataset_stats(evaluation),
        "shared_with_eval": shared,
        "shared_examples": shared_examples,
        "notes": [*warnings(prepared), *notes(prepared)],
        "problems": _problems(prepared),
        "examples": examples,
    }


def _first_sequences(dataset: Dataset, count: int) -> Iterator[tuple[int, int, Tokens]]:
    """Yield the conversation's number, the sequence's index and its tokens, for the first `count` conversations."""
    for index in range(min(count, len(dataset))):
        for sequence in dataset.sequences_of(index):
            yield index + 1, sequence, dataset.tokens(sequence)


def _side(dataset: Dataset, tokens: Tokens) -> str | None:
    return ("rejected" if tokens.is_rejected else "chosen") if dataset.has_pairs else None


def _annotations(dataset: Dataset, conversation: int) -> dict[str, Any]:
    """Return a conversation's label, or what rewards get of a prompt."""
    if dataset.has_prompts:
        return {key: value for key, value in asdict(dataset.prompt_row(conversation)).items() if key != "place"}
    return {} if dataset.desirable is None else {"desirable": bool(dataset.desirable[conversation])}


def _title(dataset: Dataset, number: int, sequence: int, tokens: Tokens) -> str:
    name = f"{dataset.unit.capitalize()} {number}"
    if side := _side(dataset, tokens):
        name += f", {side}"
    elif dataset.desirable is not None:
        name += ", desirable" if dataset.desirable[number - 1] else ", undesirable"
    supervised = "" if dataset.has_prompts else f", {tokens.num_supervised:,} supervised"
    images = "".join(f", image {each.path}" for each in tokens.images)
    return f"{name}, {one_line(dataset.place_of(sequence))}: {counted(tokens.length, 'token')}{supervised}{images}"


def _print_prompt_row(console: Console, row: "PromptRow") -> None:
    """Print a prompt's reference and its other columns, each on one line."""
    if row.reference:
        parts = [row.reference.content, *(asdict(call) for call in row.reference.tool_calls)]
        console.print(one_line(f"reference: {', '.join(brief(part, _VALUE_WIDTH) for part in parts if part)}"))
    for name, value in row.columns.items():
        console.print(one_line(f"column {name}: {brief(value, _VALUE_WIDTH)}"))


def _problems(prepared: PreparedData) -> list[str]:
    return [problem.describe(part.files.labels) for part in prepared.parts for problem in part.findings.problems]


def print_conversations(console: Console, dataset: Dataset, processor: "Processor", count: int) -> None:
    """Print the first `count` conversations, with `loss` beside the tokens whose labels are not masked.

    The mark is in a margin, where no text of the conversation can imitate it.
    """
    for number, sequence, tokens in _first_sequences(dataset, count):
        console.print(printable(_title(dataset, number, sequence, tokens)), style="bold")
        labelled = zip(tokens.input_ids, tokens.labels, strict=True)
        needs_legend = False
        for has_loss, run in groupby(labelled, lambda pair: pair[1] != IGNORE_INDEX):
            margin = Text("  loss | ", style="green") if has_loss else Text("       | ")
            text, is_escaped = _render_tokens([token for token, _ in run], processor)
            needs_legend |= is_escaped
            for line in text.split():
                console.print(margin + line)
        if needs_legend:
            console.print("A backslash after its first character marks ordinary text that only spells a special token.")
        if dataset.has_prompts:
            _print_prompt_row(console, dataset.prompt_row(number - 1))
        console.print()


def _render_tokens(ids: list[int], processor: "Processor") -> tuple[Text, bool]:
    r"""Decode token ids for the terminal, with special tokens highlighted, and tabs and line breaks spelt out.

    Text that spells a special token is escaped, as in `<\|user|>`, so that the two differ without colours too. The
    second result says whether there was such text.
    """
    tokenizer = processor.tokenizer
    spellings = {tokenizer.eos: "</s>"} | {token: name for name, token in tokenizer.special_tokens.items()}
    # Spellings that are words, such as ChatGLM's `sop`, would be found inside other words.
    tags = "|".join(re.escape(name) for name in spellings.values() if not name.isalpha())
    text, is_escaped = Text(), False
    for is_special, run in groupby(ids, spellings.__contains__):
        if is_special:
            text.append(printable("".join(spellings[token] for token in run)), "reverse")
        else:
            plain, count = re.subn(tags, lambda tag: f"{tag[0][0]}\\{tag[0][1:]}", printable(tokenizer.decode(run)))
            is_escaped |= count > 0
            text.append(plain.replace("\n", "\\n\n"))
    return text, is_escaped


def print_report(console: Console, prepared: PreparedData) -> None:
    """Print the statistics of the train and eval data, the notes, and the rows that were skipped."""
    lines = _describe("train", dataset_stats(prepared.train), with_sources=True)
    if prepared.eval:
        lines += _describe("eval", dataset_stats(prepared.eval), with_sources=not prepared.settings.eval_fraction)
        lines.append(("shared", f"{counted(shared_rows(prepared.train, prepared.eval)[0], 'row')} in train and eval"))
    lines += [("note", note) for note in notes(prepared)]
    for label, text in lines:
        console.print(one_line(f"{label:<12} {text}".rstrip()))
    if problems := _problems(prepared):
        console.print(printable(f"\nSkipped:\n{listing(problems, prepared.skipped)}"))
    for warning in warnings(prepared):
        console.print(f"\n{'warning':<12} {warning}", style="bold yellow")


def _describe(name: str, stats: dict[str, Any], *, with_sources: bool) -> list[tuple[str, str]]:
    """Return the report's lines for one dataset, each as a label and its text."""
    lines = [] if with_sources else [(name, "held out from train")]
    for source in stats["sources"] if with_sources else ():
        formats = "; ".join(f"{kind} ({count:,})" for kind, count in source["formats"].items())
        extras = f", {source['files']:,} files" if source["files"] > 1 else ""
        extras += f", weight {source['weight']:g}" if source["weight"] != 1 else ""
        lines += [(name, source["path"] + extras), ("  format", formats)]
    counts = [f"{stats['rows']:,}"]
    if stats["conversations"] != stats["rows"]:
        counts.append(f"{stats['conversations']:,} {'prompts' if stats['prompts'] else 'conversations'} in an epoch")
    if stats["images"]:
        counts.append(counted(stats["images"], "image"))
    counts += [f"{stats[key]:,} {key}" for key in ("dropped", "cut") if with_sources]
    lines.append(("  rows", ", ".join(counts)))
    if text := contents(stats):
        lines.append(("  prompts" if stats["prompts"] else "  labels", text))
    kind = " in the prompts" if stats["prompts"] else f", of which {stats['supervised_tokens']:,} are supervised"
    lines += [
        ("  tokens", f"{stats['tokens']:,}{kind}"),
        ("  duplicates", f"{stats['duplicates']:,}"),
        *(("", f"{later} repeats {first}") for later, first in stats["duplicate_examples"]),
        ("  lengths", f"median {stats['median_length']:,}, longest {stats['longest']:,}"),
    ]
    most = max(entry["sequences"] for entry in stats["histogram"])
    for entry in stats["histogram"]:
        bar = "#" * -(-_BAR_WIDTH * entry["sequences"] // most)
        lines.append(("", f"up to {entry['up_to']:>7,} {entry['sequences']:>10,}  {bar}"))
    return [*lines, ("", "")]
