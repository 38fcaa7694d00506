"""Measuring a loaded model, and its base, on a file's rows."""

from collections.abc import Iterable, Iterator
from contextlib import nullcontext
from typing import Any

from finetune.chat.messages import Tokens
from finetune.config.sampling import Sampling
from finetune.data.batch import collate
from finetune.data.prepare import Progress
from finetune.inference.model import Model
from finetune.inference.requests import Request, RequestSpool
from finetune.scoring.metrics import MetricAccumulator, plain_text

_PASS_TOKENS = 2048


def evaluate(
    model: Model, requests: RequestSpool, sampling: Sampling | None, batch_size: int, shown: int, progress: Progress
) -> dict[str, Any]:
    """Without `sampling`, nothing is generated. The examples are the first `shown` rows that get a reply."""
    examples: dict[int, dict[str, Any]] = {}
    figures = {}
    for side in ("response", "base") if model.has_adapter else ("response",):
        tally, name = MetricAccumulator(), "the base" if side == "base" else "the model"
        with model.base() if side == "base" else nullcontext():
            for sequences in _passes(_counted(requests, f"{name}'s loss", progress), model.blueprint.packs):
                tally.add_tokens(model.score(collate(sequences, model.processor.images), "with_hits"))
            with model.generator(batch_size) as generator:
                asked = _counted(requests, f"{name}'s replies", progress)
                for request, reply in generator.replies(asked, sampling) if sampling else ():
                    tally.add_reply(reply, request.expected)
                    if request.number in examples or len(examples) < shown:
                        facts = {"place": request.place, "question": request.asked}
                        facts["reference"] = plain_text(request.expected)
                        examples.setdefault(request.number, facts)[side] = plain_text(reply.answer)
        figures[side] = tally.of_tokens() | (tally.of_replies() if sampling else {})
    counts = {"rows": len(requests), "skipped": requests.bad_rows}
    counts["dropped"] = sum(not (request.sequences or request.problem) for request in requests)
    return counts | tally.counts | figures["response"] | {"base": figures.get("base"), "examples": [*examples.values()]}


def _counted(requests: RequestSpool, name: str, progress: Progress) -> Iterator[Request]:
    for request in requests:
        progress(name, request.number / len(requests))
        yield request
    progress(name, 1)


def _passes(requests: Iterable[Request], packs: bool) -> Iterator[list[Tokens]]:
    waiting: list[Tokens] = []
    for tokens in (tokens for request in requests for tokens in request.sequences):
        if waiting and (not packs or sum(each.length for each in waiting) + tokens.length > _PASS_TOKENS):
            yield waiting
            waiting = []
        waiting.append(tokens)
    if waiting:
        yield waiting
