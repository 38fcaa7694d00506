"""Kahneman-Tversky optimization (KTO), which learns from single replies that are labelled desirable or undesirable."""

import math
from dataclasses import replace

import torch

from finetune.data.batch import GlobalBatch, MicroBatch
from finetune.data.mismatching import mismatched
from finetune.models.causal_lm import Forward
from finetune.models.lm_head import TokenOutputs
from finetune.objectives.base import Generate, Metrics, Objective, sample_log_probs, total_log_probs


class KTO(Objective):
    """A mean over replies, which raises the reward of a desirable one above a reference point, and lowers the others'.

    A reply's reward is how much likelier it has become than under the reference model. The reference point is the mean
    reward of mismatched replies over the whole step, so it does not depend on the ranks or on the packing.
    """

    is_sequence_level = True

    def prepare(self, batch: GlobalBatch, model: Forward, generate: Generate) -> GlobalBatch:
        """Add the labels, the reference model's log-probabilities, and the estimate of the KL divergence from it."""
        assert self.context
        assert batch.dataset.desirable is not None
        reference, group = self.context.reference, self.context.group
        assert reference

        def log_probs(of: GlobalBatch, forward: Forward) -> torch.Tensor:
            return total_log_probs(of, [forward(each, "tokens") for each in of.micro_batches], group)

        count = len(batch.conversations)
        others = self.context.load(mismatched(batch.dataset, batch.conversations), range(count))
        kl = (log_probs(others, model) - log_probs(others, reference)).mean().clamp(min=0)
        # The evaluator leaves rejected replies out of the perplexity.
        is_rejected = torch.from_numpy(~batch.dataset.desirable[list(batch.conversations)]).long()
        batch = replace(batch, changed_input=batch.changed_input or others.changed_input)
        return batch.with_columns(
            is_rejected=is_rejected, reference_log_probs=log_probs(batch, reference), kl=kl.expand(count)
        )

    def loss(self, outputs: TokenOutputs, micro_batch: MicroBatch) -> Metrics:
        """Sum the metrics of the replies that have a sequence in this micro-batch."""
        columns, log_probs = micro_batch.columns, sample_log_probs(outputs, micro_batch)
        if "total_log_probs" in columns:
            # Some reply is split over micro-batches. Each uses its total, and has the gradient of its own tokens.
            log_probs = columns["total_log_probs"] + (log_probs - log_probs.detach())
        beta, (good_weight, bad_weight) = self.train.beta_value, self.train.label_weights
        rewards, is_bad = beta * (log_probs - columns["reference_log_probs"]), columns["is_rejected"].double()
        is_good = 1 - is_bad
        gains = (is_good - is_bad) * (rewards - beta * columns["kl"])
        by_reply = {
            "loss": (good_weight * is_good + bad_weight * is_bad) * torch.sigmoid(-gains),
            "kl": columns["kl"],
            "desirable": is_good,
            "reward_chosen": rewards * is_good,
            "reward_rejected": rewards * is_bad,
            "reward_accuracy": (gains > 0).double(),
        }
        is_repeat = 1 - columns["is_counted"]
        return {name: (values - values.detach() * is_repeat).sum() for name, values in by_reply.items()}

    def normalizer(self, batch: GlobalBatch) -> int:
        """Return the number of replies."""
        return len(batch.conversations)

    def report(self, means: dict[str, float]) -> dict[str, float]:
        """Make each reward a mean over the replies with its own label. It is NaN if there are none."""
        shares = {"reward_chosen": means["desirable"], "reward_rejected": 1 - means["desirable"]}
        rewards = {name: means[name] / share if share else math.nan for name, share in shares.items()}
        return means | rewards | {"reward_margin": rewards["reward_chosen"] - rewards["reward_rejected"]}
