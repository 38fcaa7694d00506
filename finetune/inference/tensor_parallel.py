"""Tensor parallelism for inference. The caller is rank 0, and worker processes repeat its calls on their own shards."""

import multiprocessing
import os
import pickle
import signal
import tempfile
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from dataclasses import replace
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from finetune.distributed.signals import end_with_parent, ending_with, on_ctrl_c
from finetune.errors import FinetuneError
from finetune.inference.shard import Shard
from finetune.inference.source import ModelSource
from finetune.models.build import Placement
from finetune.models.spec import ModelSpec

CONTEXT: Any = multiprocessing.get_context("spawn")
_ENDING_SECONDS = 2
_LEAVING_SECONDS = 10
_KILLED = "It was killed, which Linux's OOM killer does when the host runs out of memory."
_FAILED = 'Its error is printed above. Ranks import your script again, so that needs `if __name__ == "__main__":`.'


class Workers:
    """The processes of the ranks after the first."""

    def __init__(self, source: ModelSource, placement: Placement) -> None:
        """Start them. They begin to load at once, while the caller loads its own shard."""
        if dist.is_initialized():
            raise FinetuneError("This process is already in a process group. Close the other tensor-parallel model.")
        self._stack, self._pipes, self._processes = ExitStack(), [], []
        self._rendezvous = Path(self._stack.enter_context(tempfile.TemporaryDirectory()), "rendezvous")
        self._on_gpu = placement.device.type == "cuda"
        self._has_joined = self._are_in_step = False
        threads = torch.get_num_threads()
        self._stack.callback(torch.set_num_threads, threads)
        torch.set_num_threads(max(threads // placement.tensor_parallel_size, 1))
        for rank in range(1, placement.tensor_parallel_size):
            device = torch.device("cuda", rank) if self._on_gpu else placement.device
            ours, theirs = CONTEXT.Pipe()
            own = replace(placement, tensor_parallel_rank=rank, device=device, feature_cache_gib=0)
            job = (theirs, source, own, self._rendezvous, torch.get_num_threads())
            self._pipes.append(ours)
            self._processes.append(CONTEXT.Process(target=_serve, args=job, daemon=True))
            # A child inherits this. Ctrl-C reaches every process of a terminal's job, and only rank 0 should act on it.
            with on_ctrl_c(signal.SIG_IGN):
                self._processes[-1].start()
            theirs.close()

    def join(self, spec: ModelSpec, placement: Placement, shard: Shard) -> list[int]:
        """Wait for the workers, and form the process group. Return the bytes of the decoder that each one holds."""
        with self._watched():
            reports = [pipe.recv() for pipe in self._pipes]
        for failure in (report for report in reports if isinstance(report, Exception)):
            raise failure
        self._send("join")
        _join(spec, placement, shard, self._rendezvous)
        self._has_joined = self._are_in_step = True
        return reports

    def call(self, shard: Shard, method: str, *arguments: Any) -> Any:
        """Call a method of `Shard` on all ranks. Ctrl-C waits for its end, or the ranks would be out of step."""
        pressed = threading.Event()
        with on_ctrl_c(lambda *_: pressed.set()):
            self._are_in_step = False
            self._send(method, *arguments)
            # gloo notices a lost rank by itself, and NCCL does not.
            with ending_with(each.pid for each in self._processes) if self._on_gpu else nullcontext(), self._watched():
                found = getattr(shard, method)(*arguments)
            self._are_in_step = True
        if pressed.is_set():
            signal.raise_signal(signal.SIGINT)
        return found

    def _send(self, *call: Any) -> None:
        # torch teaches multiprocessing's own pickler to put each tensor into shared memory.
        message = pickle.dumps(call)
        with self._watched():
            for pipe in self._pipes:
                pipe.send_bytes(message)

    @contextmanager
    def _watched(self) -> Iterator[None]:
        try:
            yield
        except (EOFError, OSError, RuntimeError) as error:
            if not (ended := wait([process.sentinel for process in self._processes], _ENDING_SECONDS)):
                raise
            lost = next(process for process in self._processes if process.sentinel in ended)
            lost.join()
            cause = _KILLED if lost.exitcode == -signal.SIGKILL else _FAILED
            raise FinetuneError(f"A tensor-parallel rank has ended. {cause}") from error

    def close(self) -> None:
        """Leave the process group, and only then end the other ranks: NCCL's teardown waits for all of them."""
        with self._stack:
            self._stack.callback(self._end_processes)
            if self._has_joined:
                self._has_joined = False
                self._leave_group()

    def _leave_group(self) -> None:
        if self._are_in_step and all(process.is_alive() for process in self._processes):
            self._send("close")
            dist.destroy_process_group()
            for process in self._processes:
                process.join(_LEAVING_SECONDS)
        elif self._on_gpu:
            # A rank is gone, or is stuck in a collective. Aborting waits for nobody.
            dist.distributed_c10d._abort_process_group()
        else:
            dist.destroy_process_group()

    def _end_processes(self) -> None:
        for process in self._processes:
            process.kill()
            process.join()


def _join(spec: ModelSpec, placement: Placement, shard: Shard, rendezvous: Path) -> None:
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.tensor import Partial, Replicate
    from torch.distributed.tensor.parallel import PrepareModuleOutput, parallelize_module

    backend, ranks = "nccl" if placement.device.type == "cuda" else "gloo", placement.tensor_parallel_size
    dist.init_process_group(backend, rendezvous.as_uri(), rank=placement.tensor_parallel_rank, world_size=ranks)
    mesh = init_device_mesh(placement.device.type, (ranks,))
    for name in placement.splitter(spec.family).summed(shard.causal_lm.model):
        summed = PrepareModuleOutput(output_layouts=Partial(), desired_output_layouts=Replicate())
        parallelize_module(shard.causal_lm.model.get_submodule(name), mesh, summed)


def _serve(pipe: Connection, source: ModelSource, placement: Placement, rendezvous: Path, threads: int) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    end_with_parent(os.getppid())
    os.dup2(2, 1)
    torch.set_num_threads(threads)
    try:
        if placement.device.type == "cuda":
            torch.cuda.set_device(placement.device)
        spec = source.open()
        shard = Shard(spec, placement)
    except (FinetuneError, RuntimeError, MemoryError) as error:
        pipe.send(error)
        return
    with suppress(EOFError, BrokenPipeError):
        pipe.send(shard.decoder_bytes)
        pipe.recv_bytes()
        _join(spec, placement, shard, rendezvous)
        while True:
            method, *arguments = pickle.loads(pipe.recv_bytes())
            if method == "close":
                dist.destroy_process_group()
                # The interpreter's own teardown would take seconds more.
                os._exit(0)
            getattr(shard, method)(*arguments)
