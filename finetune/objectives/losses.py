"""What each objective makes of a step's log-probabilities: a loss, and metrics beside it."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch.nn.functional import logsigmoid

from finetune.config.schema import TrainSection

Figures = dict[str, torch.Tensor]
"""Scalars, with the loss under `loss`."""
# A reply that is certain would have infinite odds.
_MOST_LOG_PROB = -1e-12


@dataclass(frozen=True)
class Scores:
    """Each is [conversations, 2]: the chosen side, which is the only one without pairs, and the rejected one."""

    log_probs: torch.Tensor
    """Summed over a side's supervised tokens."""
    tokens: torch.Tensor
    reference: torch.Tensor | None = None
    """For DPO, the `log_probs` of the model as the run found it."""

    @property
    def means(self) -> torch.Tensor:
        return self.log_probs / self.tokens


def beta_of(train: TrainSection) -> float:
    return train.beta if train.beta != "auto" else 2.0 if train.objective == "simpo" else 0.1


def _sft(scores: Scores, _train: TrainSection) -> Figures:
    return {"loss": -scores.log_probs.sum() / scores.tokens.sum()}


def _dpo(scores: Scores, train: TrainSection) -> Figures:
    assert scores.reference is not None
    rewards = beta_of(train) * (scores.log_probs - scores.reference)
    return _of_pairs(-logsigmoid(_margin(rewards)), rewards)


def _simpo(scores: Scores, train: TrainSection) -> Figures:
    rewards = beta_of(train) * scores.means
    return _of_pairs(-logsigmoid(_margin(rewards) - train.gamma), rewards)


def _orpo(scores: Scores, train: TrainSection) -> Figures:
    log_odds = scores.means - (-scores.means.clamp(max=_MOST_LOG_PROB).expm1()).log()
    likelihood, odds_ratio = -scores.means[:, 0], -logsigmoid(_margin(log_odds))
    figures = _of_pairs(likelihood + beta_of(train) * odds_ratio, beta_of(train) * scores.means)
    return figures | {"sft_loss": likelihood.mean(), "odds_ratio_loss": odds_ratio.mean()}


def _margin(sides: torch.Tensor) -> torch.Tensor:
    return sides[:, 0] - sides[:, 1]


def _of_pairs(losses: torch.Tensor, rewards: torch.Tensor) -> Figures:
    by_pair = {"loss": losses, "reward_chosen": rewards[:, 0], "reward_rejected": rewards[:, 1]}
    by_pair |= {"reward_margin": _margin(rewards), "reward_accuracy": (_margin(rewards) > 0).to(rewards.dtype)}
    return {name: values.mean() for name, values in by_pair.items()}


OBJECTIVES: dict[str, Callable[[Scores, TrainSection], Figures]] = {
    "sft": _sft,
    "dpo": _dpo,
    "orpo": _orpo,
    "simpo": _simpo,
}
"""Each loss is a sum of a term for each conversation, so a pass that holds some of them gets their exact gradient."""
