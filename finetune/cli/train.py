"""Train from a recipe on this machine's GPUs, or continue the run in its output.dir."""

import argparse
from pathlib import Path

from finetune.cli.arguments import add_recipe_arguments, positive


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_recipe_arguments(parser)
    parser.add_argument("--ranks", type=positive, metavar="N", help="processes to start (default: one for each GPU)")


def run(arguments: argparse.Namespace) -> int:
    from finetune.config.recipe import load_recipe
    from finetune.config.zero import load_zero_file
    from finetune.models.locate import model_folder
    from finetune.runtime.launcher import choose_ranks, launch
    from finetune.training.run_folder import RunFolder

    recipe = load_recipe(arguments.recipe, arguments.overrides)
    load_zero_file(recipe)
    model_folder(recipe.model.path)
    script = Path(__file__).parent.parent / "train.py"
    rank_arguments = ["--recipe", arguments.recipe, *arguments.overrides]
    return launch(script, rank_arguments, choose_ranks(arguments.ranks), RunFolder(recipe.output.dir).logs)
