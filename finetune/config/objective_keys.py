"""Checks that the keys of KTO, GRPO and distillation go with the recipe's objective."""

from collections.abc import Iterator
from typing import get_args

from finetune.config.schema import Recipe, RolloutSection, TeacherSection, TokenMetric, TrainSection


def rollout_conflicts(recipe: Recipe) -> Iterator[tuple[str, str]]:
    """Yield each key that conflicts with the objective, with the rest of a sentence that begins with the key."""
    train, objective = recipe.train, recipe.train.objective_spec
    owners = {
        "train.clip": (train.clip != TrainSection().clip, objective.rewards, "grpo"),
        "train.label_weights": (train.label_weights != TrainSection().label_weights, objective.labels, "kto"),
        "rewards": (bool(recipe.rewards), objective.prompts, "grpo"),
    }
    for key, default in RolloutSection():
        owners[f"rollout.{key}"] = getattr(recipe.rollout, key) != default, objective.prompts, "grpo or distill"
    for key, default in TeacherSection():
        owners[f"teacher.{key}"] = getattr(recipe.teacher, key) != default, objective.teacher, "distill"
    for key, (is_set, applies, owner) in owners.items():
        if is_set and not applies:
            yield key, f"has no effect under {train.objective}. Remove it, or set train.objective to {owner}."
    if objective.rewards and not recipe.rewards:
        yield "train.objective", "is grpo, which needs rewards. Add one, such as rewards=exact_match."
    if objective.rewards and recipe.rollout.samples == 1:
        yield "rollout.samples", "is 1, but GRPO compares the replies to a prompt with each other. Use 2 or more."
    if objective.teacher and not (recipe.teacher.path or recipe.teacher.adapter):
        yield "train.objective", "is distill, which needs a teacher. Set teacher.path, teacher.adapter or both."
    if objective.teacher and recipe.model.trust_remote_code:
        yield "model.trust_remote_code", "runs the model's own LM head, and distill needs ours. Remove one of the two."
    yield from (("train.best_metric", problem) for problem in _metric_problems(recipe))


def _metric_problems(recipe: Recipe) -> Iterator[str]:
    metric, objective = recipe.train.best_metric, recipe.train.objective_spec
    if metric == "reward" and not recipe.rewards:
        yield "is measured by rewards. Set train.objective=grpo and add some, or choose another metric."
    if metric == "kl" and not objective.teacher:
        yield "is measured against a teacher. Set train.objective=distill, or choose another metric."
    if objective.prompts and metric in get_args(TokenMetric) and not (objective.teacher and metric == "loss"):
        yield f"is not measured on sampled replies. Use {'kl' if objective.teacher else 'reward'}."
