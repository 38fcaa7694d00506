"""The run folder: whose it is, and where things go in it."""

import errno
import fcntl
import json
import os
import socket
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from finetune.errors import UserError
from finetune.storage.durable import explain_write_errors, write_text
from finetune.storage.text import read_json

FORMAT_VERSION = 1
_WRITTEN = ("run.json", "recipe.yaml", "metrics.jsonl", "skipped.jsonl", "checkpoints", "adapter", "model", "offload")


@dataclass(frozen=True)
class RunState:
    has_saved: bool
    """Once this is set, a run without a checkpoint has lost them, and must not quietly start again."""
    result_of: str | None
    """A checksum of the manifest from which `adapter/` or `model/` was made."""


@dataclass(frozen=True)
class RunFolder:
    path: Path

    @property
    def checkpoints(self) -> Path:
        return self.path / "checkpoints"

    @property
    def metrics(self) -> Path:
        return self.path / "metrics.jsonl"

    @property
    def logs(self) -> Path:
        return self.path / "logs"

    @property
    def skipped(self) -> Path:
        return self.path / "skipped.jsonl"

    @property
    def lock(self) -> Path:
        return self.path / ".lock"

    def result(self, *, is_adapter: bool) -> Path:
        return self.path / ("adapter" if is_adapter else "model")

    @contextmanager
    def claimed(self) -> Iterator[None]:
        """Hold the folder for this launch. The kernel lets go when the process ends, however it ends."""
        self._refuse_foreign()
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            lock = self.lock.open("a+")
        except OSError as error:
            raise UserError(
                f"output.dir: cannot write to {self.path}: {error.strerror}. Name another folder."
            ) from error
        with lock:
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError as error:
                raise UserError(
                    f"{self.path} is in use by another launch ({self.lock.read_text().strip()}). "
                    "Wait for it, stop it, or set output.dir to another folder."
                ) from error
            except OSError as error:
                # Some cluster file systems are mounted without locks. The run goes on unguarded there.
                if error.errno not in (errno.ENOLCK, errno.ENOSYS, errno.ENOTSUP):
                    raise
            with explain_write_errors(self.lock):
                lock.truncate(0)
                os.write(lock.fileno(), f"process {os.getpid()} on {socket.gethostname()}\n".encode())
            if not self._stored():
                self.record()
            yield

    def write_recipe(self, text: str) -> None:
        note = "# From here, this recipe continues the run in this folder. For a new run, add output.dir=... after it."
        write_text(self.path / "recipe.yaml", f"{note}\n{text}")

    def write_skipped(self, lines: Iterable[str] | None) -> None:
        if lines is None:
            self.skipped.unlink(missing_ok=True)
        else:
            write_text(self.skipped, lines)

    def state(self) -> RunState:
        stored = self._stored()
        return RunState(stored.get("has_saved", False), stored.get("result_of"))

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
        # A copy that kept only the checkpoints is still a run.
        is_run = version is not None or any(self.checkpoints.glob("step-*/rank-*.safetensors"))
        if not is_run and (taken := [name for name in _WRITTEN if (self.path / name).exists()]):
            raise UserError(
                f"output.dir: {self.path} is not a run folder, and a run would overwrite its {', '.join(taken)}. "
                "Name another folder."
            )
