"""Printing a failure."""

import sys
import traceback

from finetune.errors import FinetuneError
from finetune.runtime.console import printable


def report(error: Exception) -> int:
    """A message for what we foresaw, and a traceback for what we did not. Returns the exit status."""
    if isinstance(error, FinetuneError):
        print(f"error: {printable(str(error))}", file=sys.stderr, flush=True)
    else:
        traceback.print_exception(error)
    return exit_status(error)


def exit_status(error: Exception) -> int:
    return error.exit_status if isinstance(error, FinetuneError) else 1
