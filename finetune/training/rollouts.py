"""Rollouts: sampling replies to a step's prompts with the current weights, scoring them, and packing them."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import torch

from finetune.chat.messages import Tokens
from finetune.chat.replies import Reply, ReplyReader
from finetune.checkpoint.run_folder import RunFolder
from finetune.checkpoint.saved_rollout import load_rollout
from finetune.config.sampling import Sampling
from finetune.data.batch import GlobalBatch
from finetune.data.dataset import Dataset
from finetune.data.loader import read_checked
from finetune.data.prompts import PromptRow
from finetune.data.rollout import Rollout
from finetune.distributed.group import Group
from finetune.errors import counted
from finetune.inference.requests import Request
from finetune.inference.sampler import EntropyMeter
from finetune.scoring.rewards import RewardError, Rewards
from finetune.training.model import TrainingModel
from finetune.training.run_spec import RunSpec
from finetune.training.samples import write_samples
from finetune.training.vllm_server import VllmServer

# Every evaluation samples as a step of this number would, so that two of them differ only by the weights.
_EVALUATION = 0
_MAX_UNREWARDED = 5
_TRIAL_REPLY = "This is a made-up reply, to try the rewards on. The answer is 42."


class Services(NamedTuple):
    """What rollouts need from outside the training process."""

    rewards: Rewards
    server: VllmServer | None
    """With `rollout.server`, rank 0 has this."""


@contextmanager
def rollout_services(spec: RunSpec, group: Group, warn: Callable[[str], None]) -> Iterator[Services | None]:
    """Start and try the rewards and the server, if the objective samples. No weights need be loaded yet."""
    if not spec.recipe.train.objective_spec.prompts:
        yield None
        return
    with ExitStack() as stack:

        def start() -> Services:
            _try_rewards(rewards := stack.enter_context(Rewards(spec.recipe)), spec)
            has_server = spec.recipe.rollout.server and group.rank == 0
            return Services(rewards, stack.enter_context(closing(VllmServer(spec, warn))) if has_server else None)

        yield group.with_heartbeat(start)


def _try_rewards(rewards: Rewards, spec: RunSpec) -> None:
    """Score made-up replies to each dataset's first row, so that a broken reward shows before the weights load."""
    processor = spec.model.processor
    ids = [*processor.tokenizer.encode(_TRIAL_REPLY), *processor.stop_ids[:1]]
    for prompts, samples in ((spec.data.train, spec.recipe.rollout.samples), (spec.data.eval, 1)):
        if prompts:
            row, others = prompts.prompt_row(0), map(prompts.prompt_row, range(len(prompts)))
            rewards.try_on(row, ReplyReader(processor).reply(prompts.tokens(0), ids, row.tools), others, samples)


