"""Which values of `parallel.sequence` a model and a number of ranks allow."""

from finetune.config.schema import Recipe
from finetune.errors import UserError, counted
from finetune.models.spec import ModelSpec


def sequence_rank_choices(recipe: Recipe, model: ModelSpec, ranks: int) -> list[int]:
    """Return the values to choose from, in ascending order. Raise a `UserError` if the recipe's is impossible."""
    asked, obstacle = recipe.parallel.sequence, obstacle_to_sharing(recipe, model)
    if asked == 1 or (obstacle and asked == "auto"):
        return [1]
    if obstacle:
        raise UserError(f"parallel.sequence is {asked}, but {obstacle} Set parallel.sequence=1, or remove the key.")
    heads = model.config.get_text_config().num_attention_heads
    possible = [count for count in range(1, ranks + 1) if ranks % count == heads % count == 0]
    if asked == "auto":
        return possible
    if asked not in possible:
        raise UserError(
            f"parallel.sequence is {asked}, but it must divide both the {counted(ranks, 'rank')} and the decoder's "
            f"{heads} query heads. The values that work are auto, {', '.join(map(str, possible))}."
        )
    return [asked]


def also_for_teacher(choices: list[int], recipe: Recipe, teacher: ModelSpec, ranks: int) -> list[int]:
    """Return those of the student's choices that its teacher allows too, since both run the same slices."""
    try:
        allowed = sequence_rank_choices(recipe, teacher, ranks)
    except UserError as error:
        raise UserError(f"For the teacher, {str(error).replace('model.path', 'teacher.path')}") from error
    return [count for count in choices if count in allowed]


def obstacle_to_sharing(recipe: Recipe, model: ModelSpec) -> str | None:
    """Say why ranks could not share a sequence of this model and get exact results, if there is a reason."""
    if model.family.remote_logits:
        return "with model.trust_remote_code the model's own code runs, which attends only to one rank's tokens."
    if model.family.unshareable:
        return f"model.path is a {model.family.name} model, {model.family.unshareable}."
    if not (model.family.is_known or recipe.data.packing):
        return "with data.packing=false this architecture keeps transformers' own attention, which we cannot divide."
    if not model.has_packed_attention:
        return (
            f"model.path is a {model.config.model_type} model whose attention we cannot divide: it has a sliding "
            "window, a recurrence or a rotary scale that depends on the length."
        )
    return None
