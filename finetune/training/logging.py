"""What a run reports about its steps: `metrics.jsonl`, the progress on the console, and `curves.png`."""

import json
import logging
import math
import time
from collections import deque
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext, suppress
from datetime import timedelta
from pathlib import Path
from typing import Any

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn

from finetune.checkpoint.run_folder import RunFolder
from finetune.storage.durable import explain_write_errors, staging_path, write_text

_ALSO_SHOWN = {
    "eval_reward": "eval reward",
    "eval_reward_margin": "margin",
    "eval_reward_accuracy": "accuracy",
    "eval_exact_match": "exact",
    "eval_rouge_l": "ROUGE-L",
    "eval_stopped": "stopped",
}
_RECENT_STEPS = 20
_FIRST_STEPS_SHOWN = 10
_SECONDS_BETWEEN_LINES = 10
_PANELS = {"loss": "Loss", "eval_loss": "Evaluation loss", "lr": "Learning rate", "grad_norm": "Gradient norm"}
_REWARD_PANELS = {
    "reward": "Reward",
    "eval_reward": "Evaluation reward",
    "reply_length": "Reply length",
    "entropy": "Entropy",
}
_MAX_MARKED_POINTS = 50


def finite(number: float | None) -> float | None:
    """Return None in place of NaN or an infinity, which JSON cannot hold."""
    return number if number is not None and math.isfinite(number) else None


def read_metrics(path: Path) -> list[dict[str, Any]]:
    """Read `metrics.jsonl`, which has a line for each step. A line that a kill cut short is left out."""
    lines = {}
    for text in path.read_text(encoding="utf-8", errors="replace").splitlines() if path.exists() else ():
        with suppress(ValueError, KeyError, TypeError):
            line = json.loads(text)
            lines[int(line["step"])] = line
    return list(lines.values())


def rewind_metrics(path: Path, step: int) -> None:
    """Drop the lines after `step`, whose steps are about to be run again."""
    write_text(path, [f"{json.dumps(line)}\n" for line in read_metrics(path) if line["step"] <= step])


def append_metrics(path: Path, line: Mapping[str, Any]) -> None:
    """Add one step's line."""
    with explain_write_errors(path), path.open("a", encoding="utf-8") as file:
        file.write(json.dumps(line, allow_nan=False) + "\n")


class ProgressDisplay:
    """Shows a progress bar on a terminal, and prints plain lines anywhere else."""

    def __init__(self, console: Console, done: int, total: int) -> None:
        """`done` is the number of steps that earlier launches took."""
        self._console, self._first, self._total = console, done + 1, total
        self._recent: deque[Mapping[str, Any]] = deque(maxlen=_RECENT_STEPS)
        self._last_line = 0.0
        self._bar = Progress(
            *(TextColumn("step"), MofNCompleteColumn(), BarColumn(), TextColumn("{task.description}", markup=False)),
            console=console,
            disable=console.quiet or not console.is_terminal,
            auto_refresh=False,
            redirect_stdout=False,
            redirect_stderr=False,
        )
        self._task = self._bar.add_task("", total=total, completed=done)

    @contextmanager
    def shown(self) -> Iterator["ProgressDisplay"]:
        """Keep the bar on the screen inside the block."""
        with nullcontext() if self._bar.disable else self._bar:
            yield self

    def show(self, line: Mapping[str, Any]) -> None:
        """Report a step. An evaluation or a skipped step always gets a line of its own."""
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
        pairs = f"  margin {_number(line['reward_margin'])}" if line.get("reward_margin") is not None else ""
        values = f"loss {_number(line['loss'])}{pairs}"
        if "reply_length" in line:
            # GRPO's loss is about 0 by construction, and says nothing of the progress.
            values = "  ".join(f"{key} {_number(line[key])}" for key in ("reward", "kl") if key in line)
            values += f"  length {line['reply_length']:.0f}"
        return f"{values}  {speed:,.0f} tokens/s  {left} left"


def _number(value: float | None) -> str:
    return "nan" if value is None else f"{value:.4f}"


def draw_curves(run: RunFolder) -> None:
    """Plot the run's metrics so far in `curves.png`. A failure is logged, and never ends the run."""
    try:
        # pyplot is avoided, because it would look for a screen.
        from matplotlib.figure import Figure
        from matplotlib.ticker import MaxNLocator

        lines, figure = read_metrics(run.metrics), Figure(figsize=(10, 6.5))
        panels = figure.subplots(2, 2, sharex=True, gridspec_kw={"left": 0.08, "right": 0.98, "top": 0.94})
        titles = _REWARD_PANELS if lines and "clipped" in lines[0] else _PANELS
        for panel, (key, title) in zip(panels.flat, titles.items(), strict=True):
            points = {line["step"]: math.nan if line[key] is None else line[key] for line in lines if key in line}
            marker = "." if len(points) <= _MAX_MARKED_POINTS else ""
            panel.plot(list(points), list(points.values()), marker=marker, linewidth=1)
            panel.set_title(title if points else f"{title}: none")
            panel.xaxis.set_major_locator(MaxNLocator(6, integer=True))
            panel.grid(alpha=0.3)
        figure.supxlabel("Step")
        figure.savefig(staging_path(run.plot), format="png")
        staging_path(run.plot).replace(run.plot)
    except Exception:
        logging.getLogger(__name__).warning("%s was not drawn", run.plot, exc_info=True)
