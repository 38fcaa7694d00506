"""Machines that differ from a plain Linux host: containers, WSL2, clusters, and old libraries."""

import json
import os
import platform
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from finetune.api import load
from finetune.distributed import environment, hardware
from finetune.errors import UserError
from finetune.models import quantization
from tests.support.runs import REFERENCE, ROOT


@pytest.fixture
def environ(monkeypatch):
    """A copy without the variables that a rank sets for itself."""
    copy = {name: value for name, value in os.environ.items() if not re.match("OMP_|PYTORCH_|LOCAL_SIZE", name)}
    monkeypatch.setattr(os, "environ", copy)
    return copy


@pytest.mark.parametrize(
    ("release", "setting"),
    [("5.15.167.4-microsoft-standard-WSL2", None), ("6.8.0-51-generic", "expandable_segments:True")],
)
def test_expandable_segments_stay_off_under_wsl2(monkeypatch, environ, release, setting):
    monkeypatch.setattr(platform, "release", lambda: release)
    environment.expect_varying_sizes()
    assert environ.get("PYTORCH_CUDA_ALLOC_CONF") == setting


def in_a_container(monkeypatch, folder, *contents):
    for index, content in enumerate(contents):
        (folder / str(index)).write_text(content)
    monkeypatch.setattr(hardware, "_CPU_QUOTAS", [[folder / "absent"], [folder / str(i) for i in range(len(contents))]])
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(128))


@pytest.mark.parametrize(
    ("contents", "cores"),
    [
        (["800000 100000\n"], 8),
        (["50000 100000\n"], 1),
        (["max 100000\n"], 128),
        (["99900000 100000\n"], 128),
        (["1250000\n", "100000\n"], 13),
        (["-1\n", "100000\n"], 128),
    ],
)
def test_ranks_share_the_containers_cpu_quota(monkeypatch, tmp_path, environ, contents, cores):
    in_a_container(monkeypatch, tmp_path, *contents)
    environ["LOCAL_SIZE"] = "4"
    environment.share_cores()
    assert hardware.usable_cores() == cores and int(environ["OMP_NUM_THREADS"]) == max(cores // 4, 1)


def test_inference_keeps_to_the_containers_cpu_quota(monkeypatch, tmp_path, environ):
    in_a_container(monkeypatch, tmp_path, "100000 100000")
    threads = torch.get_num_threads()
    torch.set_num_threads(3)
    try:
        with load(REFERENCE / "glm-4/model", device="cpu"):
            assert torch.get_num_threads() == 1
    finally:
        torch.set_num_threads(threads)


def test_a_bitsandbytes_whose_nf4_is_wrong_is_refused(monkeypatch):
    monkeypatch.setattr(quantization.bitsandbytes(), "__version__", "0.49.2")
    with pytest.raises(UserError, match=r"0\.49\.2 gives wrong results.*bitsandbytes>=0\.50"):
        quantization.bitsandbytes.__wrapped__()
    assert '"bitsandbytes>=0.50,' in (ROOT / "pyproject.toml").read_text()


def test_a_hostfile_launch_passes_on_the_hub_and_cache_variables(tmp_path):
    """DeepSpeed's real launcher calls stand-ins for ssh and pdsh, which connect to nothing."""
    shown = f"{sys.executable} -c 'import json, os; print(json.dumps(dict(os.environ)))'"
    # Like a login over ssh, the stand-in starts from an empty environment, and runs the launcher's `export` commands.
    pdsh = f"""exec env -i sh -c "$6 {shown}"\n"""
    for name, script in {"ssh": "echo 127.0.0.1\n", "pdsh": pdsh}.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{script}")
        (tmp_path / name).chmod(0o755)
    (tmp_path / "hostfile").write_text("localhost slots=1\n127.0.0.1 slots=1\n")
    (tmp_path / ".deepspeed_env").write_text("MINE=kept\n\n")
    given = {
        "HF_HOME": "/shared/my hub",
        "HF_HUB_OFFLINE": "1",
        "FINETUNE_CACHE": "/shared/cache",
        "HF_TOKEN": "hf_secret",
    }
    env = (
        os.environ
        | given
        | {"PATH": f"{tmp_path}:{os.environ['PATH']}", "HOME": str(tmp_path), "PYTHONPATH": str(ROOT)}
    )
    recipe = [
        "--recipe",
        "glm4_lora.yaml",
        f"model.path={REFERENCE}/glm-4/model",
        f"data.train={REFERENCE}/glm-4/data.jsonl",
    ]

    def launch(hostfile):
        command = [sys.executable, "-m", "finetune", "train", "--hostfile", hostfile, *recipe]
        return subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True, timeout=300)

    ended = launch("hostfile")
    assert ended.returncode == 0, ended.stderr
    remote = json.loads(ended.stdout.splitlines()[-1])
    assert given.pop("HF_TOKEN") not in ended.stdout + ended.stderr
    assert remote.items() >= (given | {"MINE": "kept"}).items()
    assert f"{Path(ROOT, 'finetune/train.py')} --recipe glm4_lora.yaml" in ended.stdout
    missing = launch("typo")
    assert missing.returncode == 2 and "there is no file typo" in missing.stderr
