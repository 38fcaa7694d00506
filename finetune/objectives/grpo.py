"""Group relative policy optimization (GRPO), which makes the replies that beat the others to their prompt likelier."""

import torch

from finetune.data.batch import GlobalBatch, MicroBatch
from finetune.models.causal_lm import Forward
from finetune.models.lm_head import TokenOutputs
from finetune.objectives.base import Generate, Metrics, Objective, token_log_probs

_STD_EPSILON = 1e-4
# Truncated importance sampling: a token that the server made much likelier than we would must not dominate the step.
_MAX_SERVER_CORRECTION = 3.0


def group_advantages(rewards: torch.Tensor) -> torch.Tensor:
    """Standardize rewards, [prompts, samples], within each prompt. A reply without a reward gets an advantage of 0."""
    centred = rewards - rewards.nanmean(1, keepdim=True)
    variance = centred.square().nansum(1, keepdim=True) / (rewards.isfinite().sum(1, keepdim=True) - 1)
    return (centred / (variance.sqrt() + _STD_EPSILON)).nan_to_num(0.0)


class GRPO(Objective):
    """PPO's clipped objective on those advantages, as a mean over all the reply tokens of a step."""

    def prepare(self, batch: GlobalBatch, model: Forward, generate: Generate) -> GlobalBatch:
        """Add the advantages, and the log-probabilities that the loss compares with."""
        assert batch.rollout
        assert self.context
        known, group = batch.rollout.log_probs, self.context.group
        if self.context.rollout.updates > 1 and "old" not in known:
            known["old"] = token_log_probs(batch, model, group)
        if self.context.reference and "reference" not in known:
            known["reference"] = token_log_probs(batch, self.context.reference, group)
        return batch.with_columns(
            advantages=group_advantages(batch.rollout.rewards[list(batch.conversations)]).flatten()
        ).with_token_columns(**known)

    def loss(self, outputs: TokenOutputs, micro_batch: MicroBatch) -> Metrics:
        """Return sums over the reply tokens."""
        log_probs, known = outputs.log_probs.double(), micro_batch.token_columns
        old = known.get("old", log_probs.detach())
        ratios, advantages = (log_probs - old).exp(), micro_batch.columns["advantages"][micro_batch.sample_ids]
        below, above = self.train.clip
        plain, clipped = ratios * advantages, ratios.clamp(1 - below, 1 + above) * advantages
        losses = -torch.minimum(plain, clipped)
        metrics = {"clipped": (clipped < plain).double()}
        if "server" in known:
            losses = losses * (old - known["server"]).exp().clamp(max=_MAX_SERVER_CORRECTION)
            metrics["server_log_prob_gap"] = (old - known["server"]).abs()
            metrics["compared"] = torch.ones_like(losses)
        if beta := self.train.beta_value:
            # This is Schulman's k3 estimator. The ratio makes its gradient unbiased too.
            log_ratios = known["reference"] - log_probs
            metrics["kl"] = (log_ratios.expm1() - log_ratios) * ratios
            losses = losses + beta * metrics["kl"]
        return {name: values.sum() for name, values in ({"loss": losses} | metrics).items()}

    def report(self, means: dict[str, float]) -> dict[str, float]:
        """Make the gap to the server a mean over the tokens that were run, and not those without a signal."""
        if share := means.pop("compared", None):
            means["server_log_prob_gap"] /= share
        return means
