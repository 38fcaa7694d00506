"""The module that the engine runs: a packed batch in, the log-probability of each supervised token out."""

from collections.abc import Callable, Sequence
from typing import Literal

import torch
from torch import nn
from transformers import PreTrainedModel

from finetune.chat.messages import Tokens
from finetune.data.batch import MicroBatch, collate
from finetune.errors import UserError
from finetune.kernels import FastKernels
from finetune.kernels.cross_entropy import LogitRule
from finetune.models.family import Family
from finetune.models.lm_head import ChunkedHead
from finetune.models.spec import Pretrained

Wanted = Literal["log_probs", "with_hits", "logits", "unassisted"]
"""`with_hits` adds a row that is 1 where the target is the likeliest token. `logits` are of the places that predict.
`unassisted` are the log-probabilities from the model's own forward pass and attention, a sequence at a time."""
Score = Callable[[MicroBatch, Wanted], torch.Tensor]
"""Takes a batch on the host through a `CausalLM`, wherever that is."""
_PROBE_TOKENS = 8


class CausalLM(nn.Module):
    def __init__(self, model: PreTrainedModel, family: Family, fast: FastKernels = frozenset()) -> None:
        super().__init__()
        self.model, self._has_varlen_attention = model, "attention" in fast
        self._hidden_states, self._remote_logits = family.hidden_states, family.remote_logits
        if not self._remote_logits:
            head, rule = model.get_output_embeddings(), LogitRule.of(model.config)
            self.head = ChunkedHead(head, rule, fast="cross_entropy" in fast)

    def forward(self, *, batch: MicroBatch, wanted: Wanted = "log_probs") -> torch.Tensor:
        if self._remote_logits:
            return _from_logits(self._remote_logits(self.model, batch), batch, wanted)
        if wanted == "unassisted":
            return _from_logits(self._unassisted(batch), batch, wanted)
        # Generation extends each sequence's KV cache, one sequence at a time.
        if self._has_varlen_attention and not batch.kv_caches:
            batch = batch.with_cu_seqlens()
        hidden = self._hidden_states(self.model, batch).index_select(0, batch.logits_to_keep)
        return self.head(hidden, None if wanted == "logits" else batch.targets, with_hits=wanted == "with_hits")

    def _unassisted(self, batch: MicroBatch) -> torch.Tensor:
        config = self.model.config
        ours = config._attn_implementation
        config._attn_implementation = "eager" if ours == "eager" else "sdpa"
        try:
            logits = [self.model(ids[None], use_cache=False).logits[0] for ids in batch.input_ids.split(batch.lengths)]
        finally:
            config._attn_implementation = ours
        return torch.cat(logits)


def _from_logits(logits: torch.Tensor, batch: MicroBatch, wanted: Wanted) -> torch.Tensor:
    logits = logits[batch.logits_to_keep].float()
    if wanted == "logits":
        return logits
    log_probs = logits.log_softmax(1).gather(1, batch.targets[:, None])[:, 0]
    return torch.stack((log_probs, (logits.argmax(1) == batch.targets).float())) if wanted == "with_hits" else log_probs


def check_against_own_forward(
    score: Score, pretrained: Pretrained, ids: Sequence[int], *, packs: bool, is_fp32: bool
) -> None:
    """Our packing and our head stand in for parts of the model's forward pass. Make sure that they left nothing out."""
    ids = list(ids[-_PROBE_TOKENS:])
    batch = collate([Tokens(ids, ids), Tokens(ids[::-1], ids[::-1])][: 1 + packs], None)
    ours, theirs = score(batch, "log_probs"), score(batch, "unassisted")
    if (gap := ((ours - theirs).abs().mean() / theirs.abs().mean().clamp(min=1)).item()) > (1e-3 if is_fp32 else 0.02):
        advice = "Try data.packing=false; if this stays, the" if packs else "The"
        raise UserError(
            f"{pretrained.path}: our forward pass differs from this {pretrained.config.model_type} model's own by "
            f"{gap:.1%}, so the results would be wrong. {advice} architecture is not supported."
        )
