"""Generation with continuous batching: when one reply ends, the next request takes over its slot.

A prompt is prefilled alone, and a decoding step always has one token for every slot, whether it is in use or not. So
the shapes that a request meets, and with them its rounding, do not depend on the other requests.
"""

from collections import deque
from collections.abc import Iterable, Iterator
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
from finetune.chat.replies import FinishReason, Reply, ReplyReader
from finetune.config.sampling import Sampling
from finetune.data.batch import MicroBatch, collate, with_dummy_image
from finetune.distributed.group import Group
from finetune.inference.requests import Request
from finetune.models.causal_lm import Forward
from finetune.models.spec import ModelSpec


@dataclass
class SequenceState:
    """A reply that is being generated."""

    request: Request
    prompt: Tokens
    random: torch.Generator
    ids: list[int] = field(default_factory=list)
    position: int = 0
    """The position id of the newest token."""
    finish_reason: FinishReason | None = None


class Generator:
    """The generation loop. Each slot has a KV cache in the model, which `models/kv_cache.py` grows."""

    def __init__(self, forward: Forward, spec: ModelSpec, batch_size: int, group: Group | None = None) -> None:
        """`group` is given under ZeRO-3, where ranks with different requests must still run the same modules."""
        self._forward, self._spec, self._processor, self._group = forward, spec, spec.processor, group
        self._slots = batch_size if spec.packs and spec.family.supports_batched_generation else 1
        self._has_kv_cache = spec.family.supports_kv_cache(spec.base)

    def replies(self, requests: Iterable[Request], sampling: Sampling) -> Iterator[tuple[Request, Reply]]:
        """Yield each request that has a prompt with its reply, in the order of the requests."""
        waiting: deque[SequenceState] = deque()
        for state in self.states(requests, sampling):
            if len(state.ids) == 1:
                waiting.append(state)
            while waiting and waiting[0].finish_reason:
                yield waiting[0].request, self.reply(waiting.popleft())

    def reply(self, state: SequenceState) -> Reply:
        """Decode the tokens so far, and parse their reasoning and tool calls."""
        reader = ReplyReader(self._processor)
        answer = reader.answer(state.prompt, state.ids, state.request.tools)
        return Reply(reader.text(state.ids).strip(), state.ids, state.finish_reason or "length", **vars(answer))

    def states(self, requests: Iterable[Request], sampling: Sampling) -> Iterator[SequenceState]:
        """Yield a reply's state each time that it has gained a token."""
        live: list[SequenceState | None] = [None] * self._slots
        upcoming = (SequenceState(each, each.prompt, _seeded(sampling, each)) for each in requests if each.prompt)
        while True:
            if None in live and (state := next(upcoming, None)):
                slots = new_slots = [live.index(None)]
                live[slots[0]], batch = state, self._prefill(state)
            else:
                slots, new_slots = list(range(self._slots)), [slot for slot, each in enumerate(live) if not each]
                batch = self._prefill(live[0]) if live[0] and not self._has_kv_cache else self._decode(live)
            flags = [any(live), batch.pixel_values is not None]
            is_busy, has_image = self._group.all_reduce_max(flags) if self._group else flags
            if not is_busy:
                return
            if has_image and self._group and self._spec.trains_vision:
                batch = with_dummy_image(batch, self._processor.images)
            if self._has_kv_cache:
                batch = replace(batch, cache_slots=slots, new_slots=new_slots)
            tokens = _next_tokens(self._forward(batch, "logits"), [live[slot] for slot in slots], sampling)
            for slot, token in zip(slots, tokens, strict=True):
                if state := live[slot]:
                    self._append(state, token, sampling)
                    live[slot] = None if state.finish_reason else state
                    yield state

    def _prefill(self, state: SequenceState) -> MicroBatch:
        """Return a micro-batch of one whole sequence, which asks for the logits of its last position."""
        ids = state.prompt.input_ids + state.ids
        batch = collate([Tokens(ids, [IGNORE_INDEX] * len(ids), state.prompt.images)], self._processor.images)
        state.position = int(batch.position_ids.max())
        return replace(batch, logits_to_keep=torch.tensor([batch.lengths[0] - 1]))

    def _decode(self, live: list[SequenceState | None]) -> MicroBatch:
        """Return a micro-batch with the newest token of each slot, and a dummy token for each free slot."""
        ids, position_ids = torch.tensor([(state.ids[-1], state.position) if state else (0, 0) for state in live]).T
        axes = self._processor.images.axes if self._processor.images else 1
        return MicroBatch(
            ids.contiguous(), position_ids.repeat(axes, 1), [1] * len(live), torch.arange(len(live)), ids[:0]
        )

    def _append(self, state: SequenceState, token: int, sampling: Sampling) -> None:
        state.ids.append(token)
        state.position += 1
        room = (self._processor.context or UNLIMITED) - state.prompt.length
        if token in self._processor.stop_ids:
            state.finish_reason = "stop"
        elif len(state.ids) >= min(sampling.max_new_tokens, room):
            state.finish_reason = "length"


def _seeded(sampling: Sampling, request: Request) -> torch.Generator:
    (seed,) = np.random.SeedSequence([sampling.seed, request.number]).generate_state(1)
    return torch.Generator().manual_seed(int(seed))


def _next_tokens(logits: torch.Tensor, states: list[SequenceState | None], sampling: Sampling) -> list[int]:
    """Choose a token from each row of `logits`, [slots, vocab_size]."""
    if not sampling.temperature and sampling.repetition_penalty == 1:
        return logits.argmax(1).tolist()
    # Sampling runs on the host, so that a seed means the same on every device.
    return [_sample(row[None], each, sampling) if each else 0 for row, each in zip(logits.cpu(), states, strict=True)]


def _sample(logits: torch.Tensor, state: SequenceState, sampling: Sampling) -> int:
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
