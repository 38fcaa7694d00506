"""The DeepSpeed engine, behind the few calls that the loop needs."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from itertools import accumulate, groupby
from pathlib import Path
from typing import Any

import deepspeed
import torch
from deepspeed.accelerator import get_accelerator
from deepspeed.runtime.config import DeepSpeedConfig
from deepspeed.runtime.zero.partition_parameters import ZeroParamStatus
from torch import nn

from finetune.errors import UserError
from finetune.runtime.zero.slices import own_range
from finetune.runtime.zero.state import OwnState

_NO_MODULE = -1
_MESSAGE_ELEMENTS = 50_000_000
_SCALER_FIELDS = ("cur_scale", "cur_iter", "last_overflow_iter", "cur_hysteresis")


def check_config(config: dict[str, Any], path: Path) -> None:
    try:
        DeepSpeedConfig(config)
    except Exception as error:
        # DeepSpeed rejects a setting with an assertion, a pydantic error or a type of its own.
        reason = " ".join(line.strip() for line in str(error).splitlines() if "pydantic.dev" not in line)
        raise UserError(f"{path}: DeepSpeed rejects this file: {reason}") from error


class Engine:
    def __init__(
        self,
        module: nn.Module,
        trained: Mapping[str, nn.Parameter],
        optimizer: torch.optim.Optimizer,
        config: dict[str, Any],
    ) -> None:
        with _fp16_allowed_on_cpu():
            self._engine, self._zero, *_ = deepspeed.initialize(model=module, optimizer=optimizer, config=config)
        self._optimizer = optimizer
        self._scaler = self._zero.loss_scaler
        # At the lowest scale the loop skips the step and gives advice, where DeepSpeed would raise.
        self._scaler.raise_error_at_min_scale = False
        self.state = OwnState(self._zero, config["zero_optimization"]["stage"], trained)
        self._resident: list[Any] = []
        if config["zero_optimization"]["stage"] == 3 and not self._zero.params_in_nvme_and_cpu:
            # After an update DeepSpeed would gather these again with a message for each.
            self._resident, self._zero.persistent_parameters = self._zero.persistent_parameters, []

    def keep_gathered(self) -> None:
        """Gather the frozen weights once and for all. A rank's slice becomes a view of the whole."""
        parameters: list[Any] = list(self._engine.module.parameters())
        # The largest first, while there is most room for its message.
        for parameter in sorted(parameters, key=lambda parameter: -parameter.ds_numel):
            if not parameter.requires_grad:
                if parameter.ds_status == ZeroParamStatus.NOT_AVAILABLE:
                    parameter.all_gather_coalesced([parameter]).wait()
                start, stop = own_range(parameter)
                if stop - start == parameter.ds_tensor.numel():
                    parameter.ds_tensor.data = parameter.data.view(-1)[start:stop]
                # DeepSpeed releases nothing that a module is still using.
                parameter.ds_active_sub_modules.add(_NO_MODULE)
        # Except before an update, when it releases everything. Only what the update changes has to go.
        trained = nn.ParameterList(parameter for parameter in parameters if parameter.requires_grad)
        vars(trained)["ds_external_parameters"] = list
        coordinator = self._zero._get_param_coordinator()
        self._zero._partition_all_parameters = partial(coordinator.release_and_reset_all, trained)

    def __call__(self, *inputs: Any, **options: Any) -> torch.Tensor:
        return self._engine(*inputs, **options)

    def backward(self, loss: torch.Tensor) -> None:
        """Add the gradient of `loss` to the step's, summed over ranks."""
        # DeepSpeed averages over them.
        self._engine.backward(loss * self._engine.dp_world_size)

    def step(self, learning_rate: float) -> float | None:
        """Update the weights. Returns the gradient norm before clipping, or None if it was not finite.

        The norm is global, so all ranks update or none does.
        """
        for group in self._optimizer.param_groups:
            group["lr"] = learning_rate
        self._engine.step()
        self._gather_resident()
        return float(self._engine.get_global_grad_norm()) if self._engine.was_step_applied() else None

    def _gather_resident(self) -> None:
        released = [parameter for parameter in self._resident if parameter.ds_status == ZeroParamStatus.NOT_AVAILABLE]
        ends = accumulate(parameter.ds_numel for parameter in released)
        for _, pairs in groupby(zip(ends, released, strict=True), key=lambda pair: pair[0] // _MESSAGE_ELEMENTS):
            together = [parameter for _, parameter in pairs]
            together[0].all_gather_coalesced(together).wait()

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        self._engine.eval()
        with torch.no_grad():
            yield
        self._engine.train()

    @property
    def loss_scale(self) -> float:
        return float(self._scaler.cur_scale)

    def scaler_state(self) -> dict[str, float] | None:
        """What dynamic loss scaling needs to go on, or None when there is none."""
        return {field: getattr(self._scaler, field) for field in _SCALER_FIELDS} if self._scaler.dynamic else None

    def load_scaler_state(self, state: Mapping[str, float] | None) -> None:
        if state and self._scaler.dynamic:
            vars(self._scaler).update({field: state[field] for field in _SCALER_FIELDS})

    def close(self) -> None:
        self._engine.destroy()


@contextmanager
def _fp16_allowed_on_cpu() -> Iterator[None]:
    """DeepSpeed refuses fp16 on a processor without instructions for it, although torch computes it everywhere."""
    accelerator = get_accelerator()
    if accelerator.device_name() == "cpu":
        accelerator.is_fp16_supported = lambda: True
    try:
        yield
    finally:
        vars(accelerator).pop("is_fp16_supported", None)
