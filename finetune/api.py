"""The public Python API. `docs/python.md` describes it."""

import os
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Literal

from finetune.chat.messages import Call
from finetune.chat.replies import Reply
from finetune.config.sampling import Sampling
from finetune.config.schema import Precision, Quantization
from finetune.errors import EXIT_UNFINISHED, FinetuneError, UserError
from finetune.inference.model import Conversation, Model
from finetune.inference.placement import place
from finetune.inference.source import find_model_source, naming_flags
from finetune.training.launch import launch_run

__all__ = ["Call", "Conversation", "FinetuneError", "Model", "Reply", "Sampling", "UserError", "load", "train"]


def load(
    model: str | os.PathLike[str],
    adapter: str | os.PathLike[str] | None = None,
    *,
    device: str = "auto",
    dtype: Literal["auto"] | Precision = "auto",
    quantize: Quantization | None = None,
    tensor_parallel: int = 1,
    overrides: Sequence[str] = (),
) -> Model:
    """Load a model for inference.

    `model` is a hub id, a model folder, an adapter, a run folder or a checkpoint. With `adapter`, it is the base.
    """
    with naming_flags():
        source = find_model_source(os.fspath(model), os.fspath(adapter or ""), overrides, warnings.warn)
        spec = source.open()
        placement = place(source, spec, str(device), dtype, quantize, tensor_parallel)
        source.check_base(spec, warnings.warn)
        return Model(source, spec, placement)


def train(recipe: str | os.PathLike[str], overrides: Sequence[str] = (), *, ranks: int | None = None) -> Path:
    """Do what `finetune train` does, and return the run folder. The ranks print their progress, and any failure."""
    status, run = launch_run(os.fspath(recipe), overrides, ranks)
    if status == EXIT_UNFINISHED:
        raise FinetuneError(f"The run in {run.path} was stopped. The same call continues it.")
    if status:
        kind = UserError if status == UserError.exit_status else FinetuneError
        raise kind(f"The run in {run.path} failed, for the reason that was printed above.")
    return run.path
