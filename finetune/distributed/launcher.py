"""Starting the ranks of one machine, with the arguments and environment that the `deepspeed` command gives them.

That command imports torch twice before a rank starts, drops SIGTERM, dies of SIGUSR1 and kills a rank that takes
more than 30 seconds to save. This launcher passes signals on and waits.
"""

import os
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from types import FrameType
from typing import NoReturn

from finetune.distributed.hardware import visible_gpus
from finetune.distributed.signals import STOP_SIGNALS
from finetune.errors import EXIT_UNFINISHED, FinetuneError, UserError
from finetune.storage.text import read_text

_POLL_SECONDS = 0.05
# After one rank has failed, the others get this long to print the reason.
_GRACE_SECONDS = 3.0
# The small blocks that glibc caches for each thread keep the holes between tensors apart. It reads this at the start.
_ON_THE_CPU = {"GLIBC_TUNABLES": "glibc.malloc.tcache_count=0"}


def choose_ranks(requested: int | None) -> int:
    """One rank for each visible GPU, or one on the CPU."""
    gpus = visible_gpus()
    if requested and 0 < gpus < requested:
        raise UserError(f"--ranks is {requested}, but only {gpus} GPUs are visible. Each rank needs its own.")
    return requested or gpus or 1


def launch(script: Path, arguments: Sequence[str], ranks: int, logs: Path) -> int:
    """Run `script` on each rank, and return the job's exit status."""
    processes: list[subprocess.Popen[bytes]] = []
    received: list[int] = []
    defaults = {} if visible_gpus() else _ON_THE_CPU

    def forward(number: int, _frame: FrameType | None) -> None:
        impatient = number == signal.SIGINT and number in received
        received.append(number)
        for process in processes:
            process.send_signal(signal.SIGKILL if impatient else number)
        if number == signal.SIGINT and not impatient:
            with suppress(OSError):
                os.write(2, b"\nStopping once the current step is saved. Ctrl-C again stops now, without saving.\n")

    is_main = threading.current_thread() is threading.main_thread()
    previous = {number: signal.signal(number, forward) for number in STOP_SIGNALS if is_main}
    try:
        for rank, place in enumerate(rank_environments(ranks)):
            command = [sys.executable, "-u", str(script), f"--local_rank={rank}", *arguments]
            processes.append(subprocess.Popen(command, env=defaults | os.environ | place))
        statuses = _wait(processes)
    finally:
        for process in processes:
            process.kill()
            process.wait()
        for number, handler in previous.items():
            signal.signal(number, handler)
    return _job_status(statuses, bool(received), logs)


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def rank_environments(ranks: int) -> list[dict[str, str]]:
    """The variables that tell each rank of a one-machine job its place."""
    job = {
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(free_port()),
        "WORLD_SIZE": str(ranks),
        "LOCAL_SIZE": str(ranks),
    }
    return [job | {"RANK": str(rank), "LOCAL_RANK": str(rank)} for rank in range(ranks)]


def _wait(processes: list[subprocess.Popen[bytes]]) -> list[int | None]:
    """Each rank's status. None is a rank that was still running a while after another had failed."""
    deadline = float("inf")
    while None in (statuses := [process.poll() for process in processes]) and time.monotonic() < deadline:
        if any(statuses):
            deadline = min(deadline, time.monotonic() + _GRACE_SECONDS)
        time.sleep(_POLL_SECONDS)
    return statuses


def _job_status(statuses: list[int | None], signalled: bool, logs: Path) -> int:
    if UserError.exit_status in statuses:
        return UserError.exit_status
    if EXIT_UNFINISHED in statuses:
        return EXIT_UNFINISHED
    for rank, status in enumerate(statuses):
        if status and status < 0:
            if signalled or -status in STOP_SIGNALS:
                return EXIT_UNFINISHED
            hint = " The kernel does that when the host runs out of memory: see `finetune plan`."
            raise FinetuneError(
                f"Rank {rank} was ended by {signal.Signals(-status).name}.{hint * (status == -signal.SIGKILL)} "
                f"Its log is in {logs}. "
                "Repeat the command to continue from the last checkpoint."
            )
    return max(status or 0 for status in statuses)


_PASSED_ON = ("HF_", "FINETUNE_")
# The launcher logs each variable, and shows it in the process list of every machine.
_SECRET = "HF_TOKEN"


def exec_deepspeed(script: Path, arguments: Sequence[str], hostfile: Path) -> NoReturn:
    """Replace this process with `deepspeed --hostfile`. The user's own `.deepspeed_env` files still apply."""
    if not hostfile.is_file():
        # DeepSpeed would go on, on this machine alone.
        raise UserError(
            f"--hostfile: there is no file {hostfile}. It needs a line like `node1 slots=4` for each machine."
        )
    lines = [f"{name}={value}" for name, value in os.environ.items() if name.startswith(_PASSED_ON) and name != _SECRET]
    for folder in (Path.home(), Path()):
        if (own := folder / os.environ.get("DS_ENV_FILE", ".deepspeed_env")).is_file():
            lines += [line for line in read_text(own).splitlines() if "=" in line]
    command = [sys.executable, "-m", "deepspeed.launcher.runner", f"--hostfile={hostfile}", str(script), *arguments]
    # A file without a name, which the launcher inherits, leaves nothing behind.
    with tempfile.TemporaryFile(buffering=0) as file:
        file.write(os.fsencode("".join(f"{line}\n" for line in lines)))
        os.set_inheritable(file.fileno(), True)
        os.execve(sys.executable, command, os.environ | {"DS_ENV_FILE": f"/proc/self/fd/{file.fileno()}"})
