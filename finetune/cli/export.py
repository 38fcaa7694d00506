"""Export a run's weights as a PEFT adapter, or as a whole model in the base model's layout."""

import argparse
import sys
from pathlib import Path
from typing import get_args

from finetune.config.schema import Precision, expand_home
from finetune.console import plain_console
from finetune.errors import UserError, explain_read_errors


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the arguments of `finetune export`."""
    parser.add_argument("source", type=Path, metavar="RUN", help="a run folder, or one of its checkpoints")
    parser.add_argument("--out", type=Path, required=True, metavar="DIR", help="a new or empty folder")
    parser.add_argument("--merge", action="store_true", help="merge the adapter into the base model")
    parser.add_argument(
        "--dtype",
        choices=get_args(Precision),
        help="write a whole model's weights in this dtype (default: as the base)",
    )
    parser.add_argument("--base", metavar="MODEL", help="where the base model is now, if it has moved")


def run(arguments: argparse.Namespace) -> int:
    """Export the checkpoint, and return the exit status."""
    from finetune.checkpoint.export import effort_reminder, require_empty, write_result
    from finetune.checkpoint.store import find_checkpoint

    out = expand_home(arguments.out).resolve()
    require_empty(out)
    # The export is written beside `out` and then renamed into place, which these two do not allow.
    if out == Path.cwd() or out.is_mount():
        raise UserError(f"--out: {out} is the working directory or a mount point. Name a new folder inside it.")

    say = plain_console(sys.stdout).print
    checkpoint = find_checkpoint(expand_home(arguments.source), warn=say)
    base = arguments.base
    with explain_read_errors("--base"):
        if base and expand_home(base).is_dir():
            base = str(expand_home(base).absolute())
    write_result(
        checkpoint, out, say, merge=arguments.merge, precision=arguments.dtype, base_path=base, overwrite=False
    )
    kind = "adapter" if checkpoint.manifest.identity.adapter and not arguments.merge else "model"
    say(f"Wrote the {kind} of step {checkpoint.manifest.progress.step} to {arguments.out}, and read it back.")
    if reminder := effort_reminder(checkpoint.manifest):
        say(reminder)
    return 0
