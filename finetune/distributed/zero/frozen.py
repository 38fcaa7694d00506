"""Gathers the partitioned weights of a model that is outside the engine and only runs forward, such as a teacher.

Some of its parameters may be the trained model's own. Those are gathered only if the engine has released them, and are
left as they were found.
"""

from collections.abc import Iterable, Mapping
from itertools import pairwise
from typing import Any

from deepspeed.runtime.zero.partition_parameters import ZeroParamStatus, is_zero_param
from deepspeed.runtime.zero.utils import is_quantized_param
from torch import nn


def released_in_groups(parameters: Iterable[Any]) -> list[list[Any]]:
    """Return the released ones among ZeRO-3 parameters, in groups whose members can share an all-gather."""
    # Under hpZ a frozen weight comes from its secondary slices, among fewer ranks than an updated weight does.
    # Quantized slices cannot share a message with plain ones either.
    alike: dict[tuple[bool, bool], list[Any]] = {}
    for parameter in parameters:
        if parameter.ds_status == ZeroParamStatus.NOT_AVAILABLE:
            kind = parameter.ds_secondary_tensor is None, is_quantized_param(parameter)
            alike.setdefault(kind, []).append(parameter)
    return list(alike.values())


class _Gathering:
    """The hooks of one module."""

    def __init__(self, module: nn.Module, parameters: list[Any]) -> None:
        self._parameters = parameters
        self._gathered: list[Any] = []
        self._handles: list[Any] = []
        self.following: _Gathering | None = None
        """The next block, whose weights travel while this one runs."""
        module.register_forward_pre_hook(self._before)
        module.register_forward_hook(self._after)

    def start(self) -> None:
        for group in released_in_groups(self._parameters):
            self._gathered += group
            self._handles.append(group[0].all_gather_coalesced(group))

    def _before(self, *_call: Any) -> None:
        self.start()
        while self._handles:
            self._handles.pop(0).wait()
        if self.following:
            self.following.start()

    def _after(self, *_call: Any) -> None:
        while self._gathered:
            self._gathered.pop().partition()


def gather_around_calls(model: nn.Module, units: Iterable[nn.Module], blocks: Mapping[str, nn.Module]) -> None:
    """Have each module's weights gathered while it is called. A module among `units` is gathered with its children."""
    units = set(units)
    inside = {inner for unit in units for inner in unit.modules()} - units
    hooks = {}
    for module in model.modules():
        if module not in inside and (own := list(filter(is_zero_param, module.parameters(recurse=module in units)))):
            hooks[module] = _Gathering(module, own)
    for (name, block), (next_name, next_block) in pairwise(blocks.items()):
        if block in hooks and name.rpartition(".")[0] == next_name.rpartition(".")[0]:
            hooks[block].following = hooks.get(next_block)
