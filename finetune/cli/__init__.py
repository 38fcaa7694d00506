"""The `finetune` command. A verb's module parses and prints; what is slow to import waits until the verb runs."""

import argparse
import os
import sys
from collections.abc import Sequence

from finetune import __version__
from finetune.cli import chat, data, doctor, eval, export, generate, plan, train
from finetune.console import report
from finetune.errors import FinetuneError

_VERBS = {
    "train": train,
    "data": data,
    "plan": plan,
    "chat": chat,
    "generate": generate,
    "eval": eval,
    "export": export,
    "doctor": doctor,
}


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog="finetune", description="Fine-tune GLM and GLM-4V models with DeepSpeed ZeRO-3."
    )
    parser.add_argument("--version", action="version", version=f"glm-finetune {__version__}")
    verbs = parser.add_subparsers(dest="verb", required=True)
    for name, verb in _VERBS.items():
        verb.add_arguments(verbs.add_parser(name, help=verb.__doc__, description=verb.__doc__))
    arguments, rest = parser.parse_known_args(argv)
    # argparse leaves over the overrides that come after a flag.
    if rest and (not hasattr(arguments, "overrides") or any(word.startswith("-") for word in rest)):
        verbs.choices[arguments.verb].error(f"unrecognized arguments: {' '.join(rest)}")
    if rest:
        arguments.overrides += rest
    try:
        return _VERBS[arguments.verb].run(arguments)
    except FinetuneError as error:
        return report(error)
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:
        # The reader has gone, as `head` does. Python would complain again when it flushes at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
