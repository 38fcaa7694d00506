"""Writing several replies at a time. When one ends, the next question takes its slot.

A prompt goes through the model alone, and a pass that continues replies always has a token for every slot. So the
shapes that a row meets, and with them its rounding, do not depend on the other rows.
"""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal

import numpy as np
import torch
from transformers import (
    RepetitionPenaltyLogitsProcessor,
    TemperatureLogitsWarper,
    TopKLogitsWarper,
    TopPLogitsWarper,
)

from finetune.chat.codec import ChatCodec
from finetune.chat.messages import NO_LOSS, UNLIMITED, Call, Tokens
from finetune.chat.replies import Answer, ReplyReader
from finetune.data.batches import Batch, collate, with_stand_in
from finetune.inference.questions import Question
from finetune.inference.sampling import Sampling
from finetune.objectives.scorer import Score

FinishReason = Literal["stop", "length"]


@dataclass(frozen=True)
class Reply:
    response: str
    """All that the model wrote."""
    token_ids: list[int]
    """The new tokens, with the stop id if one came."""
    finish_reason: FinishReason
    content: str
    """The response without its reasoning and its tool calls."""
    reasoning: str
    tool_calls: list[Call]

    @property
    def answer(self) -> Answer:
        return Answer(self.content, self.reasoning, self.tool_calls)


@dataclass
class Draft:
    """A reply that is being written."""

    question: Question
    prompt: Tokens
    random: torch.Generator
    ids: list[int] = field(default_factory=list)
    position: int = 0
    """Of the newest token."""
    finish_reason: FinishReason | None = None


@dataclass(frozen=True)
class Generator:
    score: Score
    codec: ChatCodec
    slots: int
    keeps_past: bool
    agree: Callable[[Sequence[int]], Sequence[int]] = lambda flags: flags
    """Under ZeRO-3, the largest of each flag over the ranks: they must all make the same passes."""
    shares_tower: bool = False

    def replies(self, questions: Iterable[Question], sampling: Sampling) -> Iterator[tuple[Question, Reply]]:
        """In the order of the questions, each of which has a prompt."""
        waiting: deque[Draft] = deque()
        for draft in self.drafts(questions, sampling):
            if len(draft.ids) == 1:
                waiting.append(draft)
            while waiting and waiting[0].finish_reason:
                yield waiting[0].question, self.reply(waiting.popleft())

    def reply(self, draft: Draft) -> Reply:
        reader = ReplyReader(self.codec)
        answer = reader.answer(draft.prompt, draft.ids, draft.question.tools)
        return Reply(reader.text(draft.ids).strip(), draft.ids, draft.finish_reason or "length", **vars(answer))

    def drafts(self, questions: Iterable[Question], sampling: Sampling) -> Iterator[Draft]:
        """Yields a draft each time that it has gained a token."""
        live: list[Draft | None] = [None] * self.slots
        upcoming = (Draft(each, each.prompt, _seeded(sampling, each)) for each in questions if each.prompt)
        while True:
            if None in live and (draft := next(upcoming, None)):
                slots = [live.index(None)]
                live[slots[0]], batch = draft, self._whole(draft)
            else:
                slots = list(range(self.slots))
                batch = self._whole(live[0]) if live[0] and not self.keeps_past else self._next_tokens(live)
            is_busy, has_image = self.agree([any(live), batch.pixels is not None])
            if not is_busy:
                return
            if has_image and self.shares_tower:
                batch = with_stand_in(batch, self.codec.images)
            logits = self.score(replace(batch, slots=slots if self.keeps_past else ()), "logits")
            for slot, token in zip(slots, _choose(logits, [live[slot] for slot in slots], sampling), strict=True):
                if draft := live[slot]:
                    self._extend(draft, token, sampling)
                    live[slot] = None if draft.finish_reason else draft
                    yield draft

    def _whole(self, draft: Draft) -> Batch:
        ids = draft.prompt.input_ids + draft.ids
        batch = collate([Tokens(ids, [NO_LOSS] * len(ids), draft.prompt.images)], self.codec.images)
        draft.position = int(batch.positions.max())
        return replace(batch, predicting=torch.tensor([batch.lengths[0] - 1]))

    def _next_tokens(self, live: list[Draft | None]) -> Batch:
        ids, positions = torch.tensor([(draft.ids[-1], draft.position) if draft else (0, 0) for draft in live]).T
        axes = self.codec.images.axes if self.codec.images else 1
        return Batch(ids.contiguous(), positions.repeat(axes, 1), [1] * len(live), torch.arange(len(live)), ids[:0])

    def _extend(self, draft: Draft, token: int, sampling: Sampling) -> None:
        draft.ids.append(token)
        draft.position += 1
        if token in self.codec.stop_ids:
            draft.finish_reason = "stop"
        elif len(draft.ids) >= min(sampling.max_new_tokens, (self.codec.context or UNLIMITED) - draft.prompt.length):
            draft.finish_reason = "length"


def _seeded(sampling: Sampling, question: Question) -> torch.Generator:
    (seed,) = np.random.SeedSequence([sampling.seed, question.number]).generate_state(1)
    return torch.Generator().manual_seed(int(seed))


def _choose(logits: torch.Tensor, drafts: list[Draft | None], sampling: Sampling) -> list[int]:
    if not sampling.temperature and sampling.repetition_penalty == 1:
        return logits.argmax(1).tolist()
    # On the host, where a seed means the same for every device.
    return [_draw(row[None], draft, sampling) if draft else 0 for row, draft in zip(logits.cpu(), drafts, strict=True)]


def _draw(logits: torch.Tensor, draft: Draft, sampling: Sampling) -> int:
    seen = torch.tensor([draft.prompt.input_ids + draft.ids])
    logits = RepetitionPenaltyLogitsProcessor(float(sampling.repetition_penalty))(seen, logits)
    if not sampling.temperature:
        return int(logits.argmax())
    logits = TemperatureLogitsWarper(float(sampling.temperature))(seen, logits)
    if sampling.top_k:
        logits = TopKLogitsWarper(sampling.top_k)(seen, logits)
    if sampling.top_p < 1:
        logits = TopPLogitsWarper(sampling.top_p)(seen, logits)
    return int(torch.multinomial(logits.softmax(1), 1, generator=draft.random))
