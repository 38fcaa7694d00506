"""This is the process that has the stub preloaded. It runs the script as `python` would."""

import os
import runpy
import sys
from pathlib import Path

from benchmarks.nullgpu import patches
from benchmarks.nullgpu.steps import recorder


def main() -> None:
    """Install the patches, run the script, and write the report."""
    patches.install()
    # A script may leave through this, past all handlers.
    os._exit = recorder().exit
    sys.argv = sys.argv[1:]
    sys.path.insert(0, str(Path(sys.argv[0]).resolve().parent))
    try:
        runpy.run_path(sys.argv[0], run_name="__main__")
    except SystemExit as request:
        if request.code:
            raise
    recorder().write_report()


if __name__ == "__main__":
    main()
