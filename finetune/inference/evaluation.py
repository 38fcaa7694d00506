"""Measuring a loaded model, and its base, on a file's rows."""

from collections.abc import Iterable, Iterator
from contextlib import nullcontext
from typing import Any

from finetune.chat.messages import Tokens
from finetune.data.batches import collate
from finetune.data.prepare import Progress
from finetune.inference.model import Model
from finetune.inference.questions import Question, Questions
from finetune.inference.sampling import Sampling
from finetune.inference.scores import Tally, plain_text

_PASS_TOKENS = 2048


def evaluate(
    model: Model, questions: Questions, sampling: Sampling | None, batch_size: int, shown: int, progress: Progress
) -> dict[str, Any]:
    """Without `sampling`, nothing is generated. The examples are the first `shown` rows that get a reply."""
    examples: dict[int, dict[str, Any]] = {}
    figures = {}
    for side in ("response", "base") if model.has_adapter else ("response",):
        tally, name = Tally(), "the base" if side == "base" else "the model"
        with model.base() if side == "base" else nullcontext():
            for sequences in _passes(_counted(questions, f"{name}'s loss", progress), model.blueprint.packs):
                tally.add_tokens(model.score(collate(sequences, model.codec.images), "with_hits"))
            with model.generator(batch_size) as generator:
                asked = _counted(questions, f"{name}'s replies", progress)
                for question, reply in generator.replies(asked, sampling) if sampling else ():
                    tally.add_reply(reply, question.expected)
                    if question.number in examples or len(examples) < shown:
                        facts = {"place": question.place, "question": question.asked}
                        facts["reference"] = plain_text(question.expected)
                        examples.setdefault(question.number, facts)[side] = plain_text(reply.answer)
        figures[side] = tally.of_tokens() | (tally.of_replies() if sampling else {})
    counts = {"rows": len(questions), "skipped": questions.bad_rows}
    counts["dropped"] = sum(not (question.sequences or question.problem) for question in questions)
    return counts | tally.counts | figures["response"] | {"base": figures.get("base"), "examples": [*examples.values()]}


def _counted(questions: Questions, name: str, progress: Progress) -> Iterator[Question]:
    for question in questions:
        progress(name, question.number / len(questions))
        yield question
    progress(name, 1)


def _passes(questions: Iterable[Question], packs: bool) -> Iterator[list[Tokens]]:
    waiting: list[Tokens] = []
    for tokens in (tokens for question in questions for tokens in question.sequences):
        if waiting and (not packs or sum(each.length for each in waiting) + tokens.length > _PASS_TOKENS):
            yield waiting
            waiting = []
        waiting.append(tokens)
    if waiting:
        yield waiting
