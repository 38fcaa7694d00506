"""The module that the engine runs: a packed batch in, the log-probability of each supervised token out."""

import torch
from torch import nn
from transformers import PreTrainedModel

from finetune.data.batches import Batch
from finetune.models.family import Family
from finetune.models.fused import OnlyWhereRead
from finetune.objectives.head import ChunkedHead, LogitRule


class Scorer(nn.Module):
    def __init__(self, model: PreTrainedModel, family: Family, last_mlp: OnlyWhereRead | None = None) -> None:
        super().__init__()
        self.model, self._last_mlp = model, last_mlp
        self._hidden_states, self._own_logits = family.hidden_states, family.own_logits
        if not self._own_logits:
            self.head = ChunkedHead(model.get_output_embeddings(), LogitRule.of(model.config))

    def forward(self, *, batch: Batch, unassisted: bool = False) -> torch.Tensor:
        """With `unassisted`, the model's own forward pass and attention score the sequences one at a time."""
        if self._own_logits:
            return _of_targets(self._own_logits(self.model, batch), batch)
        if unassisted:
            return self._unassisted(batch)
        if self._last_mlp:
            self._last_mlp.places = batch.predicting
        return self.head(self._hidden_states(self.model, batch)[batch.predicting], batch.targets)

    def _unassisted(self, batch: Batch) -> torch.Tensor:
        config = self.model.config
        ours = config._attn_implementation
        config._attn_implementation = "eager" if ours == "eager" else "sdpa"
        try:
            logits = [self.model(ids[None], use_cache=False).logits[0] for ids in batch.input_ids.split(batch.lengths)]
        finally:
            config._attn_implementation = ours
        return _of_targets(torch.cat(logits), batch)


def _of_targets(logits: torch.Tensor, batch: Batch) -> torch.Tensor:
    return logits[batch.predicting].float().log_softmax(1).gather(1, batch.targets[:, None])[:, 0]