@dataclass
class Rollouts:
    """Turns prompts into global batches. All ranks call each method together, and get the same rollout."""

    spec: RunSpec
    model: TrainingModel
    rewards: Rewards
    server: VllmServer | None

    def __post_init__(self) -> None:
        saved = self.spec.checkpoint.manifest.progress.rollout if self.spec.checkpoint else None
        self.latest = load_rollout(saved) if saved else None
        """The rollout that the last step trained on."""
        self._steps_done = self.spec.checkpoint.manifest.progress.step if self.spec.checkpoint else 0
        self._unrewarded_in_a_row = 0

    def train_batches(self, steps: range) -> Iterator[GlobalBatch]:
        """Yield the batch of each step. It is sampled only when it is asked for, and so with that step's weights."""
        prompts, sampler, samples = self.spec.data.train, self.spec.sampler, self.spec.recipe.rollout.samples
        batch = None
        for step in steps:
            if (step - 1) % sampler.updates == 0:
                batch, self.latest = None, self._roll_out(prompts, sampler.conversations_of(step), samples, step)
                self._refuse_learning_nothing(self.latest)
            assert self.latest
            batch = batch or self.batch_of(prompts, self.latest)
            self._steps_done = step
            yield batch

    def _refuse_learning_nothing(self, rollout: Rollout) -> None:
        """Stop a run whose rewards apply to no reply, rollout after rollout."""
        has_none = self.spec.recipe.train.objective_spec.rewards and rollout.rewards.isnan().all()
        self._unrewarded_in_a_row = self._unrewarded_in_a_row + 1 if has_none else 0
        if self._unrewarded_in_a_row >= min(_MAX_UNREWARDED, -(-self.spec.total_steps // self.spec.sampler.updates)):
            rollouts, row = counted(self._unrewarded_in_a_row, "rollout"), rollout.conversations[0]
            raise RewardError(
                f"No reward applied to any reply in {rollouts} in a row, so nothing is learnt. For the row at "
                f"{self.spec.data.train.prompt_row(row).place}, say, {', '.join(self.rewards.names)} returned None or "
                "had a weight of 0. Choose rewards that suit the rows."
            )

    def eval_rollouts(self, prompts: Dataset) -> Iterator[Rollout]:
        """Sample one reply to each prompt, in rollouts that are no larger than a step's."""
        size = self.spec.recipe.train.batch_size * self.spec.recipe.rollout.samples
        for start in range(0, len(prompts), size):
            yield self._roll_out(prompts, range(len(prompts))[start : start + size], 1, _EVALUATION)

    def batch_of(self, prompts: Dataset, rollout: Rollout) -> GlobalBatch:
        """Pack the replies. Which rank trains on one has nothing to do with which rank sampled it."""
        train, trained = self.spec.recipe.train, list(range(len(rollout.conversations)))
        # A resumed rollout may have been begun without a KL term, and then knows nothing of the prompts left out.
        lacks_some = "old" in rollout.log_probs and "reference" not in rollout.log_probs
        if train.objective_spec.rewards and (lacks_some or not train.beta_value):
            # Replies whose advantages are all 0 add nothing to the gradient. A step must run something, though.
            trained = (rollout.spreads > 0).nonzero()[:, 0].tolist() or trained[:1]
        batch = self.model.load(dataset := rollout.dataset(prompts), trained)
        tempered = [replace(each, temperature=rollout.temperature) for each in batch.micro_batches]
        tokens, supervised = int(dataset.lengths.sum()), int(dataset.supervised.sum())
        return replace(batch, micro_batches=tempered, rollout=rollout, tokens=tokens, supervised_tokens=supervised)

    def _roll_out(self, prompts: Dataset, conversations: Sequence[int], samples: int, step: int) -> Rollout:
        """Sample and score. Each rank scores a share of the prompts, with all their replies."""
        group, processor, log_probs = self.model.group, self.spec.model.processor, {}
        if self.spec.recipe.rollout.server:
            ids, log_probs["server"] = self._sample_on_server(prompts, conversations, samples, step)
            # The server tells only of the tokens that it chose, whose surprise is an unbiased estimate.
            entropy = -log_probs["server"].double().sum().item()
        else:
            ids, entropy = self._sample(prompts, conversations, samples, step)
        reader, own = ReplyReader(processor), group.share(len(conversations))

        def group_of(index: int) -> tuple[PromptRow, list[Reply]]:
            row, prompt = prompts.prompt_row(conversations[index]), prompts.tokens(conversations[index])
            return row, [reader.reply(prompt, each, row.tools) for each in ids[index * samples : (index + 1) * samples]]

        def score() -> list[np.ndarray]:
            thinks = [reader.opens_reasoning(prompts.tokens(conversations[index])) for index in own]
            found = self.rewards.score(list(map(group_of, own)), self._steps_done, self.spec.total_steps, thinks)
            return list(found.reshape(len(own), samples, len(self.rewards.names)))

        # A reward may take longer than a collective is allowed to wait.
        scores = torch.from_numpy(np.stack(group.all_gather_shares(group.with_heartbeat(score), len(conversations))))
        rewards = _weighted_sum(scores, torch.tensor(self.rewards.weights, dtype=torch.float64))
        by_name = dict(zip(self.rewards.names, scores.unbind(2), strict=True))
        is_cut_off = torch.tensor([each[-1] not in processor.stop_ids for each in ids]).view_as(rewards)
        temperature = self.spec.recipe.rollout.temperature
        rollout = Rollout(list(conversations), ids, rewards, by_name, is_cut_off, entropy, temperature, log_probs)
        if step != _EVALUATION:
            path = RunFolder(self.spec.recipe.output.dir).samples_of(step)
            group.on_first_rank(lambda: write_samples(path, rollout, group_of))
        return rollout

    def _seed(self, step: int, *more: int) -> int:
        return int(np.random.SeedSequence([self.spec.recipe.train.seed, step], spawn_key=more).generate_state(1)[0])

    def _sample(
        self, prompts: Dataset, conversations: Sequence[int], samples: int, step: int
    ) -> tuple[list[list[int]], float]:
        """Return the replies' ids, and the sum of the entropies at their tokens.

        Each rank samples a run of the replies, so that most prompts are computed on one rank alone.
        """
        settings, group = self.spec.recipe.rollout, self.model.group
        share = group.share(len(conversations) * samples)
        wanted = [(conversations[index // samples], index % samples) for index in share]
        tokens = {conversation: prompts.tokens(conversation) for conversation in dict(wanted)}
        if prompts.images.any():
            group.on_all_ranks(lambda: _check_images(prompts, tokens))
        requests = [Request(tokens[each], number=each * samples + sample) for each, sample in wanted]
        sampling = Sampling(settings.max_new_tokens, settings.temperature, seed=self._seed(step))
        meter = EntropyMeter(settings.temperature)
        own = group.on_all_ranks(lambda: self.model.sample(requests, sampling, meter))
        return group.all_gather_shares(own, len(conversations) * samples), sum(group.all_gather_object(meter.total()))

    def _sample_on_server(
        self, prompts: Dataset, conversations: Sequence[int], samples: int, step: int
    ) -> tuple[list[list[int]], torch.Tensor]:
        """Return the replies' ids, and the server's log-probabilities of them all."""
        adapter, group = self.model.engine.trained_tensors(), self.model.group

        def ask() -> list[tuple[list[int], list[float]]]:
            if not self.server:
                return []
            self.server.load_adapter(adapter, step)
            seeds = [self._seed(step, conversation) for conversation in conversations]
            groups = self.server.sample(list(map(prompts.tokens, conversations)), seeds, samples)
            return [reply for replies in groups for reply in replies]

        replies = group.all_gather_object(group.with_heartbeat(ask))[0]
        return [ids for ids, _ in replies], torch.tensor([value for _, values in replies for value in values])


def _check_images(prompts: Dataset, tokens: Mapping[int, Tokens]) -> None:
    for conversation, prompt in tokens.items():
        for image in prompt.images:
            read_checked(prompts, conversation, image)


def _weighted_sum(scores: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
    """Sum over the last axis. The sum is NaN where no reward applies, or only such as are merely logged."""
    return (scores * weights).nansum(2).masked_fill_((scores.isnan() | (weights == 0)).all(2), torch.nan)
