"""Reading and comparing what runs leave."""

import json

import pytest
import torch
from safetensors.torch import load_file

LOSS_TOLERANCE, NORM_TOLERANCE = 2e-5, 1e-3


def metrics(run):
    return [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()]


def repeatable_metrics(run):
    """Without what depends on the machine, and without the metrics that do not apply."""
    lines = metrics(run)
    return [
        {k: v for k, v in line.items() if v is not None and k not in ("seconds", "peak_memory_bytes")} for line in lines
    ]


def assert_curve(run, curve):
    lines = metrics(run)
    assert [line["step"] for line in lines] == list(range(1, len(curve) + 1))
    for key, tolerance in (("loss", LOSS_TOLERANCE), ("grad_norm", NORM_TOLERANCE)):
        assert [line[key] for line in lines] == pytest.approx([point[key] for point in curve], rel=tolerance), key


def tensors_in(folder):
    """Every tensor of a model or adapter folder, read by the libraries."""
    tensors = {}
    for file in sorted(folder.glob("*.safetensors")):
        tensors |= load_file(file)
    for file in sorted(folder.glob("*.bin")):
        tensors |= torch.load(file, weights_only=True)
    return tensors


def fingerprint(run):
    """All that an interruption must not change: the curve, and the bytes of the last checkpoint and the result."""
    lines = [{key: line[key] for key in line.keys() - {"seconds", "peak_memory_bytes"}} for line in metrics(run)]
    folders = [run / "checkpoints" / f"step-{len(lines)}", run / "adapter", run / "model"]
    return lines, {file.name: file.read_bytes() for folder in folders for file in folder.glob("*.safetensors")}
