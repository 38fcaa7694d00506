"""Train from a recipe, or resume the run that is already in its output.dir."""

import argparse
from pathlib import Path

from finetune.cli.arguments import add_recipe_arguments, positive


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the arguments of `finetune train`."""
    add_recipe_arguments(parser)
    where = parser.add_mutually_exclusive_group()
    where.add_argument("--ranks", type=positive, metavar="N", help="processes to start (default: one for each GPU)")
    where.add_argument("--hostfile", type=Path, metavar="FILE", help="train on the machines in this DeepSpeed hostfile")


def run(arguments: argparse.Namespace) -> int:
    """Launch the ranks, and return the run's exit status."""
    from finetune.training.launch import launch_on_hosts, launch_run

    if arguments.hostfile:
        launch_on_hosts(arguments.recipe, arguments.overrides, arguments.hostfile)
    return launch_run(arguments.recipe, arguments.overrides, arguments.ranks)[0]
