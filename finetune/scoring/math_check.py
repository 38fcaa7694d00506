"""Compares two mathematical answers with math-verify, in a process that a runaway computation cannot block.

A model does write such things as 9^{9^{9^9}}. math-verify's own time limit cannot interrupt that arithmetic, and a
reward that hung on it would stop the run at the same step after every resume. So the kernel ends the checker after a
few seconds of CPU time, which a busy machine does not use up sooner, and the answer counts as wrong.
"""

import logging
import multiprocessing
import os
import re
import signal
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from functools import cache, lru_cache
from typing import Any

from finetune.distributed.signals import STOP_SIGNALS, end_with_parent

CPU_SECONDS = 5.0
_DELIMITED = re.compile(r"(?<!\\)\$|\\[(\[]|\\boxed|\n")
_COMMAND = re.compile(r"\\(?:text\w*|mathrm|mbox|begin|end|operatorname)\{[^{}]*\}|\\[a-zA-Z]+")
_WORD = re.compile(r"[a-zA-Z]{3}|\b[a-zA-Z]{2} +[\w-]|[\u3000-\u9fff\uff00-\uffef]|\*\*")


@lru_cache(maxsize=1024)
def is_equal(expected: str, answer: str) -> bool | None:
    """Tell whether an answer has the expected value, or return None if there is no mathematics in `expected`."""
    try:
        return _checker().submit(_compare, expected, answer, CPU_SECONDS).result()
    except BrokenProcessPool:
        _checker.cache_clear()
        print(f"math: checking {answer[-200:]!r} took over {CPU_SECONDS:g} seconds or crashed, so it counts as wrong.")
        return False


@cache
def _checker() -> ProcessPoolExecutor:
    # After this import, a checker that replaces a killed one starts at once.
    import math_verify  # noqa: F401

    return ProcessPoolExecutor(1, multiprocessing.get_context("fork"), _prepare, (os.getpid(),))


def _prepare(parent: int) -> None:
    end_with_parent(parent)
    for number in STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)
    signal.signal(signal.SIGPROF, signal.SIG_DFL)
    # It warns that its own time limits are off.
    logging.getLogger("math_verify").setLevel(logging.ERROR)


def _compare(expected: str, answer: str, seconds: float) -> bool | None:
    from math_verify import verify

    signal.setitimer(signal.ITIMER_PROF, seconds)
    try:
        wanted = _parse(expected)
        return verify(wanted, _parse(answer), timeout_seconds=None) if wanted else None
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)


def _parse(text: str) -> list[Any]:
    r"""Extract the final value. A bare formula gets delimiters, without which `2\sqrt{3}` would be read as 2."""
    from math_verify import ExprExtractionConfig, LatexExtractionConfig, parse

    if text and not _DELIMITED.search(text) and not _WORD.search(_COMMAND.sub("", text)):
        text = f"${text.removesuffix('.')}$"
    # A boxed answer wins over one that follows the words "final answer".
    targets = [LatexExtractionConfig(boxed_match_priority=0), ExprExtractionConfig()]
    return parse(text, targets, parsing_timeout=None)
