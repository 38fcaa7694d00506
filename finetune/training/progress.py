"""A progress bar on a terminal, and plain lines anywhere else."""

import time
from collections import deque
from collections.abc import Mapping
from datetime import timedelta
from typing import Any, Self

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn

_ALSO_SHOWN = {
    "eval_reward_margin": "margin",
    "eval_reward_accuracy": "accuracy",
    "eval_exact_match": "exact",
    "eval_rouge_l": "ROUGE-L",
    "eval_stopped": "stopped",
}
_RECENT_STEPS = 20
_FIRST_STEPS_SHOWN = 10
_SECONDS_BETWEEN_LINES = 10


class ProgressDisplay:
    def __init__(self, console: Console, done: int, total: int) -> None:
        self._console, self._first, self._total = console, done + 1, total
        self._recent: deque[Mapping[str, Any]] = deque(maxlen=_RECENT_STEPS)
        self._last_line = 0.0
        columns = (
            TextColumn("step"),
            MofNCompleteColumn(),
            BarColumn(),
            TextColumn("{task.description}", markup=False),
        )
        self._bar = Progress(
            *columns,
            console=console,
            disable=console.quiet or not console.is_terminal,
            auto_refresh=False,
            redirect_stdout=False,
            redirect_stderr=False,
        )
        self._task = self._bar.add_task("", total=total, completed=done)

    def __enter__(self) -> Self:
        if not self._bar.disable:
            self._bar.start()
        return self

    def __exit__(self, *_failure: object) -> None:
        if not self._bar.disable:
            self._bar.stop()

    def show(self, line: Mapping[str, Any]) -> None:
        self._recent.append(line)
        step, status = line["step"], self._status(line)
        event = "  not finite: skipped" if line.get("skipped") else ""
        if "eval_loss" in line:
            event += f"  eval loss {_number(line['eval_loss'])}"
        event += "".join(
            f"  {label} {line[key]:.3f}" for key, label in _ALSO_SHOWN.items() if line.get(key) is not None
        )
        due = step < self._first + _FIRST_STEPS_SHOWN or time.monotonic() - self._last_line > _SECONDS_BETWEEN_LINES
        if event or (self._bar.disable and (due or step == self._total)):
            self._console.print(f"step {step}/{self._total}  {status}{event}")
            self._last_line = time.monotonic()
        self._bar.update(self._task, completed=step, description=status, refresh=True)

    def _status(self, line: Mapping[str, Any]) -> str:
        seconds = sum(recent["seconds"] for recent in self._recent)
        speed = sum(recent["tokens"] for recent in self._recent) / seconds
        left = timedelta(seconds=round(seconds / len(self._recent) * (self._total - line["step"])))
        pairs = f"  margin {_number(line['reward_margin'])}" if "reward_margin" in line else ""
        return f"loss {_number(line['loss'])}{pairs}  {speed:,.0f} tokens/s  {left} left"


def _number(value: float | None) -> str:
    return "nan" if value is None else f"{value:.4f}"
