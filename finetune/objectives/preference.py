"""DPO, ORPO and SimPO, which learn from pairs of a chosen and a rejected reply."""

from abc import abstractmethod
from collections.abc import Mapping

import torch
from torch.nn.functional import logsigmoid

from finetune.data.batch import GlobalBatch, MicroBatch
from finetune.models.causal_lm import Forward
from finetune.models.lm_head import TokenOutputs
from finetune.objectives.base import Generate, Metrics, Objective, sample_log_probs

Columns = Mapping[str, torch.Tensor]
# A reply that is certain would have infinite odds.
_MAX_LOG_PROB = -1e-12


class PreferenceObjective(Objective):
    """A mean over pairs, of a function of each side's total log-probability."""

    is_sequence_level = True

    @abstractmethod
    def pair_metrics(self, log_probs: torch.Tensor, columns: Columns) -> Metrics:
        """Return each metric for each pair, [pairs]. `log_probs` and the columns are [pairs, 2], chosen side first."""

    def loss(self, outputs: TokenOutputs, micro_batch: MicroBatch) -> Metrics:
        """Sum the metrics of the pairs that have a sequence in this micro-batch."""
        columns = {name: values.unflatten(0, (-1, 2)) for name, values in micro_batch.columns.items()}
        own = sample_log_probs(outputs, micro_batch).view(-1, 2)
        if "total_log_probs" not in columns:
            return {name: values.sum() for name, values in self.pair_metrics(own, columns).items()}
        # Some pair is split over micro-batches. Each of them uses the pair's totals, and has the gradient of its own
        # tokens. Only one counts the pair's value.
        by_pair = self.pair_metrics(columns["total_log_probs"] + (own - own.detach()), columns)
        is_repeat = 1 - columns["is_counted"][:, 0]
        return {name: (values - values.detach() * is_repeat).sum() for name, values in by_pair.items()}

    def normalizer(self, batch: GlobalBatch) -> int:
        """Return the number of pairs."""
        return len(batch.conversations)


class DPO(PreferenceObjective):
    """Direct preference optimization. A reply's reward is how much likelier it has become than under the reference."""

    def prepare(self, batch: GlobalBatch, model: Forward, generate: Generate) -> GlobalBatch:
        """Add the reference model's log-probabilities, which were computed before the first step."""
        assert self.reference
        return batch.with_columns(reference_log_probs=self.reference(batch))

    def pair_metrics(self, log_probs: torch.Tensor, columns: Columns) -> Metrics:
        """Return the sigmoid loss of the reward margin."""
        rewards = self.train.beta_value * (log_probs - columns["reference_log_probs"])
        return _with_rewards(-logsigmoid(_margin(rewards)), rewards)


class SimPO(PreferenceObjective):
    """Simple preference optimization. A reply's reward is its mean log-probability, so there is no reference."""

    def pair_metrics(self, log_probs: torch.Tensor, columns: Columns) -> Metrics:
        """Return the sigmoid loss of the reward margin, less the target margin `train.gamma`."""
        rewards = self.train.beta_value * (log_probs / columns["supervised_tokens"])
        return _with_rewards(-logsigmoid(_margin(rewards) - self.train.gamma), rewards)


class ORPO(PreferenceObjective):
    """Odds ratio preference optimization: SFT on the chosen reply, with a penalty on the odds of the rejected one."""

    def pair_metrics(self, log_probs: torch.Tensor, columns: Columns) -> Metrics:
        """Return the loss, and its two terms."""
        means, beta = log_probs / columns["supervised_tokens"], self.train.beta_value
        log_odds = means - (-means.clamp(max=_MAX_LOG_PROB).expm1()).log()
        terms = {"sft_loss": -means[:, 0], "odds_ratio_loss": -logsigmoid(_margin(log_odds))}
        return _with_rewards(terms["sft_loss"] + beta * terms["odds_ratio_loss"], beta * means) | terms


def _margin(sides: torch.Tensor) -> torch.Tensor:
    return sides[:, 0] - sides[:, 1]


def _with_rewards(losses: torch.Tensor, rewards: torch.Tensor) -> Metrics:
    metrics = {"loss": losses, "reward_chosen": rewards[:, 0], "reward_rejected": rewards[:, 1]}
    return metrics | {"reward_margin": _margin(rewards), "reward_accuracy": (_margin(rewards) > 0).to(rewards.dtype)}
