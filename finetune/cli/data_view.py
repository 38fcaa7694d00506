"""What `finetune data` prints."""

from collections.abc import Iterator
from itertools import groupby
from typing import TYPE_CHECKING, Any

from rich.console import Console
from rich.text import Text

from finetune.chat.messages import IGNORE_INDEX, Tokens
from finetune.console import printable
from finetune.data.dataset import Dataset
from finetune.data.prepare import PreparedData
from finetune.data.report import figures, notes, shared_rows
from finetune.errors import counted, listing

if TYPE_CHECKING:
    from finetune.chat.processor import Processor

_BAR_WIDTH = 40


def as_json(prepared: PreparedData, show: int) -> dict[str, Any]:
    train, evaluation = prepared.train, prepared.eval
    shared, shared_examples = shared_rows(train, evaluation) if evaluation else (0, [])
    examples = [
        {"conversation": number, "place": train.place_of(sequence), "input_ids": tokens.input_ids}
        | {"labels": tokens.labels, "images": [str(image.path) for image in tokens.images]}
        | {"side": _side(train, tokens)}
        for number, sequence, tokens in _first(train, show)
    ]
    return figures(train) | {
        "max_length": prepared.max_length,
        "eval": evaluation and figures(evaluation),
        "shared_with_eval": shared,
        "shared_examples": shared_examples,
        "notes": notes(prepared),
        "problems": _problems(prepared),
        "examples": examples,
    }


def _first(dataset: Dataset, count: int) -> Iterator[tuple[int, int, Tokens]]:
    for index in range(min(count, len(dataset))):
        for sequence in dataset.sequences_of(index):
            yield index + 1, sequence, dataset.tokens(sequence)


def _side(dataset: Dataset, tokens: Tokens) -> str | None:
    return ("rejected" if tokens.is_rejected else "chosen") if dataset.has_pairs else None


def _problems(prepared: PreparedData) -> list[str]:
    pairs = ((part, problem) for part in prepared.parts for problem in part.findings.problems)
    return [f"{problem.place.describe(part.files.labels)}: {problem.text}" for part, problem in pairs]


def print_conversations(console: Console, dataset: Dataset, processor: "Processor", count: int) -> None:
    """The mark is in a margin, where no text can imitate it."""
    for number, sequence, tokens in _first(dataset, count):
        counts = f"{counted(tokens.length, 'token')}, {tokens.supervised:,} supervised"
        image = "".join(f", image {each.path}" for each in tokens.images)
        title = f"Pair {number}, {side}" if (side := _side(dataset, tokens)) else f"Conversation {number}"
        console.print(printable(f"{title}, {dataset.place_of(sequence)}: {counts}{image}"), style="bold")
        for has_loss, pairs in groupby(
            zip(tokens.input_ids, tokens.labels, strict=True), lambda p: p[1] != IGNORE_INDEX
        ):
            for line in _spelt([token for token, _ in pairs], processor).split():
                console.print(Text("  loss | " if has_loss else "       | ", style="green" * has_loss) + line)
        console.print()


def _spelt(ids: list[int], processor: "Processor") -> Text:
    spellings = {processor.tokenizer.eos: "</s>"} | {
        token: name for name, token in processor.tokenizer.special_tokens.items()
    }
    text = Text()
    for is_control, run in groupby(ids, spellings.__contains__):
        if is_control:
            text.append(printable("".join(spellings[token] for token in run)), "reverse")
        else:
            text.append(printable(processor.tokenizer.decode(run)).replace("\t", "\\t").replace("\n", "\\n\n"))
    return text


def print_report(console: Console, prepared: PreparedData) -> None:
    lines = _describe("train", figures(prepared.train), with_sources=True)
    if prepared.eval:
        lines += _describe("eval", figures(prepared.eval), with_sources=not prepared.settings.eval_fraction)
        lines.append(("shared", f"{counted(shared_rows(prepared.train, prepared.eval)[0], 'row')} in train and eval"))
    lines += [("note", note) for note in notes(prepared)]
    for label, text in lines:
        console.print(printable(f"{label:<12} {text}".rstrip(), one_line=True))
    if problems := _problems(prepared):
        console.print(printable(f"\nSkipped:\n{listing(problems, prepared.skipped)}"))


def _describe(name: str, found: dict[str, Any], *, with_sources: bool) -> list[tuple[str, str]]:
    lines = [] if with_sources else [(name, "held out from train")]
    for source in found["sources"] if with_sources else ():
        formats = "; ".join(f"{kind} ({count:,})" for kind, count in source["formats"].items())
        extras = f", {source['files']:,} files" * (source["files"] > 1)
        extras += f", weight {source['weight']:g}" * (source["weight"] != 1)
        lines += [(name, source["path"] + extras), ("  format", formats)]
    counts = [f"{found['rows']:,}"]
    counts += [f"{found['conversations']:,} conversations in an epoch"] * (found["conversations"] != found["rows"])
    counts += [counted(found["images"], "image")] * bool(found["images"])
    counts += [f"{found[key]:,} {key}" for key in ("dropped", "cut") if with_sources]
    lines += [
        ("  rows", ", ".join(counts)),
        ("  tokens", f"{found['tokens']:,}, of which {found['supervised_tokens']:,} are supervised"),
        ("  duplicates", f"{found['duplicates']:,}"),
        *(("", f"{later} repeats {first}") for later, first in found["duplicate_examples"]),
        ("  lengths", f"median {found['median_length']:,}, longest {found['longest']:,}"),
    ]
    most = max(entry["sequences"] for entry in found["histogram"])
    for entry in found["histogram"]:
        bar = "#" * -(-_BAR_WIDTH * entry["sequences"] // most)
        lines.append(("", f"up to {entry['up_to']:>7,} {entry['sequences']:>10,}  {bar}"))
    return [*lines, ("", "")]
