"""Runs a training rank that also reports the peak of the bytes that torch allocated for tensors."""

import ctypes
import os
import subprocess
import sys
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from benchmarks.watch import finish, our_arguments, run_ranks
from finetune.cli.rank import run_rank


def measure(settings: Mapping[str, Any], ranks: int) -> int:
    """Train with these settings, and return the highest peak of any rank, in bytes."""
    with tempfile.TemporaryDirectory() as folder:
        source, library = Path(__file__).with_suffix(".cpp"), Path(folder, "counter.so")
        subprocess.run([os.environ.get("CXX", "c++"), "-O2", "-shared", "-fPIC", source, "-o", library], check=True)
        return max(run_ranks(__name__, [library, *our_arguments(settings)], ranks))


if __name__ == "__main__":
    # Loaded before torch, so that its symbols win.
    counter = ctypes.CDLL(sys.argv[1], ctypes.RTLD_GLOBAL)
    counter.peak_bytes.restype = ctypes.c_long
    run_rank(sys.argv[2:])
    if not counter.peak_bytes():
        raise SystemExit("this build of torch does not let its allocator be replaced")
    finish(counter.peak_bytes())
