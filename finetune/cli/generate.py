"""Write a reply to each row of a file. Repeating the command continues an interrupted job."""

import argparse
import sys
from collections.abc import Iterator
from dataclasses import asdict
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Any

from finetune.cli.models import Request, add_model_arguments, note
from finetune.config.schema import expand_home
from finetune.errors import UserError, counted
from finetune.runtime.console import plain_console, share_done

if TYPE_CHECKING:
    from finetune.inference.generation import Reply
    from finetune.inference.questions import Question, Questions


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--input", required=True, help="data in any format that training reads")
    parser.add_argument("--output", required=True, type=Path, help="a JSON Lines file, with a line for each row")
    parser.add_argument("--overwrite", action="store_true", help="start again, whatever the output holds")
    add_model_arguments(parser)


def run(arguments: argparse.Namespace) -> int:
    request, output, given = Request(arguments), expand_home(arguments.output), expand_home(arguments.input)
    from finetune.inference.answers_file import AnswersFile

    if output.exists() and given.exists() and output.samefile(given):
        raise UserError(f"--output: {output} is the input. Name another file.")
    with (
        request.questions("--input", arguments.input, to_score=False) as questions,
        AnswersFile.opened(output, _job(request)) as answers,
    ):
        if done := answers.resume(questions, overwrite=arguments.overwrite):
            note(f"{output} has {done:,} of the {counted(len(questions), 'row')} already.")
        cut = 0
        if done < len(questions):
            with share_done(plain_console(sys.stderr), "Writing") as progress:
                for question, reply in _replies(request, questions, done, arguments.batch_size):
                    answers.write(question, reply)
                    cut += bool(reply and reply.finish_reason == "length")
                    progress(str(output), (question.number + 1) / len(questions))
    note(
        f"Wrote {counted(len(questions) - done, 'row')} to {output}."
        + f" {cut:,} did not stop; see --max-new-tokens." * bool(cut)
    )
    return 0


def _job(request: Request) -> list[Any]:
    """All that decides the replies, beyond rounding."""
    from finetune.models.weights import sample_digest

    blueprint, saved = request.blueprint, request.blueprint.saved
    tuned = saved and [saved.shape, {name: sample_digest(saved, name) for name in saved.specs}]
    settings = [request.placement.quantize, asdict(request.sampling), blueprint.origin.model.max_pixels]
    return [blueprint.weights.stored.fingerprint, tuned, settings]


def _replies(
    request: Request, questions: "Questions", done: int, batch_size: int
) -> Iterator[tuple["Question", "Reply | None"]]:
    with request.load() as model, model.generator(batch_size) as generator:
        replies = generator.replies(islice(questions, done, None), request.sampling)
        for question in islice(questions, done, None):
            yield question, next(replies)[1] if question.prompt else None
