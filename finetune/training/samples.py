"""Writes a few scored replies of each rollout into the run folder, for people to read."""

import json
from collections.abc import Callable, Sequence
from pathlib import Path

import torch

from finetune.chat.replies import Reply
from finetune.data.prompts import PromptRow
from finetune.data.rollout import Rollout
from finetune.storage.durable import explain_write_errors, write_text
from finetune.training.logging import finite

_PROMPTS_SHOWN = 2


def write_samples(path: Path, rollout: Rollout, group_of: Callable[[int], tuple[PromptRow, Sequence[Reply]]]) -> None:
    """Write the best and the worst reply to the prompts whose rewards differ most, since those teach the most."""
    lines, rewards = [], rollout.rewards
    for index in rollout.spreads.argsort(descending=True, stable=True)[:_PROMPTS_SHOWN].tolist():
        row, replies = group_of(index)
        ranked = rewards[index].nan_to_num(-torch.inf).argsort(descending=True, stable=True).tolist()
        for sample in dict.fromkeys([ranked[0], ranked[-1]]):
            line = {
                "row": row.place,
                "prompt": row.prompt,
                "reply": replies[sample].response,
                "finish_reason": replies[sample].finish_reason,
                "reference": row.reference and row.reference.content,
                "reward": finite(rewards[index, sample].item()),
                "rewards": {name: finite(values[index, sample].item()) for name, values in rollout.scores.items()},
            }
            lines.append(json.dumps(line, ensure_ascii=False) + "\n")
    with explain_write_errors(path):
        path.parent.mkdir(exist_ok=True)
    write_text(path, lines)
