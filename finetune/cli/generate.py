"""Write a reply to each row of a file. Repeating the command continues an interrupted job."""

import argparse
import sys
from collections.abc import Iterator
from dataclasses import asdict, replace
from fnmatch import fnmatch
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Any

from finetune.cli.models import Request, add_model_arguments, note
from finetune.config.schema import expand_home
from finetune.errors import UserError, counted
from finetune.runtime.console import plain_console, share_done

if TYPE_CHECKING:
    from finetune.data.sources import Files
    from finetune.inference.generation import Reply
    from finetune.inference.questions import Question, Questions


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--input", required=True, help="data in any format that training reads")
    parser.add_argument("--output", required=True, type=Path, help="a JSON Lines file, with a line for each row")
    parser.add_argument("--overwrite", action="store_true", help="start again, whatever the output holds")
    add_model_arguments(parser)


def run(arguments: argparse.Namespace) -> int:
    request, output = Request(arguments), expand_home(arguments.output)
    from finetune.inference.answers_file import AnswersFile

    files, cut = request.files("--input", arguments.input), 0
    _check_output(output, files)
    with (
        request.questions("--input", files, to_score=False) as questions,
        AnswersFile.opened(output, _job(request)) as answers,
    ):
        if done := answers.resume(questions, overwrite=arguments.overwrite):
            note(f"{output} has {done:,} of the {counted(len(questions), 'row')} already.")
        try:
            with share_done(plain_console(sys.stderr), "Writing") as progress:
                for question, reply in _replies(request, questions, done, arguments.batch_size):
                    answers.write(question, reply)
                    cut += bool(reply and reply.finish_reason == "length")
                    progress(str(output), (question.number + 1) / len(questions))
        except KeyboardInterrupt:
            note(f"Stopped. {output} keeps the finished rows. Repeat the command to continue.")
            raise
    unfinished = f" {cut:,} did not stop; see --max-new-tokens." * bool(cut)
    note(f"Wrote {counted(len(questions) - done, 'row')} to {output}.{unfinished}")
    return 0


def _check_output(output: Path, files: "Files") -> None:
    if output == Path("-"):
        raise UserError("--output: a job needs a file, so that it can continue. Name one.")
    if output.exists() and any(map(output.samefile, files.paths)):
        raise UserError(f"--output: {output} is part of the input. Name another file.")
    place, given = output.resolve(), expand_home(files.name).resolve()
    if place.is_relative_to(given) or fnmatch(str(place), str(given)):
        raise UserError(f"--output: {output} would be read as part of {files.name} next time. Put it elsewhere.")


def _job(request: Request) -> list[Any]:
    """All that decides the replies, beyond rounding."""
    blueprint, saved, sampling = request.blueprint, request.blueprint.saved, request.sampling
    if not sampling.temperature:
        sampling = replace(sampling, top_p=1.0, top_k=0, seed=0)
    settings = [request.placement.quantize, asdict(sampling), blueprint.origin.model.max_pixels]
    return [blueprint.weights.stored.fingerprint, saved and saved.fingerprint(), settings]


def _replies(
    request: Request, questions: "Questions", done: int, batch_size: int
) -> Iterator[tuple["Question", "Reply | None"]]:
    if done == len(questions):
        return
    with request.load() as model, model.generator(batch_size) as generator:
        replies = generator.replies(islice(questions, done, None), request.sampling)
        for question in islice(questions, done, None):
            yield question, next(replies)[1] if question.prompt else None
