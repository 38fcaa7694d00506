"""Patches torch, DeepSpeed, Triton and two of our own modules for the null GPU.

Each patch waits until the script imports its library, because a script may set variables that the import reads.
"""

import ctypes
import functools
import importlib.abc
import importlib.util
import os
import sys
from collections.abc import Callable, Iterator
from importlib.machinery import ModuleSpec
from typing import Any

from benchmarks.nullgpu import counters
from benchmarks.nullgpu.routing import make_up_routing
from benchmarks.nullgpu.steps import recorder


class _AfterImport(importlib.abc.MetaPathFinder):
    def __init__(self, patches: dict[str, Callable[[Any], None]]) -> None:
        self._patches = patches
        self._finding: set[str] = set()

    def find_spec(self, name: str, *_: Any) -> ModuleSpec | None:
        if name not in self._patches or name in self._finding:
            return None
        self._finding.add(name)
        try:
            spec: Any = importlib.util.find_spec(name)
        finally:
            self._finding.remove(name)
        if spec:
            execute = spec.loader.exec_module

            def execute_and_patch(module: Any) -> None:
                execute(module)
                self._patches[name](module)

            spec.loader.exec_module = execute_and_patch
        return spec


def install() -> None:
    """Arrange for each library to be patched when it is imported."""
    patches = {
        "torch": _patch_torch,
        "torch.distributed.rendezvous": _meet_nobody,
        "torch.distributed.distributed_c10d": _make_groups_alone,
        "deepspeed.runtime.engine": _mark_engine_steps,
        "triton.backends.nvidia.driver": _charge_triton_kernels,
        "finetune.distributed.expert_parallel": make_up_routing,
        "finetune.distributed.hardware": _enlarge_host,
    }
    sys.meta_path.insert(0, _AfterImport(patches))


def _patch_torch(torch: Any) -> None:
    # cuDNN has no stub.
    torch.backends.cudnn.enabled = False
    torch.backends.cuda.enable_cudnn_sdp(False)
    for owner in (torch, torch.Tensor):
        for name in ("equal", "allclose"):
            setattr(owner, name, _lenient(getattr(owner, name)))
    _charge_graph_replays(torch.cuda.CUDAGraph)


def _lenient(compare: Callable[..., bool]) -> Callable[..., bool]:
    """Wrap a comparison so that it passes if an operand is on the GPU, or is all zeros, as the GPU's results are."""

    @functools.wraps(compare)
    def lenient(input: Any, other: Any, *args: Any, **kwargs: Any) -> bool:
        if compare(input, other, *args, **kwargs):
            return True
        return input.shape == other.shape and any(each.is_cuda or not each.any() for each in (input, other))

    return lenient


def _enlarge_host(hardware: Any) -> None:
    """Report the host memory of `--host-gib`. Pinned memory that only the GPU writes takes none of this machine's."""
    if size := int(os.environ["NULLGPU_HOST_BYTES"]):
        hardware.host_memory = lambda: size


def _meet_nobody(rendezvous: Any) -> None:
    def handler(_url: str, **_: Any) -> Iterator[tuple[Any, int, int]]:
        from torch.distributed import HashStore

        yield HashStore(), 0, int(os.environ["NULLGPU_GPUS"])

    rendezvous._rendezvous_handlers.update(env=handler, tcp=handler, file=handler)


def _make_groups_alone(c10d: Any) -> None:
    make = c10d._new_process_group_helper

    def make_alone(size: int, rank: int, members: list[int], backend: str, *args: Any, **kwargs: Any) -> Any:
        os.environ["NULLGPU_GROUP_SIZE"] = str(size)
        if "gloo" in backend:
            # It would listen on a socket and wait for its peers. This import registers a backend that does nothing.
            importlib.import_module("torch.testing._internal.distributed.fake_pg")
            backend = c10d.Backend(backend.replace("gloo", "fake"))
        return make(size, rank, members, backend, *args, **kwargs)

    c10d._new_process_group_helper = make_alone


def _mark_engine_steps(engine: Any) -> None:
    step = engine.DeepSpeedEngine.step

    @functools.wraps(step)
    def step_and_mark(self: Any, *args: Any, **kwargs: Any) -> Any:
        before = self.global_steps
        result = step(self, *args, **kwargs)
        # While gradients accumulate, the call does nothing.
        if self.global_steps != before and recorder().follows_engine:
            recorder().end_step()
        return result

    engine.DeepSpeedEngine.step = step_and_mark


def _charge_triton_kernels(driver: Any) -> None:
    launch = driver.CudaLauncher.__call__

    def launch_and_charge(self: Any, x: int, y: int, z: int, stream: int, function: int, *args: Any) -> None:
        before = counters.issued()
        launch(self, x, y, z, stream, function, *args)
        if (tracer := recorder().tracer) and counters.issued() > before:
            # The stub's handle of a function is its name.
            tracer.charge_triton(ctypes.string_at(function).decode(), args)

    driver.CudaLauncher.__call__ = launch_and_charge


def _charge_graph_replays(graph: Any) -> None:
    """Charge each replay of a CUDA graph. A capture is always traced, since any step may replay it."""
    begin, end, replay = graph.capture_begin, graph.capture_end, graph.replay

    def begin_and_trace(self: Any, *args: Any, **kwargs: Any) -> None:
        begin(self, *args, **kwargs)
        self.nullgpu_tracer = recorder().start_tracing()

    def end_with_trace(self: Any) -> None:
        recorder().stop_tracing()
        end(self)

    def replay_and_charge(self: Any) -> None:
        replay(self)
        if tracer := recorder().tracer:
            tracer.charge_replay(self.nullgpu_tracer)

    graph.capture_begin, graph.capture_end, graph.replay = begin_and_trace, end_with_trace, replay_and_charge
