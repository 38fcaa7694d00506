"""Starts the ranks of one machine, with the arguments and the environment that the `deepspeed` command gives them.

That command imports torch twice before a rank starts, drops SIGTERM, dies of SIGUSR1, and kills a rank that takes more
than 30 seconds to save. This launcher forwards signals and waits. A job on several machines still uses `deepspeed`.
"""

import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import NoReturn

from finetune.distributed.hardware import visible_gpus
from finetune.distributed.signals import STOP_SIGNALS, handling
from finetune.errors import EXIT_UNFINISHED, FinetuneError, UserError
from finetune.storage.text import read_text

_POLL_SECONDS = 0.05
# After one rank has failed, the others get this long to print the reason.
_GRACE_SECONDS = 3.0
# glibc's per-thread cache of small blocks fragments the heap. It can be switched off only before a process starts.
_ON_THE_CPU = {"GLIBC_TUNABLES": "glibc.malloc.tcache_count=0"}
_OOM_HINT = " Linux sends that signal when the host runs out of memory. `finetune plan` shows how much the run needs."


def choose_ranks(requested: int | None) -> int:
    """Return the number of ranks to start. The default is one for each visible GPU, or one on the CPU."""
    gpus = visible_gpus()
    if requested and 0 < gpus < requested:
        raise UserError(f"--ranks is {requested}, but torch sees only {gpus} GPUs, and each rank needs one. Lower it.")
    return requested or gpus or 1


def launch(script: Path, arguments: Sequence[str], ranks: int, logs: Path) -> int:
    """Run `script` on each rank, and return the job's exit status."""
    processes: list[subprocess.Popen[bytes]] = []
    received: list[int] = []
    defaults = {} if visible_gpus() else _ON_THE_CPU

    def forward(number: int, _frame: object) -> None:
        impatient = number == signal.SIGINT and number in received
        received.append(number)
        for process in processes:
            process.send_signal(signal.SIGKILL if impatient else number)
        if number == signal.SIGINT and not impatient:
            with suppress(OSError):
                os.write(2, b"\nStopping once the current step is saved. Press Ctrl-C again to stop without saving.\n")

    with handling(STOP_SIGNALS, forward):
        try:
            for rank, variables in enumerate(rank_environments(ranks)):
                command = [sys.executable, "-u", str(script), f"--local_rank={rank}", *arguments]
                processes.append(subprocess.Popen(command, env=defaults | os.environ | variables))
            statuses = _wait(processes)
        finally:
            for process in processes:
                process.kill()
                process.wait()
    return _job_status(statuses, bool(received), logs)


def free_port() -> int:
    """Return an unused TCP port, which Linux will give to nobody else for a minute.

    Rank 0 listens on the port only after its imports, and until then another job could be given it. So the port is left
    in TIME_WAIT, by a connection that its own side closes first. A server that asks for it by number with SO_REUSEADDR,
    as torch's store does, still gets it.
    """
    with socket.create_server(("127.0.0.1", 0)) as server, socket.create_connection(server.getsockname()):
        server.accept()[0].close()
        return server.getsockname()[1]


def rank_environments(ranks: int) -> list[dict[str, str]]:
    """Return, for each rank of a job on one machine, the environment variables that `torch.distributed` reads."""
    job = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
    job |= {"WORLD_SIZE": str(ranks), "LOCAL_SIZE": str(ranks)}
    return [job | {"RANK": str(rank), "LOCAL_RANK": str(rank)} for rank in range(ranks)]


def _wait(processes: list[subprocess.Popen[bytes]]) -> list[int | None]:
    """Wait for the ranks, and return their exit statuses. None marks one that kept running after another failed."""
    deadline = float("inf")
    while None in (statuses := [process.poll() for process in processes]) and time.monotonic() < deadline:
        if any(statuses):
            deadline = min(deadline, time.monotonic() + _GRACE_SECONDS)
        time.sleep(_POLL_SECONDS)
    return statuses


def _job_status(statuses: list[int | None], signalled: bool, logs: Path) -> int:
    """Combine the ranks' exit statuses into the job's, or raise an error that names a rank that was killed."""
    for deliberate in (UserError.exit_status, EXIT_UNFINISHED):
        if deliberate in statuses:
            return deliberate
    for rank, status in enumerate(statuses):
        if status and status < 0:
            if signalled or -status in STOP_SIGNALS:
                return EXIT_UNFINISHED
            hint = _OOM_HINT if status == -signal.SIGKILL else ""
            raise FinetuneError(
                f"Rank {rank} was ended by {signal.Signals(-status).name}.{hint} Its log is in {logs}. "
                "Repeat the command to continue from the last checkpoint."
            )
    return max(status or 0 for status in statuses)


def exec_deepspeed(script: Path, arguments: Sequence[str], hostfile: Path) -> NoReturn:
    """Replace this process with `deepspeed --hostfile`, which starts ranks on several machines.

    The `HF_` and `FINETUNE_` variables are passed on to all of them. The user's own `.deepspeed_env` files still apply.
    """
    if not hostfile.is_file():
        # DeepSpeed would silently run on this machine alone.
        raise UserError(
            f"--hostfile: there is no file {hostfile}. It needs a line like `node1 slots=4` for each machine."
        )
    # The token is left out, because DeepSpeed logs each variable and shows it in the process list of every machine.
    names = [name for name in os.environ if name.startswith(("HF_", "FINETUNE_")) and name != "HF_TOKEN"]
    lines = [f"{name}={os.environ[name]}" for name in names]
    for folder in (Path.home(), Path()):
        if (own := folder / os.environ.get("DS_ENV_FILE", ".deepspeed_env")).is_file():
            lines += [line for line in read_text(own).splitlines() if "=" in line]
    command = [sys.executable, "-m", "deepspeed.launcher.runner", f"--hostfile={hostfile}", str(script), *arguments]
    # DeepSpeed inherits this unnamed file, so nothing is left on disk afterwards.
    with tempfile.TemporaryFile(buffering=0) as file:
        file.write(os.fsencode("".join(f"{line}\n" for line in lines)))
        os.set_inheritable(file.fileno(), True)
        os.execve(sys.executable, command, os.environ | {"DS_ENV_FILE": f"/proc/self/fd/{file.fileno()}"})
