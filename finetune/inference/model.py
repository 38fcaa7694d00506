"""A model that is loaded and ready to reply."""

import json
import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any, Self

import torch

from finetune.chat.messages import RowError
from finetune.chat.replies import Reply
from finetune.config.sampling import BATCH_SIZE, Sampling
from finetune.config.schema import PromptReadOptions
from finetune.data.batch import MicroBatch
from finetune.data.readers import Record
from finetune.data.rows import RowReader
from finetune.distributed.hardware import out_of_memory_advice, usable_cores
from finetune.errors import FinetuneError, UserError, brief
from finetune.inference.generation import Generator
from finetune.inference.requests import Request
from finetune.inference.shard import Blueprint, Placement, Shard
from finetune.inference.tensor_parallel import Workers
from finetune.models.causal_lm import Wanted, check_against_own_forward

Conversation = str | list[dict[str, Any]] | dict[str, Any]
"""A question, a list of messages, or a row in any format that training reads."""


class Model:
    """Its public part is `generate`, `has_adapter`, `base` and `close`."""

    def __init__(self, blueprint: Blueprint, placement: Placement) -> None:
        self.blueprint, self.processor = blueprint, blueprint.pretrained.processor
        # Fetched and checked before other ranks start.
        _ = blueprint.weights
        if "OMP_NUM_THREADS" not in os.environ:
            # torch starts a thread for each core of the machine, whatever a container may use of them.
            torch.set_num_threads(min(torch.get_num_threads(), usable_cores()))
        if placement.device.type == "cuda":
            torch.cuda.set_device(placement.device)
        self._workers = Workers(blueprint.origin, placement) if placement.ranks > 1 else None
        self.is_base = False
        try:
            with out_of_memory_advice(_smaller):
                self._load(placement)
        except BaseException:
            self.close()
            raise

    def _load(self, placement: Placement) -> None:
        blueprint = self.blueprint
        self._shard = shard = Shard(blueprint, placement)
        self.not_quantized = shard.not_quantized
        self.decoder_bytes = [shard.decoder_bytes]
        if self._workers:
            self.decoder_bytes += self._workers.join(blueprint, placement, shard)
        if placement.device.type == "cuda":
            tower = sum(
                spec.numel for name, spec in blueprint.weights.specs.items() if blueprint.frozen_modules.holds(name)
            )
            if 2 * tower * placement.dtype.itemsize < torch.cuda.mem_get_info()[0]:
                shard.inputs.encoder.weights_on = "device"
        if not blueprint.pretrained.family.verified:
            ids, is_fp32 = self.processor.tokenizer.encode("Is this the same model?"), placement.dtype == torch.float32
            check_against_own_forward(self.score, blueprint.pretrained, ids, packs=blueprint.packs, is_fp32=is_fp32)

    def generate(
        self, conversations: Iterable[Conversation], sampling: Sampling | None = None, *, batch_size: int = BATCH_SIZE
    ) -> list[Reply]:
        """A reply to each conversation. Assistant turns at the end of one are left out of its prompt."""
        if isinstance(conversations, str | dict):
            raise UserError("generate takes a list of conversations. Put this one into a list.")
        if not isinstance(sampling, Sampling | None):
            raise UserError(f"sampling is {brief(sampling)}. Give a Sampling, such as Sampling(temperature=0.7).")
        requests = [self._request(number, each) for number, each in enumerate(conversations)]
        with self.generator(batch_size) as generator:
            return [reply for _, reply in generator.replies(requests, sampling or Sampling())]

    @property
    def has_adapter(self) -> bool:
        """Whether there is a base to compare with."""
        return self.blueprint.has_adapter

    @contextmanager
    def base(self) -> Iterator[None]:
        """Inside the block, the model replies without its adapter."""
        was_base = self.is_base
        self.use_base(True)
        try:
            yield
        finally:
            self.use_base(was_base)

    def close(self) -> None:
        """Free the weights, and end the other ranks."""
        if self._workers:
            self._workers.close()
        self._workers = None
        vars(self).pop("_shard", None)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_failure: object) -> None:
        self.close()

    def use_base(self, wanted: bool) -> None:
        if wanted != self.is_base and self.has_adapter:
            self._everywhere("switch")
            self.is_base = wanted

    @contextmanager
    def generator(self, batch_size: int) -> Iterator[Generator]:
        if batch_size < 1:
            raise UserError(f"batch_size is {batch_size}. It should be 1 or more.")
        family = self.blueprint.pretrained.family
        slots = batch_size if self.blueprint.packs and family.supports_batched_generation else 1
        yield Generator(self.score, self.processor, slots, family.supports_kv_cache(self.blueprint.meta_model))
        self._everywhere("forget")

    def score(self, batch: MicroBatch, wanted: Wanted) -> torch.Tensor:
        with out_of_memory_advice(_smaller):
            found = self._everywhere("score", self._open_shard().inputs.ready(batch), wanted)
        if wanted == "logits" and found.isfinite().logical_not().any():
            raise FinetuneError("The model's output is not finite. fp16 overflows easily: try --dtype bf16 or fp32.")
        return found

    def _open_shard(self) -> Shard:
        if not hasattr(self, "_shard"):
            raise FinetuneError("This model is closed. Load it again.")
        return self._shard

    def _everywhere(self, method: str, *arguments: Any) -> Any:
        shard = self._open_shard()
        if not self._workers:
            return getattr(shard, method)(*arguments)
        try:
            return self._workers.call(shard, method, *arguments)
        except Exception:
            # The ranks are no longer in step.
            self.close()
            raise

    def _request(self, number: int, conversation: Conversation) -> Request:
        read_options = PromptReadOptions(
            **{key: getattr(self.blueprint.origin.data, key) for key in PromptReadOptions.model_fields}
        )
        reader = RowReader(Path(), read_options, pairs=True)
        messages: Sequence[Any] | dict[str, Any] = (
            [{"role": "user", "content": conversation}] if isinstance(conversation, str) else conversation
        )
        try:
            if not (row := reader.read(Record(line=1, value=json.dumps(messages, default=os.fspath)))):
                raise RowError("it is empty.")
            return replace(Request.of(row, self.processor).within(self.processor.context), number=number)
        except (RowError, TypeError) as error:
            raise UserError(f"Conversation {number + 1}: {error}") from error


def _smaller() -> str:
    return "Try --quantize nf4, --tensor-parallel, or fewer or shorter conversations at a time."
