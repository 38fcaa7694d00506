"""The mathematics of one optimizer step: gradient accumulation, loss normalization and the update."""

import math

import torch

from finetune.data.batch import GlobalBatch
from finetune.data.rollout import rollout_metrics
from finetune.objectives.base import Metrics, Objective, total_log_probs
from finetune.training.model import TrainingModel


def train_step(
    model: TrainingModel, objective: Objective, batch: GlobalBatch, learning_rate: float, dropout_seed: int
) -> tuple[dict[str, float], float | None]:
    """Update the weights once. Return the metrics, and the gradient norm or None if the step was skipped."""
    batch, engine = objective.prepare(batch, model.infer, model.generate), model.engine
    if objective.is_sequence_level and batch.splits_conversations:
        # The loss ties together sequences that are in different micro-batches, such as the two sides of a long pair.
        # A first forward pass finds all their log-probabilities, with the same dropout as the second.
        torch.manual_seed(dropout_seed)
        with torch.no_grad():
            outputs = list(map(model.forward, batch.micro_batches))
        batch = batch.with_columns(total_log_probs=total_log_probs(batch, outputs, model.group))
    while True:
        torch.manual_seed(dropout_seed)
        loss_scale, local = engine.loss_scale, accumulate_gradients(model, objective, batch)
        if model.plan.reads_files_in_a_step:
            model.check_inputs(batch)
        grad_norm = engine.step(learning_rate)
        sums = model.group.sum_over_data(torch.stack([*local.values()]).double(), batch.dims).tolist()
        metrics = {name: total / objective.normalizer(batch) for name, total in zip(local, sums, strict=True)}
        # An fp16 overflow lowers the loss scale. The step is then repeated and not skipped, so no data is lost.
        if grad_norm is not None or not math.isfinite(metrics["loss"]) or engine.loss_scale >= loss_scale:
            return objective.report(metrics) | (rollout_metrics([batch.rollout]) if batch.rollout else {}), grad_norm


def accumulate_gradients(model: TrainingModel, objective: Objective, batch: GlobalBatch) -> Metrics:
    """Run the forward and the backward pass of each micro-batch, and return this rank's sums of the metrics.

    This is where the loss is normalized. The objective returns a sum over the micro-batch. It is divided by a count
    over the whole global batch, on all ranks: the pairs for DPO, and for SFT the supervised tokens, which transformers
    calls `num_items_in_batch`. `Engine.backward` then sums the gradients of all micro-batches and ranks, for
    which it undoes DeepSpeed's averaging. So each token or pair has the same weight however the batch was packed,
    which a mean of the micro-batches' means would not give.
    """
    normalizer, totals = objective.normalizer(batch), Metrics()
    for on_host in batch.micro_batches:
        micro_batch = model.on_device(on_host)
        sums = objective.loss(model.forward(micro_batch), micro_batch)
        # Otherwise its embeddings would stay on the GPU even when activations are offloaded.
        del micro_batch
        model.engine.backward(sums["loss"] / normalizer)
        # The totals stay on the device: reading one here would make the host wait for the GPU.
        totals = {name: totals[name] + value.detach() if totals else value.detach() for name, value in sums.items()}
    return totals
