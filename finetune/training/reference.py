"""DPO's reference: what the model, as the run found it, makes of each pair. Storing it saves a second model."""

import gc
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

import numpy as np
import torch
import xxhash
from rich.console import Console
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save

from finetune.console import printable, progress_bar
from finetune.data.dataset import Dataset
from finetune.distributed.group import Group
from finetune.errors import UserError
from finetune.storage.digests import json_digest
from finetune.storage.durable import write_bytes
from finetune.training.run_spec import Job
from finetune.training.runner import Runner
from finetune.training.setup import RunSetup, assembled
from finetune.training.step import Step

FORMAT_VERSION = 1
# An interrupted launch loses the work on no more pairs than this.
_STORED_AT_ONCE = 4096


class Reference:
    """By the rows' digests, so it holds for any order, weights or split of the same pairs."""

    def __init__(self, job: Job, path: Path, group: Group, precision: str, *, resumes: bool) -> None:
        self._job, self._path, self._group = job, path, group
        identity = job.identity
        self._origin = json_digest([identity.base.fingerprint, identity.quantize, precision, identity.first_adapter])
        self._digests, self._log_probs = np.empty(0, np.uint64), np.empty((0, 2))
        # Until a run has saved, its recipe may still change to another model.
        if (stored := group.on_first_rank(self._read)) and (resumes or stored[0] == self._origin):
            self._origin, self._digests, self._log_probs = stored

    def of(self, dataset: Dataset, conversations: Sequence[int]) -> torch.Tensor:
        digests = dataset.pool.digests[dataset.rows[list(conversations)]]
        return torch.from_numpy(self._log_probs[np.searchsorted(self._digests, digests)])

    @property
    def is_whole(self) -> bool:
        return not any(len(self._missing(dataset)) for dataset in self._corpora)

    def complete(self, runner: Runner, console: Console) -> None:
        """`runner` must have the weights that the run began with. What is stored already stays as it is."""
        with progress_bar(console, "The reference model is scoring") as progress:
            for dataset in self._corpora:
                self._score(runner, dataset, partial(progress, "the pairs"))

    def _score(self, runner: Runner, dataset: Dataset, show: Callable[[float], None]) -> None:
        missing = self._missing(dataset)
        for start in range(0, len(missing), _STORED_AT_ONCE):
            some, found = missing[start : start + _STORED_AT_ONCE], [self._log_probs]
            for data in runner.pieces(dataset, some.tolist()):
                found.append(Step(runner.engine, self._group, data, self._job.recipe.train).measure().cpu().numpy())
                show((start + sum(map(len, found[1:]))) / len(missing))
            digests = np.concatenate([self._digests, dataset.pool.digests[dataset.rows[some]]])
            order = np.argsort(digests)
            self._digests, self._log_probs = digests[order], np.concatenate(found)[order]
            self._group.on_first_rank(self._write)

    def restore(self, setup: RunSetup, console: Console) -> None:
        """For a resumed run that lacks some pairs. It loads its first weights once more, before its trained ones."""
        job, saved = self._job, self._job.tuning.saved
        problem = f"{self._path} is missing, is damaged or lacks the new evaluation pairs"
        if (saved and saved.fingerprint()) != job.identity.first_adapter:
            raise UserError(
                f"{problem}, and computing it needs the adapter that the run began from. Restore that file, or give "
                "lora.init_from what it had then."
            )
        console.print(printable(f"{problem}, so the run's first weights score them."))
        with assembled(job, setup, self._group, None) as runner:
            self.complete(runner, console)
        del runner
        gc.collect()

    @property
    def _corpora(self) -> list[Dataset]:
        return [dataset for dataset in (self._job.data.train, self._job.data.eval) if dataset]

    def _missing(self, dataset: Dataset) -> np.ndarray:
        distinct, first = np.unique(dataset.pool.digests[dataset.rows], return_index=True)
        return np.sort(first[~np.isin(distinct, self._digests)])

    def _write(self) -> None:
        tensors = {"digests": self._digests, "log_probs": self._log_probs}
        facts = {"format_version": str(FORMAT_VERSION), "origin": self._origin}
        write_bytes(self._path, save(tensors, facts | {"checksum": _checksum(*tensors.values())}))

    def _read(self) -> tuple[str, np.ndarray, np.ndarray] | None:
        """None if the file is missing or damaged."""
        try:
            with safe_open(self._path, "numpy") as file:
                facts = file.metadata()
                if int(version := facts["format_version"]) > FORMAT_VERSION:
                    raise UserError(f"{self._path} has format {version}, from a later release. Upgrade glm-finetune.")
                digests, log_probs = file.get_tensor("digests"), file.get_tensor("log_probs")
            return (facts["origin"], digests, log_probs) if facts["checksum"] == _checksum(digests, log_probs) else None
        except (OSError, SafetensorError, KeyError, TypeError, ValueError):
            return None


def _checksum(*arrays: np.ndarray) -> str:
    return xxhash.xxh3_128_hexdigest(b"".join(array.tobytes() for array in arrays))
