"""What a rank and its reward worker say to each other, over a socket that no `print` can reach.

The rank sends a pickled list of tasks. The worker answers with lines of JSON, each `[event, index of a task, value]`:

| Event | Meaning |
|---|---|
| `running` | The task's code has begun to run, or has resumed after an `await` |
| `waiting` | It has stopped at an `await`, so whatever happens next is not its doing |
| `done` | It has finished, and the value is its result |
| `failed` | The value is the rest of a sentence that begins with the reward's name |
"""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

Event = Literal["running", "waiting", "done", "failed"]


@dataclass(frozen=True)
class Load:
    """The task of loading a reward function. Its result is the names of the parameters that have no default."""

    name: str
    """The reward's name in the metrics, by which a `Score` refers to it."""
    seed: int
    file: Path | None
    """The user's file, or None for a shipped reward."""
    function: str
    options: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Score:
    """The task of calling a reward on the replies to one prompt. Its result is a number or None for each reply."""

    name: str
    seed: int
    keywords: bytes
    """The pickled keyword arguments. Each call unpickles its own, so it cannot change those of another."""


class TaskFailed(Exception):
    """A task has failed. `problem` is the rest of a sentence that begins with the reward's name, and then the fix."""

    def __init__(self, index: int, problem: str) -> None:
        super().__init__(problem)
        self.index, self.problem = index, problem
