"""`FrozenModel`: a teacher or a reference model on one rank, beside the model that is trained."""

from dataclasses import dataclass, replace
from typing import Any

import torch

from finetune.data.batch import GlobalBatch, MicroBatch
from finetune.data.loader import DataLoader, DummyImages
from finetune.distributed.group import Group
from finetune.distributed.zero.engine import Engine
from finetune.models.causal_lm import CausalLM, Output
from finetune.models.lm_head import HeadWeights
from finetune.planner.plan import Plan


@dataclass(frozen=True)
class FrozenModel:
    """Its weights may be partitioned, so all ranks must run each forward pass."""

    causal_lm: CausalLM
    engine: Engine
    """The engine of the trained model, which may lend it weights."""
    plan: Plan
    group: Group

    @torch.no_grad()
    def forward(self, micro_batch: MicroBatch, output: Output = "tokens") -> Any:
        """Run a micro-batch. A reference can take the trained model's, whose frozen inputs are its own too."""
        self.engine.finish_prefetching()
        return self.causal_lm(
            batch=self.causal_lm.frozen_inputs.apply(micro_batch).to(self.group.device), output=output
        )

    def teach(self, batch: GlobalBatch, loader: DataLoader) -> list[tuple[torch.Tensor, HeadWeights]]:
        """Run each micro-batch up to the LM head. Return the head's inputs, on the host, with one copy of its weights.

        A teacher has its own embedding, positions and vision encoder, so `loader` collates the same packing anew.
        """
        assert self.plan.frozen
        spec = self.plan.frozen.spec
        dummy_images: DummyImages = "with_other_ranks" if spec.trains_vision else "never"
        loader = replace(loader, images=spec.processor.images, dummy_images=dummy_images)
        (own,) = self.causal_lm.frozen_inputs.global_batches(loader, [batch.conversations])
        inputs, heads = [], []
        for theirs, micro_batch in zip(batch.micro_batches, own.micro_batches, strict=True):
            hidden, *heads = self.forward(replace(micro_batch, temperature=theirs.temperature), "teacher")
            inputs.append(hidden.cpu())
        return [(hidden, heads[0]) for hidden in inputs]
