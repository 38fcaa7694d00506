"""The arguments, and the argument types, that several subcommands share."""

import argparse
from contextlib import suppress


def add_recipe_arguments(parser: argparse.ArgumentParser) -> None:
    """Add `--recipe` and the `key.path=value` overrides."""
    parser.add_argument("--recipe", required=True, help="a recipe file, or a shipped one such as glm4v_lora.yaml")
    parser.add_argument("overrides", nargs="*", metavar="key.path=value", help="overrides, such as train.steps=100")


def positive(text: str) -> int:
    """Parse an argument that must be an integer of 1 or more."""
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number of 1 or more")
    return int(text)


def positive_number(text: str) -> float:
    """Parse an argument that must be a number above 0 and below a million."""
    with suppress(ValueError):
        if 0 < float(text) < 1e6:
            return float(text)
    raise argparse.ArgumentTypeError(f"{text!r} is not a number between 0 and a million, such as 24")


def whole_number(text: str) -> int:
    """Parse an argument that must be an integer of 0 or more."""
    if not text.isdecimal():
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number")
    return int(text)
