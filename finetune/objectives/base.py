"""`Objective`: what the trainer asks of a training objective, and the sums of log-probabilities that several need."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pkgutil import resolve_name
from typing import ClassVar

import torch

from finetune.chat.messages import Tokens
from finetune.chat.replies import Reply
from finetune.config.sampling import Sampling
from finetune.config.schema import RolloutSection, TrainSection
from finetune.data.batch import GlobalBatch, MicroBatch
from finetune.data.dataset import Dataset
from finetune.distributed.group import Group
from finetune.models.causal_lm import Forward
from finetune.models.lm_head import HeadWeights, TokenOutputs

Metrics = dict[str, torch.Tensor]
"""Scalars by name, each a sum over one micro-batch. `loss` is the one that is minimised, and all are logged."""
Generate = Callable[[Sequence[Tokens], Sampling], list[Reply]]
"""Generates a reply to each prompt with the current weights. All ranks must call it, each with prompts of its own."""
ReferenceLogProbs = Callable[[GlobalBatch], torch.Tensor]
"""Looks up each sample's total log-probability under the weights that the run began with, [samples]."""


@dataclass(frozen=True)
class RunContext:
    """What a run offers to an objective's `prepare`. All ranks must call each of these functions equally often."""

    group: Group
    rollout: RolloutSection
    load: Callable[[Dataset, Sequence[int]], GlobalBatch]
    """Packs conversations of any dataset, such as a `ListedDataset`, as a training step would."""
    reference: Forward | None = None
    """Runs a micro-batch with the weights that the run began with, if the objective's line has `initial_weights`."""
    teacher: Callable[[GlobalBatch], list[tuple[torch.Tensor, HeadWeights]]] | None = None
    """Runs the teacher up to its LM head, on each micro-batch."""


@dataclass(frozen=True)
class Objective(ABC):
    """A training objective. A subclass defines `loss`, and may override `prepare` and `normalizer`."""

    train: TrainSection
    reference: ReferenceLogProbs | None = None
    """The reference model's log-probabilities, if the objective's line in `OBJECTIVES` has `reference=True`."""
    context: RunContext | None = None

    is_sequence_level: ClassVar[bool] = False
    """Whether the loss needs whole samples. If so, and a conversation is split over micro-batches, `loss` finds the
    column `total_log_probs`, at the price of one more forward pass in that step."""

    def prepare(self, batch: GlobalBatch, model: Forward, generate: Generate) -> GlobalBatch:
        """Return the batch to train or evaluate on, for example with more columns.

        `model` runs a micro-batch without gradients or dropout. All ranks must call it equally often.
        """
        return batch

    @abstractmethod
    def loss(self, outputs: TokenOutputs, micro_batch: MicroBatch) -> Metrics:
        """Return sums over the micro-batch, and not means. It may have no tokens at all, if this rank is idle."""

    def normalizer(self, batch: GlobalBatch) -> int:
        """Return the number by which those sums are divided. By default, they become means over supervised tokens."""
        return batch.supervised_tokens

    def report(self, means: dict[str, float]) -> dict[str, float]:
        """Return the metrics to log, given those means over a step or over the evaluation data."""
        return means


def load_objective(
    train: TrainSection, reference: ReferenceLogProbs | None = None, context: RunContext | None = None
) -> Objective:
    """Import and construct the objective that `train.objective` names."""
    return resolve_name(f"{__package__}.{train.objective_spec.path}")(train, reference, context)


def sample_log_probs(outputs: TokenOutputs, micro_batch: MicroBatch) -> torch.Tensor:
    """Sum the log-probabilities of each sample's tokens in one micro-batch, [samples], in fp64."""
    assert micro_batch.sample_ids is not None
    zeros = torch.zeros_like(micro_batch.columns["sample_index"], dtype=torch.float64)
    return zeros.index_add(0, micro_batch.sample_ids, outputs.log_probs.double())


def total_log_probs(batch: GlobalBatch, outputs: Sequence[TokenOutputs], group: Group) -> torch.Tensor:
    """Sum each sample's log-probabilities over all micro-batches and ranks, [samples], on the host.

    `outputs` has the outputs of each of this rank's micro-batches.
    """
    total = torch.zeros(len(batch.conversations) * batch.dataset.samples_per_conversation, dtype=torch.float64)
    for micro_batch, each in zip(batch.micro_batches, outputs, strict=True):
        total[micro_batch.columns["sample_index"]] += sample_log_probs(each.cpu(), micro_batch)
    return group.sum_over_data(total, batch.dims).cpu()


def token_log_probs(batch: GlobalBatch, model: Forward, group: Group) -> torch.Tensor:
    """Return the log-probabilities of a rollout's targets on all ranks, [supervised_tokens], on the host."""
    found = [model(micro_batch, "tokens").log_probs for micro_batch in batch.micro_batches]
    whole = torch.zeros(batch.supervised_tokens)
    whole[torch.cat(list(map(batch.target_indices, batch.micro_batches)))] = torch.cat(found).cpu()
    return group.sum_over_data(whole, batch.dims).cpu()
