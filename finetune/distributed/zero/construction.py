"""Building a partitioned model whose parameters have no values yet."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, TypeVar

import deepspeed
import torch
from deepspeed.accelerator import get_accelerator
from deepspeed.runtime.zero.partition_parameters import is_zero_param
from deepspeed.utils import set_z3_leaf_module
from torch import nn

from finetune.distributed.zero.slices import release

M = TypeVar("M", bound=nn.Module)


class _HollowInit(deepspeed.zero.Init):
    """`zero.Init` that registers each new parameter with ZeRO, and leaves its slice for `fill` to make.

    The stock context allocates a parameter whole on the device and broadcasts it, only for loading to overwrite
    it. Here constructors allocate on the host, where memory that is never written costs nothing.
    """

    defers = False

    @property
    def skip_init_depth(self) -> int:
        """DeepSpeed partitions after a constructor only at 0, and patches every module's `_apply` at 1."""
        return 2 if self.defers else 0

    @skip_init_depth.setter
    def skip_init_depth(self, _depth: int) -> None:
        pass

    def _post_init_method(self, module: nn.Module) -> None:
        for parameter in module.parameters(recurse=False):
            if not is_zero_param(parameter):
                self._convert_to_deepspeed_param(parameter)
                release(parameter, self.dtype, self.local_device)
                vars(parameter)["new_slice"] = partial(self._new_slice, parameter) if self._slices_are_plain else None

    @property
    def _slices_are_plain(self) -> bool:
        """Otherwise DeepSpeed has to make them, from a whole tensor."""
        return not (
            self.remote_device == "nvme" or self.quantized_nontrainable_weights or self.zero_param_process_group
        )

    def _new_slice(self, parameter: Any, size: int) -> torch.Tensor:
        place = self.local_device if parameter.ds_persist else self.remote_device
        values = torch.empty(size, dtype=self.dtype, device=place)
        return get_accelerator().pin_memory(values) if place == "cpu" and self.pin_memory else values


def build_partitioned(config: dict[str, Any], build: Callable[[], M], *, reads_weights: bool) -> M:
    """Build a model whose parameters are all partitioned as it is built.

    Constructors that may read their children's weights keep them until the whole model stands.
    """
    # Without tensor overrides, buffers such as rotary frequencies keep the dtype that their constructor chose.
    init = _HollowInit(config_dict_or_path=config, tensor_overrides=[])
    init.defers = reads_weights
    with init:
        model = build()
        for module in model.modules():
            init._post_init_method(module)
    return model


def partition(config: dict[str, Any], parameters: Iterable[nn.Parameter]) -> None:
    """At stage 3, partition just these parameters, which have no values yet. At stage 2 each rank holds them whole."""
    if config["zero_optimization"]["stage"] == 3:
        with linear_restored():
            _HollowInit(config_dict_or_path=config, tensor_overrides=[])._post_init_method(nn.ParameterList(parameters))


@contextmanager
def linear_restored() -> Iterator[None]:
    """ZeRO-3 replaces `F.linear` for good. Its replacement is needed while the engine lives, and no longer."""
    original = nn.functional.linear
    try:
        yield
    finally:
        nn.functional.linear = original


def check_materialized(model: nn.Module, *, partitioned: bool) -> None:
    """Either fault would show only later, as a crash or as a model that does not fit."""
    if on_meta := [name for name, tensor in (*model.named_parameters(), *model.named_buffers()) if tensor.is_meta]:
        raise RuntimeError(f"left on the meta device: {', '.join(on_meta)}")
    whole = [name for name, parameter in model.named_parameters() if getattr(parameter, "ds_tensor", None) is None]
    if partitioned and whole:
        raise RuntimeError(f"not partitioned: {', '.join(whole)}")


def gather_by_block(blocks: Iterable[nn.Module]) -> None:
    """Gather each block's weights in one message, instead of one for each linear, norm and adapter."""
    for block in blocks:
        set_z3_leaf_module(block, True)
        if any(parameter.requires_grad for parameter in block.parameters()):
            block.register_forward_pre_hook(_demand_input_gradient, with_kwargs=True)


def _demand_input_gradient(_block: nn.Module, inputs: tuple[Any, ...], options: dict[str, Any]) -> tuple[Any, ...]:
    """DeepSpeed reduces a block's gradients when its input's arrives. With none to wait for, it would go first.

    It watches only what is passed by position.
    """
    if not inputs and "hidden_states" in options:
        options = dict(options)
        inputs = (options.pop("hidden_states"),)
    if inputs and torch.is_grad_enabled() and not inputs[0].requires_grad and inputs[0].is_floating_point():
        inputs = (inputs[0].detach().requires_grad_(), *inputs[1:])
    return inputs, options
