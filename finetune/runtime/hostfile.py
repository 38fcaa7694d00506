"""Starting DeepSpeed's launcher on several machines, with the environment that the ranks need.

That launcher reaches the machines over ssh, and passes on only a few variables of its own choosing, and those that a
`.deepspeed_env` file lists.
"""

import os
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import NoReturn

from finetune.errors import UserError
from finetune.storage.text import read_text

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
