"""Supervised fine-tuning (SFT), which is the default objective."""

import torch

from finetune.data.batch import MicroBatch
from finetune.models.lm_head import TokenOutputs
from finetune.objectives.base import Metrics, Objective


class SFT(Objective):
    """The cross-entropy of the supervised tokens."""

    def loss(self, outputs: TokenOutputs, micro_batch: MicroBatch) -> Metrics:
        """Return the negative log-likelihood of the targets."""
        return {"loss": -outputs.log_probs.sum(dtype=torch.float64)}
