"""Running on the null GPU, which takes the real CUDA path and counts what it does. It computes no values."""

import json
import os
import subprocess
import sys
from collections import Counter
from dataclasses import dataclass, field

import pytest
import torch

from tests.support.runs import ROOT

needs_null_gpu = pytest.mark.skipif(
    not (torch.version.cuda or "").startswith("13."), reason="the null GPU needs the CUDA 13 build of torch"
)
HOST_COPIES = [f"copies.{way}_{kind}.calls" for way in ("h2d", "d2h") for kind in ("pinned", "pageable")]


def on_null_gpu(script, *flags, env=None):
    command = [sys.executable, "-m", "benchmarks.nullgpu", *flags, "--", *script]
    options = {"cwd": ROOT, "env": os.environ | (env or {}), "text": True, "timeout": 850}
    return subprocess.run(list(map(str, command)), stdout=subprocess.PIPE, stderr=subprocess.STDOUT, **options)


@dataclass
class Outcome:
    """Of one case. A count that never came up is 0."""

    output: str
    error: str = ""
    steps: list = field(default_factory=list)
    micro_batches: list = field(default_factory=list)
    loading: dict = field(default_factory=dict)
    generating: dict = field(default_factory=dict)
    devices: list = field(default_factory=list)
    lengths: list = field(default_factory=list)

    def __post_init__(self):
        self.steps, self.micro_batches = (list(map(Counter, each)) for each in (self.steps, self.micro_batches))


def run_cases(folder, cases, *flags, env=None):
    """All in one launch. `null_guest.py` says what a case holds."""
    given, results = folder / "cases.json", folder / "results.json"
    given.write_text(json.dumps(cases, default=str))
    ended = on_null_gpu([ROOT / "tests/support/null_guest.py", given, results], *flags, env=env)
    assert ended.returncode == 0, ended.stdout
    return {name: Outcome(**found) for name, found in json.loads(results.read_text()).items()}
