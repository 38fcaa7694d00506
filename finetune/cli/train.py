"""Train from a recipe on this machine's GPUs, or continue the run in its output.dir."""

import argparse

from finetune.cli.arguments import add_recipe_arguments, positive


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_recipe_arguments(parser)
    parser.add_argument("--ranks", type=positive, metavar="N", help="processes to start (default: one for each GPU)")


def run(arguments: argparse.Namespace) -> int:
    from finetune.training.launch import launch_run

    return launch_run(arguments.recipe, arguments.overrides, arguments.ranks)[0]
