"""This rank's share of the fp32 weights and AdamW moments, as flat ranges of named tensors.

Stage 3 cuts every tensor into equal slices, and stage 2 cuts one long buffer. Both keep a rank's share in flat
groups, so both are described here by where each range lies in its group.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from finetune.distributed.zero.flat import FlatAdapters
from finetune.distributed.zero.optimizer import replay_bias_correction, start_state
from finetune.distributed.zero.slices import KINDS, WEIGHT, TensorRange, local_range
from finetune.errors import FinetuneError

_CHECKED_ELEMENTS = 256
StateReader = Callable[[TensorRange, str], torch.Tensor]


@dataclass(frozen=True)
class _FlatGroup:
    flat: torch.Tensor
    optimizer: Any
    offsets: dict[TensorRange, int]
    swap_index: int | None = None
    """The group's number, when it rests on NVMe."""

    def view(self, part: TensorRange, kind: str) -> torch.Tensor:
        whole = self.flat if kind == WEIGHT else self.optimizer.state[self.flat][kind]
        return whole.data.narrow(0, self.offsets[part], part.stop - part.start)


class OptimizerShard:
    def __init__(
        self, zero_optimizer: Any, stage: int, trained: Mapping[str, nn.Parameter], adapters: FlatAdapters | None
    ) -> None:
        self._zero = zero_optimizer
        names = {id(parameter): name for name, parameter in trained.items()}
        groups = _stage3_groups(self._zero, names, adapters) if stage == 3 else _stage2_groups(self._zero, names)
        self._groups = list(groups)

    @property
    def ranges(self) -> list[TensorRange]:
        return [part for group in self._groups for part in group.offsets]

    def tensors(self) -> Iterator[torch.Tensor]:
        """Each of `KINDS` for each of `ranges`, in that order. A tensor is valid until the next is asked for."""
        for group in self._groups:
            with self._resident(group, changes=False):
                has_moments = bool(group.optimizer.state.get(group.flat))
                for part in group.offsets:
                    for kind in KINDS:
                        exists = has_moments or kind == WEIGHT
                        yield group.view(part, kind) if exists else torch.zeros(part.stop - part.start)

    def load(self, read: StateReader, updates: int) -> None:
        """Set the fp32 weights and the moments. The model's own weights must already hold the same values."""
        for group in self._groups:
            with self._resident(group, changes=True):
                start_state(group.optimizer, group.flat, updates)
                for part in group.offsets:
                    self._check_place(group, part, read)
                    for kind in KINDS:
                        group.view(part, kind).copy_(read(part, kind))
        replay_bias_correction(self._zero.optimizer, updates)

    def _check_place(self, group: _FlatGroup, part: TensorRange, read: StateReader) -> None:
        """DeepSpeed's copy must be where we think. An option that reorders it would scramble the model silently."""
        count = min(part.stop - part.start, _CHECKED_ELEMENTS)
        ours = read(TensorRange(part.name, part.start, part.start + count), WEIGHT).to(self._zero.dtype)
        theirs = group.view(part, WEIGHT)[:count].to("cpu", self._zero.dtype)
        if not torch.allclose(ours, theirs, rtol=0, atol=0, equal_nan=True):
            raise FinetuneError(
                f"DeepSpeed keeps {part.name} in a layout that we cannot save. An option under zero_optimization in "
                "your DeepSpeed file must have changed it: start from a shipped file."
            )

    @contextmanager
    def _resident(self, group: _FlatGroup, *, changes: bool) -> Iterator[None]:
        if group.swap_index is None:
            yield
            return
        self._zero._optimizer_states_and_gradient_swap_in(group.swap_index)
        yield
        if changes:
            self._zero._optimizer_states_and_gradient_swap_out(group.swap_index)
        else:
            self._zero._release_swap_buffers(group.swap_index)


def _stage3_groups(zero: Any, names: Mapping[int, str], adapters: FlatAdapters | None) -> Iterator[_FlatGroup]:
    for index, members in enumerate(zero.fp16_groups):
        offsets: dict[TensorRange, int] = {}
        offset = 0
        for parameter in members:
            start, stop = local_range(parameter)
            if adapters and parameter is adapters.flat:
                offsets |= {part: offset + place for part, place in adapters.parts(start, stop)}
            elif stop > start:
                offsets[TensorRange(names[id(parameter)], start, stop)] = offset
            offset += parameter.partition_numel()
        swap_index = index if zero._swappable_optimizer_subgroup(index) else None
        yield _FlatGroup(
            zero.fp32_partitioned_groups_flat[index], zero._sub_group_optimizer(index), offsets, swap_index
        )


def _stage2_groups(zero: Any, names: Mapping[int, str]) -> Iterator[_FlatGroup]:
    for flat, members in zip(zero.single_partition_of_fp32_groups, zero.bit16_groups, strict=True):
        offsets = {}
        for parameter in members:
            if mapping := parameter._hp_mapping:
                own = mapping.lp_fragment_address
                offsets[TensorRange(names[id(parameter)], own.start, own.start + own.numel)] = (
                    mapping.hp_fragment_address.start
                )
        yield _FlatGroup(flat, zero.optimizer, offsets)
