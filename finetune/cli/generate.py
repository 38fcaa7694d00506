"""Write a reply to each row of a file. Repeating the command continues an interrupted job."""

import argparse
import sys
from collections.abc import Iterator
from dataclasses import asdict, replace
from fnmatch import fnmatch
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Any

from finetune.cli.model_arguments import ModelArguments, add_model_arguments, note
from finetune.config.schema import expand_home
from finetune.console import plain_console, progress_bar
from finetune.errors import UserError, counted

if TYPE_CHECKING:
    from finetune.chat.replies import Reply
    from finetune.data.sources import SourceFiles
    from finetune.inference.requests import Request, RequestSpool


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the flags of `finetune generate`."""
    parser.add_argument("--input", required=True, help="data in any format that training reads")
    parser.add_argument("--output", required=True, type=Path, help="a .jsonl, .csv or .parquet file for the replies")
    parser.add_argument("--overwrite", action="store_true", help="start again, whatever the output holds")
    add_model_arguments(parser)


def run(arguments: argparse.Namespace) -> int:
    """Write the replies that the output file does not have yet."""
    model_arguments, output = ModelArguments(arguments), expand_home(arguments.output)
    from finetune.inference.output_file import OutputFile

    files, cut = model_arguments.files("--input", arguments.input), 0
    _check_output(output, files)
    with (
        model_arguments.requests("--input", files, to_score=False) as requests,
        OutputFile.opened(output, _job(model_arguments), overwrite=arguments.overwrite) as answers,
    ):
        if done := answers.resume(requests):
            note(f"{output} has {done:,} of the {counted(len(requests), 'row')} already.")
        if answers.is_misnamed:
            note(f"{output} was begun as JSON Lines, and stays so. For a table, add --overwrite or name another file.")
        if output.suffix.lower() in (".xlsx", ".xls", ".ods", ".tsv"):
            note(f"{output} will hold JSON Lines, despite its name. For a spreadsheet, end the name in .csv.")
        try:
            with progress_bar(plain_console(sys.stderr), "Writing") as progress:
                for request, reply in _replies(model_arguments, requests, done, arguments.batch_size):
                    answers.write(request, reply)
                    cut += bool(reply and reply.finish_reason == "length")
                    progress(str(output), (request.number + 1) / len(requests))
        except KeyboardInterrupt:
            command = "the command without --overwrite" if arguments.overwrite else "the command"
            note(f"Stopped. The finished rows of {output} are kept. Repeat {command} to continue.")
            raise
        answers.finish()
    unfinished = f" {cut:,} of the replies hit the length limit. Raise --max-new-tokens." if cut else ""
    note(f"Wrote {counted(len(requests) - done, 'row')} to {output}.{unfinished}")
    return 0


def _check_output(output: Path, files: "SourceFiles") -> None:
    if output == Path("-"):
        raise UserError("--output must be a file, so that an interrupted job can continue. Try replies.jsonl.")
    if output.exists() and any(map(output.samefile, files.paths)):
        raise UserError(f"--output: {output} is part of the input. Name another file.")
    place, given = output.resolve(), expand_home(files.name).resolve()
    if place.is_relative_to(given) or fnmatch(str(place), str(given)):
        raise UserError(f"--output: {output} would be read as part of {files.name} next time. Put it elsewhere.")


def _job(model_arguments: ModelArguments) -> list[Any]:
    """List everything that decides the replies, apart from rounding. A job continues only if this is the same."""
    adapter, sampling = model_arguments.spec.adapter, model_arguments.sampling
    if not sampling.temperature:
        sampling = replace(sampling, top_p=1.0, top_k=0, seed=0)
    placement = model_arguments.placement
    quantize = f"{placement.quantize} with experts" if placement.quantize_experts else placement.quantize
    settings = [quantize, asdict(sampling), model_arguments.source.model.max_pixels]
    return [model_arguments.weights.stored.fingerprint, adapter and adapter.fingerprint(), settings]


def _replies(
    model_arguments: ModelArguments, requests: "RequestSpool", done: int, batch_size: int
) -> Iterator[tuple["Request", "Reply | None"]]:
    if done == len(requests):
        return
    with model_arguments.load() as model, model.generator(batch_size) as generator:
        replies = generator.replies(islice(requests, done, None), model_arguments.sampling)
        for request in islice(requests, done, None):
            yield request, next(replies)[1] if request.prompt else None
