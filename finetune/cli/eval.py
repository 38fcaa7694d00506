"""Measure a model on a file: its loss, and how close its replies come to the references."""

import argparse
import json
import sys
from typing import Any

from rich.console import Console
from rich.table import Table
from rich.text import Text

from finetune.cli.arguments import whole_number
from finetune.cli.model_arguments import ModelArguments, add_model_arguments
from finetune.console import plain_console, printable, progress_bar
from finetune.errors import UserError, counted

_METRICS = {
    "loss": ("loss", ".4f"),
    "perplexity": ("perplexity", ".3f"),
    "token_accuracy": ("token accuracy", ".1%"),
    "exact_match": ("exact match", ".1%"),
    "rouge1": ("ROUGE-1", ".3f"),
    "rouge2": ("ROUGE-2", ".3f"),
    "rouge_l": ("ROUGE-L", ".3f"),
    "bleu": ("BLEU", ".1f"),
    "tool_call_accuracy": ("tool-call accuracy", ".1%"),
    "stopped": ("replies that stopped", ".1%"),
}
_SHOWN_CHARACTERS = 300


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the flags of `finetune eval`."""
    parser.add_argument("--data", required=True, help="data in any format that training reads")
    parser.add_argument("--loss-only", action="store_true", help="generate nothing")
    parser.add_argument("--show", type=whole_number, default=3, metavar="N", help="answers to show (default: 3)")
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    add_model_arguments(parser)


def run(arguments: argparse.Namespace) -> int:
    """Evaluate the model, and print its metrics."""
    model_arguments = ModelArguments(arguments)
    from finetune.evaluation.command import evaluate_file

    with model_arguments.requests("--data", model_arguments.files("--data", arguments.data), to_score=True) as requests:
        if not any(request.sequences for request in requests):
            raise UserError(f"--data: no reply in {arguments.data} fits in data.max_length. Raise it.")
        with model_arguments.load() as model, progress_bar(plain_console(sys.stderr), "Measuring") as progress:
            sampling = None if arguments.loss_only else model_arguments.sampling
            found = evaluate_file(model, requests, sampling, arguments.batch_size, arguments.show, progress)
    if arguments.json:
        print(json.dumps(found))
    else:
        _print(plain_console(sys.stdout), found)
    return 0


def _print(console: Console, found: dict[str, Any]) -> None:
    sides = {"base": found["base"], "tuned": found} if found["base"] else {"model": found}
    for example in found["examples"]:
        table = Table(
            "reference", *sides, title=_text(f"{example['place']}: {example['question']}"), title_justify="left"
        )
        table.add_row(*(_text(example[key]) for key in ("reference", "base", "response") if key in example))
        for column in table.columns:
            column.overflow, column.ratio, table.expand = "fold", 1, True
        console.print(table, soft_wrap=False)
    counts = [counted(found["rows"], "row"), f"{found['supervised_tokens']:,} supervised tokens"]
    labels = {"replies": "with a generated reply", "dropped": "dropped for data.max_length"}
    console.print(", ".join(counts + [f"{found[key]:,} {label}" for key, label in labels.items() if found[key]]))
    console.print(f"{'':<22}" + "".join(f"{name:>12}" for name in sides))
    for key, (label, form) in _METRICS.items():
        if any(side.get(key) is not None for side in sides.values()):
            cells = ("-" if side[key] is None else format(side[key], form) for side in sides.values())
            console.print(f"{label:<22}" + "".join(f"{cell:>12}" for cell in cells))


def _text(text: str) -> Text:
    return Text(printable(text if len(text) <= _SHOWN_CHARACTERS else text[:_SHOWN_CHARACTERS] + "..."))
