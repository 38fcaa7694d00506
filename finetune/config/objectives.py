"""The table of training objectives.

It lives here, and names each class by its path, because a recipe is checked against it before torch is imported.
"""

from dataclasses import dataclass


@dataclass(frozen=True)
class ObjectiveSpec:
    """Where an objective's class is, and what the objective needs from a run."""

    path: str
    """The module and the class inside `finetune.objectives`, as `module:Class`."""
    pairs: bool = False
    """Whether its data is preference pairs. Otherwise it is ordinary conversations."""
    reference: bool = False
    """Whether it compares with the log-probabilities of the model as the run found it."""
    beta: float | None = None
    """The default of `train.beta`, or None if the objective has no beta."""
    takes_gamma: bool = False
    """Whether it reads `train.gamma`."""
    labels: bool = False
    """Whether each of its conversations is labelled as desirable or undesirable."""
    prompts: bool = False
    """Whether its data is prompts, to which it samples replies as the `rollout` section says."""
    rewards: bool = False
    """Whether it scores those replies with the recipe's `rewards`."""
    teacher: bool = False
    """Whether it learns from the recipe's `teacher`."""
    initial_weights: bool = False
    """Whether its steps run the model with the weights that the run began with, unless `train.beta` is 0."""


OBJECTIVES = {
    "sft": ObjectiveSpec("sft:SFT"),
    "dpo": ObjectiveSpec("preference:DPO", pairs=True, reference=True, beta=0.1),
    "orpo": ObjectiveSpec("preference:ORPO", pairs=True, beta=0.1),
    "simpo": ObjectiveSpec("preference:SimPO", pairs=True, beta=2.0, takes_gamma=True),
    "kto": ObjectiveSpec("kto:KTO", labels=True, initial_weights=True, beta=0.1),
    "grpo": ObjectiveSpec("grpo:GRPO", prompts=True, rewards=True, initial_weights=True, beta=0.0),
    "distill": ObjectiveSpec("distill:Distillation", prompts=True, teacher=True),
}
