"""The run folder: whose it is, and where things go in it."""

import json
import os
import socket
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from finetune.errors import UserError
from finetune.storage.durable import explain_write_errors, try_lock, write_text
from finetune.storage.text import read_json

FORMAT_VERSION = 1
_WRITTEN = (
    "run.json",
    "recipe.yaml",
    "metrics.jsonl",
    "skipped.jsonl",
    "checkpoints",
    "adapter",
    "model",
    "offload",
    "curves.png",
    "reference.safetensors",
)


@dataclass(frozen=True)
class RunState:
    has_saved: bool
    """Once this is set, a run without a checkpoint has lost them, and must not quietly start again."""
    result_of: str | None
    """A checksum of the manifest from which `adapter/` or `model/` was made."""
    finished_at: int | None
    """The step that the run had reached when it made that result."""
    base_fingerprint: str | None


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.checkpoints, self.logs, self.lock = path / "checkpoints", path / "logs", path / ".lock"
        self.recipe, self.skipped = path / "recipe.yaml", path / "skipped.jsonl"
        self.metrics, self.plot = path / "metrics.jsonl", path / "curves.png"
        self.reference = path / "reference.safetensors"

    def result(self, *, is_adapter: bool) -> Path:
        return self.path / ("adapter" if is_adapter else "model")

    @property
    def is_run(self) -> bool:
        """A copy that kept only the checkpoints is still a run."""
        return "format_version" in self._stored() or any(self.checkpoints.glob("step-*/rank-*.safetensors"))

    def current_result(self) -> Path | None:
        """None while the run has not finished, or has trained on since."""
        finished = self.state().finished_at
        steps = (folder.name.removeprefix("step-") for folder in self.checkpoints.glob("step-*"))
        if not self.is_run or any(step.isdecimal() and int(step) > (finished or 0) for step in steps):
            return None
        return next(filter(Path.is_dir, (self.result(is_adapter=each) for each in (True, False))), None)

    @contextmanager
    def claimed(self) -> Iterator[None]:
        """Hold the folder for this launch."""
        self._refuse_foreign()
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            lock = self.lock.open("a+")
        except OSError as error:
            raise UserError(
                f"output.dir: cannot write to {self.path}: {error.strerror}. Name another folder."
            ) from error
        with lock:
            if not try_lock(lock):
                raise UserError(
                    f"{self.path} is in use by another launch ({self.lock.read_text().strip()}). "
                    "Wait for it, stop it, or set output.dir to another folder."
                )
            with explain_write_errors(self.lock):
                lock.truncate(0)
                os.write(lock.fileno(), f"process {os.getpid()} on {socket.gethostname()}\n".encode())
            if not self._stored():
                self.record()
            yield

    def write_recipe(self, text: str) -> None:
        note = "# From here, this recipe continues the run in this folder. For a new run, add output.dir=... after it."
        write_text(self.recipe, f"{note}\n{text}")

    def write_skipped(self, lines: Iterable[str] | None) -> None:
        if lines is None:
            self.skipped.unlink(missing_ok=True)
        else:
            write_text(self.skipped, lines)

    def state(self) -> RunState:
        stored = self._stored()
        return RunState(
            stored.get("has_saved", False), *map(stored.get, ("result_of", "finished_at", "base_fingerprint"))
        )

    def record(self, **changes: Any) -> None:
        content = {"format_version": FORMAT_VERSION, **asdict(replace(self.state(), **changes))}
        write_text(self.path / "run.json", json.dumps(content) + "\n")

    def _stored(self) -> dict[str, Any]:
        """A damaged `run.json` reads as none: the checkpoints are the run, and it can be written again."""
        try:
            return read_json(self.path / "run.json", optional=True)
        except UserError:
            return {}

    def _refuse_foreign(self) -> None:
        version = self._stored().get("format_version")
        if isinstance(version, int) and version > FORMAT_VERSION:
            raise UserError(f"{self.path} has run folder format {version}, from a later release. Upgrade glm-finetune.")
        if not self.is_run and (taken := [name for name in _WRITTEN if (self.path / name).exists()]):
            raise UserError(
                f"output.dir: {self.path} is not a run folder, and a run would overwrite its {', '.join(taken)}. "
                "Name another folder."
            )
