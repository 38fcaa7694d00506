"""Builds a model whose parameters are partitioned by ZeRO-3, and have no values yet. `slices.fill` loads them."""

from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from functools import partial
from typing import Any, TypeVar

import deepspeed
import torch
from deepspeed.accelerator import get_accelerator
from deepspeed.runtime.zero.partition_parameters import is_zero_param
from deepspeed.utils import groups
from torch import nn

from finetune.distributed.zero import temporary_attribute
from finetune.distributed.zero.slices import release

M = TypeVar("M", bound=nn.Module)


class _EmptyInit(deepspeed.zero.Init):
    """A `zero.Init` that registers each new parameter with ZeRO, but leaves its slice for `fill` to allocate.

    DeepSpeed's own context allocates each parameter whole on the device and broadcasts it, only for loading to
    overwrite it. Here constructors allocate on the host, where memory that is never written costs nothing.
    """

    defers = False
    """When this is true, no parameter is partitioned until `_post_init_method` is called by hand."""

    def __init__(self, config: dict[str, Any]) -> None:
        """Take the options from the engine's config."""
        # DeepSpeed would create hpZ's process group anew for each context, and it allows only one in a process.
        has_hpz = config["zero_optimization"].get("zero_hpz_partition_size", 1) > 1
        hpz_group = groups._get_zero_param_intra_parallel_group() if has_hpz else None
        # Without tensor overrides, buffers such as rotary frequencies keep the dtype that their constructor chose.
        super().__init__(config_dict_or_path=config, tensor_overrides=[], zero_param_parallel_group=hpz_group)

    @property
    def skip_init_depth(self) -> int:
        """DeepSpeed partitions after a constructor only if this is 0. At 1 it would patch every module's `_apply`."""
        return 2 if self.defers else 0

    @skip_init_depth.setter
    def skip_init_depth(self, _depth: int) -> None:
        pass

    def _post_init_method(self, module: nn.Module) -> None:
        """Turn the module's own parameters into released ZeRO parameters. DeepSpeed calls this after a constructor."""
        # Only DeepSpeed can make a slice on NVMe or a quantized one, and it needs a whole tensor to cut it from. It
        # cuts hpZ's secondary slice by itself, when it first releases the gathered weight.
        is_plain = self.remote_device != "nvme" and not self.quantized_nontrainable_weights
        for parameter in module.parameters(recurse=False):
            if not is_zero_param(parameter):
                self._convert_to_deepspeed_param(parameter)
                release(parameter, self.dtype, self.local_device)
                vars(parameter)["new_slice"] = partial(self._new_slice, parameter) if is_plain else None

    def _new_slice(self, parameter: Any, size: int) -> torch.Tensor:
        """Allocate an uninitialized slice, [size], on the device where DeepSpeed would keep it."""
        device = self.local_device if parameter.ds_persist else self.remote_device
        values = torch.empty(size, dtype=self.dtype, device=device)
        return get_accelerator().pin_memory(values) if device == "cpu" and self.pin_memory else values


def build_partitioned(config: dict[str, Any], build: Callable[[], M], *, reads_weights: bool) -> M:
    """Call `build`, and partition each parameter as soon as its module is constructed.

    Pass `reads_weights` if a constructor may read its children's weights, as remote code does. Partitioning then waits
    until the whole model is built.
    """
    init = _EmptyInit(config)
    init.defers = reads_weights
    with init:
        model = build()
        for module in model.modules():
            init._post_init_method(module)
    return model


def partition(config: dict[str, Any], parameters: Iterable[nn.Parameter]) -> None:
    """Partition just these parameters, which have no values yet. At ZeRO stage 2 they stay whole on each rank."""
    if config["zero_optimization"]["stage"] == 3:
        with linear_restored():
            _EmptyInit(config)._post_init_method(nn.ParameterList(parameters))


def linear_restored() -> AbstractContextManager[None]:
    """Return a context that restores `F.linear` when it ends. ZeRO-3 replaces that function, and never puts it back."""
    return temporary_attribute(nn.functional, "linear", nn.functional.linear)


def check_materialized(model: nn.Module, *, partitioned: bool) -> None:
    """Raise an error if loading left a tensor on the meta device or, with `partitioned`, left a parameter whole.

    Either is a bug that would otherwise show only later, as a crash or as a model that does not fit.
    """
    if on_meta := [name for name, tensor in (*model.named_parameters(), *model.named_buffers()) if tensor.is_meta]:
        raise RuntimeError(f"Loading left these tensors on the meta device: {', '.join(on_meta)}")
    whole = [name for name, parameter in model.named_parameters() if getattr(parameter, "ds_tensor", None) is None]
    if partitioned and whole:
        raise RuntimeError(f"ZeRO-3 did not partition these parameters: {', '.join(whole)}")
