"""The benchmarks that reach into the trainer, at small sizes."""

import os
import subprocess
import sys

import pytest

from benchmarks import qlora_memory
from tests.support.runs import ROOT

pytestmark = pytest.mark.slow


def test_the_gpu_benchmark_runs_at_a_tiny_size():
    command = [sys.executable, "-m", "benchmarks.gpu", "--tiny"]
    lines = subprocess.run(command, cwd=ROOT, check=True, stdout=subprocess.PIPE, text=True).stdout.splitlines()
    speeds = [float(line.split("|")[2].replace(",", "")) for line in lines if line.startswith("| glm")]
    assert len(speeds) == 12 and min(speeds) > 0


def test_no_rank_of_a_qlora_run_grows_to_the_size_of_the_16_bit_layers(monkeypatch):
    monkeypatch.setattr(os, "environ", dict(os.environ))
    sizes = {"hidden_size": 1024, "intermediate_size": 3456, "head_dim": 64}
    for held in qlora_memory.measure(qlora_memory.SIZES | sizes):
        assert held.own_quantized == pytest.approx(held.all_quantized / 2, rel=0.01)
        assert held.grown < held.all_quantized * 16 / 4.5
