"""Marks the steps and writes the report. The last step is traced for the roofline, and earlier ones time the host."""

import functools
import json
import os
import sys
import time
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn

from benchmarks.nullgpu import counters
from benchmarks.nullgpu.cards import CARDS

if TYPE_CHECKING:
    from benchmarks.nullgpu.tracer import Tracer

_COUNTS = ["kernel_launches", "gemm_calls", "triton_launches", "graph_replays", "graph_kernels", "memsets"]
_COUNTS += ["host_syncs", "device_allocations", "pinned_allocations"]
_COPIES = ("h2d_pinned", "h2d_pageable", "d2h_pinned", "d2h_pageable", "d2d")
_COLLECTIVES = ("all_gather", "reduce_scatter", "all_reduce", "reduce", "broadcast", "all_to_all", "send", "recv")
_exit_now = os._exit


@dataclass(frozen=True)
class Step:
    """The counts, the host time and the peak memory of one optimizer step."""

    counts: Counter[str]
    host_cpu_ms: float
    allocated_bytes: int
    reserved_bytes: int


class Recorder:
    """The record of a script's steps, which ends the script once it has enough of them."""

    def __init__(self) -> None:
        self.follows_engine = True
        """A script that reads the counters itself turns this off, and then no step ends."""
        self.tracer: Tracer | None = None
        self._outer_tracers: list[Tracer | None] = []
        self._card = os.environ["NULLGPU_CARD"]
        self._wanted = int(os.environ["NULLGPU_STEPS"])
        self._ranks = int(os.environ["NULLGPU_GPUS"])
        self._steps: list[Step] = []
        self._pid = os.getpid()
        self._began = time.process_time()

    @property
    def step(self) -> int:
        """The number of the step that is under way, from 1."""
        return len(self._steps) + 1

    def end_step(self) -> None:
        """Record the step that has just ended. Start tracing before the last one, and exit after it."""
        self._steps.append(self._measure())
        if len(self._steps) == self._wanted:
            self.exit(0)
        if len(self._steps) == self._wanted - 1:
            self.start_tracing()
        self._began = time.process_time()

    def start_tracing(self) -> "Tracer":
        """Start a new tracer and return it. One that is already running is paused."""
        from benchmarks.nullgpu.tracer import Tracer

        self._outer_tracers.append(self.tracer)
        if self.tracer:
            self.tracer.is_paused = True
        self.tracer = Tracer(CARDS[self._card])
        self.tracer.__enter__()
        return self.tracer

    def stop_tracing(self) -> None:
        """Stop the current tracer, and resume the one that it paused."""
        assert self.tracer
        self.tracer.__exit__(None, None, None)
        self.tracer = self._outer_tracers.pop()
        if self.tracer:
            self.tracer.is_paused = False

    def exit(self, status: int) -> NoReturn:
        """End the process at once, after writing the report if the script succeeded."""
        # A forked worker leaves this way too.
        if status == 0 and os.getpid() == self._pid:
            self.write_report()
            for stream in (sys.stdout, sys.stderr):
                with suppress(OSError, ValueError):
                    stream.flush()
        _exit_now(status)

    def write_report(self) -> None:
        """Write the report as JSON: for the last step, or for the whole run if the script ended early."""
        report = {"card": self._card, "memory_bytes": int(os.environ["NULLGPU_BYTES"]), "ranks": self._ranks}
        report |= self._last_step() if len(self._steps) == self._wanted else self._totals()
        Path(os.environ["NULLGPU_REPORT"]).write_text(json.dumps(report))

    def _measure(self) -> Step:
        host_cpu_ms = round((time.process_time() - self._began) * 1e3, 1)
        allocated = reserved = 0
        if (torch := sys.modules.get("torch")) and torch.cuda.is_initialized():
            allocated, reserved = torch.cuda.max_memory_allocated(), torch.cuda.max_memory_reserved()
            torch.cuda.reset_peak_memory_stats()
        return Step(counters.take(), host_cpu_ms, allocated, reserved)

    def _last_step(self) -> dict[str, Any]:
        assert self.tracer
        last, timed = self._steps[-1], self._steps[1:-1]
        # Other work on the machine only ever adds to a step's time.
        step = Step(last.counts, min(each.host_cpu_ms for each in timed), last.allocated_bytes, last.reserved_bytes)
        model = self.tracer.summary(last.counts, self._ranks)
        return _describe("last_step", step, self._steps, model, sorted(self.tracer.notes))

    def _totals(self) -> dict[str, Any]:
        steps = [*self._steps, self._measure()]
        total = Step(
            sum((step.counts for step in steps), Counter()),
            round(sum(step.host_cpu_ms for step in steps), 1),
            max(step.allocated_bytes for step in steps),
            max(step.reserved_bytes for step in steps),
        )
        note = f"The script ended after {len(self._steps)} of {self._wanted} steps: these are totals, with no roofline."
        return _describe("whole_run", total, steps, None, [note])


def _describe(scope: str, step: Step, steps: list[Step], model: Any, notes: list[str]) -> dict[str, Any]:
    def traffic(group: str, kinds: tuple[str, ...]) -> dict[str, dict[str, int]]:
        return {kind: {unit: step.counts[f"{group}.{kind}.{unit}"] for unit in ("calls", "bytes")} for kind in kinds}

    if invalid := sum(each.counts["invalid_launches"] for each in steps):
        notes = [*notes, f"{invalid} launches had a grid that a GPU would refuse."]
    return {
        "scope": scope,
        **{name: step.counts[name] for name in _COUNTS},
        "copies": traffic("copies", _COPIES),
        "nccl": traffic("nccl", _COLLECTIVES),
        "peak_allocated_bytes": step.allocated_bytes,
        "peak_reserved_bytes": step.reserved_bytes,
        "run_peak_allocated_bytes": max(each.allocated_bytes for each in steps),
        "peak_pinned_bytes": counters.pinned_peak(),
        "host_cpu_ms": step.host_cpu_ms,
        "steps": [
            {
                "kernel_launches": each.counts["kernel_launches"],
                "host_syncs": each.counts["host_syncs"],
                "peak_allocated_bytes": each.allocated_bytes,
                "host_cpu_ms": each.host_cpu_ms,
            }
            for each in steps
        ],
        "notes": notes,
        "model": model,
    }


@functools.cache
def recorder() -> Recorder:
    """Return this process's one `Recorder`."""
    return Recorder()
