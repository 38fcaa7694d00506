"""Traces a step, and charges each operator the time that the roofline model gives it."""

import functools
from collections import Counter, defaultdict
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from benchmarks.nullgpu import cards, counters
from benchmarks.nullgpu.cards import Card
from benchmarks.nullgpu.roofline import Cost, on_card, operator_cost, triton_cost

_CUDA = torch._C.DispatchKeySet(torch._C.DispatchKey.CUDA)
_PCIE = ("h2d_pinned", "h2d_pageable", "d2h_pinned", "d2h_pageable")
# How often a ring sends the other ranks' share of the message. Receiving goes on at the same time.
_ROUNDS = {"all_gather": 1, "reduce_scatter": 1, "all_reduce": 2, "all_to_all": 1, "send": 1}
_ROUNDS |= {"broadcast": 1, "reduce": 1}


class Tracer(TorchDispatchMode):
    """A dispatch mode that adds up the launches, bytes, FLOPs and modelled time of each operator."""

    supports_higher_order_operators = True

    def __init__(self, card: Card) -> None:
        super().__init__()
        self.is_paused = False
        self.notes: set[str] = set()
        self._card = card
        self._rows: dict[tuple[str, str], Counter[str]] = defaultdict(Counter)
        self._charged = 0

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        """Return True, because torch.compile would otherwise run its functions uncompiled."""
        return True

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if self.is_paused or not isinstance(func, torch._ops.OpOverload):
            return func(*args, **kwargs)
        before = counters.issued() - self._charged
        if _calls_other_operators(func) and on_card([args, kwargs]):
            with self:
                result = func.redispatch(_CUDA, *args, **kwargs)
        else:
            result = func(*args, **kwargs)
        # What the operators and Triton kernels within it launched has been charged to them.
        launches = counters.issued() - self._charged - before
        loops_over_groups = func is torch.ops.aten._grouped_mm.default and args[0].is_cuda and not launches
        if loops_over_groups:
            self.notes.add("grouped_mm loops over groups that read as empty: its work is charged, but no launches.")
        if launches or loops_over_groups:
            name = str(func.overloadpacket).removeprefix("aten.")
            self._charge(name, launches, operator_cost(self._card, func, args, kwargs, result))
        return result

    def charge_triton(self, name: str, args: tuple[Any, ...]) -> None:
        """Charge one launch of a Triton kernel."""
        self._charge(name, 1, triton_cost(self._card, args))

    def charge_replay(self, capture: "Tracer") -> None:
        """Charge one replay of the CUDA graph that `capture` traced."""
        self.notes |= capture.notes
        for key, row in capture._rows.items():
            self._rows[key].update(row)

    def _charge(self, name: str, launches: int, cost: Cost) -> None:
        self._charged += launches
        ms = (cost.seconds + launches * cards.LAUNCH_SECONDS) * 1e3
        self._rows[cost.kind, name].update({"launches": launches, "bytes": cost.bytes, "flops": cost.flops, "ms": ms})
        if cost.note:
            self.notes.add(cost.note)

    def summary(self, counts: Counter[str], ranks: int) -> dict[str, Any]:
        """Return the modelled costs, in total and by operator. Call this once, with the counts of the traced step."""
        issued = sum(counts[name] for name in ("kernel_launches", "graph_kernels", "memsets", "copies.d2d.calls"))
        if (unseen := issued - sum(row["launches"] for row in self._rows.values())) > 0:
            self._charge("untraced", unseen, Cost("untraced", 0, 0, 0))
            self.notes.add(f"{unseen} launches came from other threads or bypassed torch: only launching was charged.")
        for name in _PCIE:
            if calls := counts[f"copies.{name}.calls"]:
                moved = counts[f"copies.{name}.bytes"]
                rate = self._card.pinned_gb_s if name.endswith("pinned") else self._card.pageable_gb_s
                self._charge(name, calls, Cost("pcie", moved, 0, moved / (rate * 1e9)))
        by_kind: dict[str, Counter[str]] = defaultdict(Counter)
        for (kind, _), row in self._rows.items():
            by_kind[kind].update(row)
        return {
            "device_ms": round(sum(row["ms"] for row in by_kind.values()), 3),
            "nccl_ms": round(self._nccl_seconds(counts, ranks) * 1e3, 3),
            "flops": sum(row["flops"] for row in by_kind.values()),
            "by_kind": _ranked(by_kind),
            "by_op": _ranked({f"{kind}/{name}": row for (kind, name), row in self._rows.items()}),
            "assumptions": self._card._asdict() | {"launch_us": cards.LAUNCH_SECONDS * 1e6},
        }

    def _nccl_seconds(self, counts: Counter[str], ranks: int) -> float:
        if ranks == 1:
            return 0
        calls = sum(counts[f"nccl.{kind}.calls"] for kind in _ROUNDS)
        sent = sum(counts[f"nccl.{kind}.bytes"] * rounds for kind, rounds in _ROUNDS.items()) * (ranks - 1) / ranks
        return calls * cards.COLLECTIVE_SECONDS + sent / (self._card.link_gb_s * 1e9)


@functools.cache
def _calls_other_operators(operator: Any) -> bool:
    """Tell whether this is a library's operator, or a composite such as `linear` that inference mode leaves whole."""
    if operator.namespace in ("c10d", "prim", "profiler"):
        return False
    has_kernel = functools.partial(torch._C._dispatch_has_kernel_for_dispatch_key, operator.name())
    return operator.namespace != "aten" or (has_kernel("CompositeImplicitAutograd") and not has_kernel("CUDA"))


def _ranked(rows: dict[str, Counter[str]]) -> dict[str, dict[str, float]]:
    ordered = sorted(rows.items(), key=lambda item: -item[1]["ms"])
    return {name: dict(row) | {"ms": round(row["ms"], 3)} for name, row in ordered}
