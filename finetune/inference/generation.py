"""Writing several replies at a time. When one ends, the next question takes its slot.

A prompt goes through the model alone, and a pass that continues replies always has a token for every slot. So the
shapes that a row meets, and with them its rounding, do not depend on the other rows.
"""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import torch
from transformers import (
    RepetitionPenaltyLogitsProcessor,
    TemperatureLogitsWarper,
    TopKLogitsWarper,
    TopPLogitsWarper,
)

from finetune.chat.messages import IGNORE_INDEX, UNLIMITED, Tokens
from finetune.chat.processor import Processor
from finetune.chat.replies import FinishReason, Reply, ReplyReader
from finetune.config.sampling import Sampling
from finetune.data.batch import MicroBatch, collate, with_dummy_image
from finetune.inference.requests import Request
from finetune.models.causal_lm import Score


@dataclass
class SequenceState:
    """A reply that is being written."""

    request: Request
    prompt: Tokens
    random: torch.Generator
    ids: list[int] = field(default_factory=list)
    position: int = 0
    """Of the newest token."""
    finish_reason: FinishReason | None = None


@dataclass(frozen=True)
class Generator:
    score: Score
    processor: Processor
    slots: int
    supports_kv_cache: bool
    agree: Callable[[Sequence[int]], Sequence[int]] = lambda flags: flags
    """Under ZeRO-3, the largest of each flag over the ranks: they must all make the same passes."""
    shares_tower: bool = False

    def replies(self, requests: Iterable[Request], sampling: Sampling) -> Iterator[tuple[Request, Reply]]:
        """In the order of the questions, each of which has a prompt."""
        waiting: deque[SequenceState] = deque()
        for state in self.states(requests, sampling):
            if len(state.ids) == 1:
                waiting.append(state)
            while waiting and waiting[0].finish_reason:
                yield waiting[0].request, self.reply(waiting.popleft())

    def reply(self, state: SequenceState) -> Reply:
        reader = ReplyReader(self.processor)
        answer = reader.answer(state.prompt, state.ids, state.request.tools)
        return Reply(reader.text(state.ids).strip(), state.ids, state.finish_reason or "length", **vars(answer))

    def states(self, requests: Iterable[Request], sampling: Sampling) -> Iterator[SequenceState]:
        """Yields a draft each time that it has gained a token."""
        live: list[SequenceState | None] = [None] * self.slots
        upcoming = (SequenceState(each, each.prompt, _seeded(sampling, each)) for each in requests if each.prompt)
        while True:
            if None in live and (state := next(upcoming, None)):
                slots = [live.index(None)]
                live[slots[0]], batch = state, self._whole(state)
            else:
                slots = list(range(self.slots))
                batch = self._whole(live[0]) if live[0] and not self.supports_kv_cache else self._next_tokens(live)
            is_busy, has_image = self.agree([any(live), batch.pixel_values is not None])
            if not is_busy:
                return
            if has_image and self.shares_tower:
                batch = with_dummy_image(batch, self.processor.images)
            logits = self.score(replace(batch, slots=slots if self.supports_kv_cache else ()), "logits")
            for slot, token in zip(slots, _choose(logits, [live[slot] for slot in slots], sampling), strict=True):
                if state := live[slot]:
                    self._extend(state, token, sampling)
                    live[slot] = None if state.finish_reason else state
                    yield state

    def _whole(self, state: SequenceState) -> MicroBatch:
        ids = state.prompt.input_ids + state.ids
        batch = collate([Tokens(ids, [IGNORE_INDEX] * len(ids), state.prompt.images)], self.processor.images)
        state.position = int(batch.position_ids.max())
        return replace(batch, logits_to_keep=torch.tensor([batch.lengths[0] - 1]))

    def _next_tokens(self, live: list[SequenceState | None]) -> MicroBatch:
        ids, position_ids = torch.tensor([(state.ids[-1], state.position) if state else (0, 0) for state in live]).T
        axes = self.processor.images.axes if self.processor.images else 1
        return MicroBatch(
            ids.contiguous(), position_ids.repeat(axes, 1), [1] * len(live), torch.arange(len(live)), ids[:0]
        )

    def _extend(self, state: SequenceState, token: int, sampling: Sampling) -> None:
        state.ids.append(token)
        state.position += 1
        if token in self.processor.stop_ids:
            state.finish_reason = "stop"
        elif len(state.ids) >= min(
            sampling.max_new_tokens, (self.processor.context or UNLIMITED) - state.prompt.length
        ):
            state.finish_reason = "length"


def _seeded(sampling: Sampling, request: Request) -> torch.Generator:
    (seed,) = np.random.SeedSequence([sampling.seed, request.number]).generate_state(1)
    return torch.Generator().manual_seed(int(seed))


def _choose(logits: torch.Tensor, states: list[SequenceState | None], sampling: Sampling) -> list[int]:
    if not sampling.temperature and sampling.repetition_penalty == 1:
        return logits.argmax(1).tolist()
    # On the host, where a seed means the same for every device.
    return [_draw(row[None], state, sampling) if state else 0 for row, state in zip(logits.cpu(), states, strict=True)]


def _draw(logits: torch.Tensor, state: SequenceState, sampling: Sampling) -> int:
    seen = torch.tensor([state.prompt.input_ids + state.ids])
    logits = RepetitionPenaltyLogitsProcessor(float(sampling.repetition_penalty))(seen, logits)
    if not sampling.temperature:
        return int(logits.argmax())
    logits = TemperatureLogitsWarper(float(sampling.temperature))(seen, logits)
    if sampling.top_k:
        logits = TopKLogitsWarper(sampling.top_k)(seen, logits)
    if sampling.top_p < 1:
        logits = TopPLogitsWarper(sampling.top_p)(seen, logits)
    return int(torch.multinomial(logits.softmax(1), 1, generator=state.random))
