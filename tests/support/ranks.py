"""Real ranks in real processes, started in a second instead of twenty.

Each is forked from a server that has done the imports, and then runs what `finetune/train.py` runs.
"""

import multiprocessing
import os
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

from finetune.distributed.launcher import rank_environments

CONTEXT = multiprocessing.get_context("forkserver")
CONTEXT.set_forkserver_preload(["tests.support.preload"])
TIMEOUT = 600


def _rank(arguments, environment, directory, output, prepare):
    from finetune.cli.rank import main

    os.environ.update(environment)
    os.chdir(directory)
    descriptor = os.open(output, os.O_WRONLY | os.O_APPEND)
    os.dup2(descriptor, 1)
    os.dup2(descriptor, 2)
    if prepare:
        prepare()
    sys.argv = ["train.py", *arguments]
    main()


@dataclass
class Ended:
    statuses: list
    output: str


class Ranks:
    """`prepare` is a picklable function that each rank calls first."""

    def __init__(self, arguments, count, prepare=None, env=None):
        self._output = tempfile.NamedTemporaryFile()  # noqa: SIM115
        self.processes = [
            CONTEXT.Process(
                target=_rank,
                args=(list(map(str, arguments)), place | (env or {}), Path.cwd(), self._output.name, prepare),
            )
            for place in rank_environments(count)
        ]
        for process in self.processes:
            process.start()

    def running(self):
        return any(process.is_alive() for process in self.processes)

    def wait(self, timeout=TIMEOUT):
        """No launcher steps in: after one rank's failure, the others must end by themselves."""
        deadline = time.monotonic() + timeout
        for process in self.processes:
            process.join(max(deadline - time.monotonic(), 0))
        hung = self.running()
        self.kill()
        with self._output:
            output = Path(self._output.name).read_text()
        assert not hung, f"the ranks were still running after {timeout} seconds:\n{output}"
        return Ended([process.exitcode for process in self.processes], output)

    def kill(self):
        for process in self.processes:
            process.kill()
        for process in self.processes:
            process.join()
