"""Converts a rollout to and from the form in which a checkpoint keeps it for the updates that are still to come."""

from base64 import b64decode, b64encode
from itertools import chain

import torch
from safetensors.torch import load, save

from finetune.data.rollout import Rollout


def save_rollout(rollout: Rollout) -> str:
    """Return the rollout as text for a manifest."""
    tensors = {
        "conversations": torch.tensor(rollout.conversations),
        "reply_lengths": torch.tensor(list(map(len, rollout.replies))),
        "reply_ids": torch.tensor(list(chain.from_iterable(rollout.replies)), dtype=torch.int32),
        "rewards": rollout.rewards,
        "is_cut_off": rollout.is_cut_off,
        "entropy": torch.tensor(rollout.entropy, dtype=torch.float64),
        "temperature": torch.tensor(rollout.temperature, dtype=torch.float64),
        **{f"scores.{name}": values.clone() for name, values in rollout.scores.items()},
        **{f"log_probs.{name}": values for name, values in rollout.log_probs.items()},
    }
    return b64encode(save({name: values.contiguous() for name, values in tensors.items()})).decode()


def load_rollout(saved: str) -> Rollout:
    """Undo `save_rollout`."""
    tensors = load(b64decode(saved))

    def under(prefix: str) -> dict[str, torch.Tensor]:
        return {name.removeprefix(prefix): tensors[name] for name in sorted(tensors) if name.startswith(prefix)}

    return Rollout(
        conversations=tensors["conversations"].tolist(),
        replies=[ids.tolist() for ids in tensors["reply_ids"].split(tensors["reply_lengths"].tolist())],
        rewards=tensors["rewards"],
        scores=under("scores."),
        is_cut_off=tensors["is_cut_off"],
        entropy=tensors["entropy"].item(),
        temperature=tensors["temperature"].item(),
        log_probs=under("log_probs."),
    )
