"""These read options say what an objective wants of a row, where that is not a conversation to imitate."""

from typing import ClassVar

from finetune.config.objectives import ObjectiveSpec
from finetune.config.schema import PromptReadOptions, ReadOptions


class RolloutReadOptions(PromptReadOptions):
    """The read options for an objective that samples its own replies. A row's reply is only a reference."""

    has_rewards: ClassVar[bool] = False
    """Whether rewards get the row's other columns, so that none of those is unused."""


class RewardReadOptions(RolloutReadOptions):
    """The read options for an objective that scores the replies which it samples."""

    has_rewards = True


class LabelReadOptions(ReadOptions):
    """The read options for an objective whose replies are each labelled as desirable or undesirable."""


def read_options_for(objective: ObjectiveSpec, read_options: ReadOptions, *, has_rewards: bool) -> ReadOptions:
    """Return the same settings, as the kind of read options that the objective needs."""
    if objective.prompts:
        return (RewardReadOptions if has_rewards else RolloutReadOptions)(**dict(read_options))
    return LabelReadOptions(**dict(read_options)) if objective.labels else read_options
