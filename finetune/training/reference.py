"""DPO's reference log-probabilities, which are computed once and stored, so that no second model is kept in memory."""

from pathlib import Path

import numpy as np
import torch
import xxhash
from rich.console import Console
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save

from finetune.console import printable, progress_bar
from finetune.data.batch import GlobalBatch
from finetune.data.dataset import Dataset
from finetune.distributed.group import Group
from finetune.errors import UserError
from finetune.objectives.base import total_log_probs
from finetune.storage.digests import json_digest
from finetune.storage.durable import write_bytes
from finetune.training.model import TrainingModel, training_model
from finetune.training.run_spec import RunSpec
from finetune.training.setup import RunSetup

FORMAT_VERSION = 1
# An interrupted launch loses the work on no more pairs than this.
_STORED_AT_ONCE = 4096


class Reference:
    """The log-probabilities of both sides of each pair, under the weights that the run began with.

    They are keyed by the digest of a pair's tokens, so they hold for any order, weighting or split of the same pairs.
    """

    def __init__(self, spec: RunSpec, path: Path, group: Group, precision: str) -> None:
        """Read what the file at `path` has."""
        self._spec, self._path, self._group = spec, path, group
        self._datasets = [dataset for dataset in (spec.data.train, spec.data.eval) if dataset]
        identity = spec.identity
        quantize = f"{identity.quantize} with experts" if identity.quantize_experts else identity.quantize
        self._origin = json_digest([identity.base.fingerprint, quantize, precision, identity.first_adapter])
        self._digests, self._log_probs = np.empty(0, np.uint64), np.empty((0, 2))
        # Until a run has saved a checkpoint, its recipe may still change to another model.
        if (stored := group.on_first_rank(self._read)) and (spec.checkpoint or stored[0] == self._origin):
            self._origin, self._digests, self._log_probs = stored

    def __call__(self, batch: GlobalBatch) -> torch.Tensor:
        """Look up the log-probability of each sample of a batch, [samples]."""
        digests = batch.dataset.pool.digests[batch.dataset.rows[list(batch.conversations)]]
        return torch.from_numpy(self._log_probs[np.searchsorted(self._digests, digests)]).flatten()

    @property
    def is_complete(self) -> bool:
        """Whether every training and evaluation pair has been scored."""
        return not any(len(self._missing(dataset)) for dataset in self._datasets)

    def complete(self, model: TrainingModel, console: Console) -> None:
        """Score the pairs that are missing. `model` must have the weights that the run began with."""
        with progress_bar(console, "The reference model is scoring") as progress:
            for dataset in self._datasets:
                missing = self._missing(dataset)
                for start in range(0, len(missing), _STORED_AT_ONCE):
                    pairs, found = missing[start : start + _STORED_AT_ONCE], []
                    for batch in model.eval_batches(dataset, pairs.tolist()):
                        outputs = list(map(model.infer, batch.micro_batches))
                        found.append(total_log_probs(batch, outputs, self._group).view(-1, 2).numpy())
                        progress("the pairs", (start + sum(map(len, found))) / len(missing))
                    self._add(dataset.pool.digests[dataset.rows[pairs]], np.concatenate(found))

    def restore(self, setup: RunSetup, console: Console) -> None:
        """Complete the file of a resumed run, by building the model once more with the weights that it began with."""
        adapter = self._spec.model.adapter
        problem = f"{self._path} is missing, is damaged or lacks the new evaluation pairs"
        if (adapter and adapter.fingerprint()) != self._spec.identity.first_adapter:
            raise UserError(
                f"{problem}, and computing it needs the adapter that the run began from. Restore that file, or put "
                "that adapter back at lora.init_from."
            )
        console.print(printable(f"{problem}. Computing it again from the weights that the run began with."))
        with training_model(setup, self._group, None) as model:
            self.complete(model, console)

    def _missing(self, dataset: Dataset) -> np.ndarray:
        distinct, first = np.unique(dataset.pool.digests[dataset.rows], return_index=True)
        return np.sort(first[~np.isin(distinct, self._digests)])

    def _add(self, digests: np.ndarray, log_probs: np.ndarray) -> None:
        order = np.argsort(digests := np.concatenate([self._digests, digests]))
        self._digests, self._log_probs = digests[order], np.concatenate([self._log_probs, log_probs])[order]
        tensors = {"digests": self._digests, "log_probs": self._log_probs}
        facts = {
            "format_version": str(FORMAT_VERSION),
            "origin": self._origin,
            "checksum": _checksum(*tensors.values()),
        }
        self._group.on_first_rank(lambda: write_bytes(self._path, save(tensors, facts)))

    def _read(self) -> tuple[str, np.ndarray, np.ndarray] | None:
        """Return the file's origin, digests and log-probabilities, or None if it is missing or damaged."""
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
