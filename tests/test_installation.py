"""A fresh copy of the project: the demo, a wheel, and an install from git."""

import os
import re
import shlex
import shutil
import subprocess
import sys

import pytest

from tests.support.results import metrics
from tests.support.runs import REFERENCE, ROOT

pytestmark = pytest.mark.slow


def call(*command, **options):
    ended = subprocess.run(list(map(str, command)), capture_output=True, text=True, timeout=800, **options)
    assert ended.returncode == 0, ended.stdout + ended.stderr
    return ended.stdout


@pytest.fixture(scope="module")
def fresh(tmp_path_factory):
    """A repository with the working tree's files."""
    folder = tmp_path_factory.mktemp("fresh")
    for name in call("git", "ls-files", "--cached", "--others", "--exclude-standard", cwd=ROOT).splitlines():
        if (ROOT / name).is_file():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, folder / name)
    for words in (["init"], ["add", "."], ["commit", "--message=Copy"]):
        call("git", "-c", "user.name=test", "-c", "user.email=test@example.com", *words, cwd=folder)
    return folder


def test_make_sft_learns_the_pictures(fresh):
    output = call(
        "make",
        "--no-print-directory",
        "sft",
        f"PYTHON={sys.executable}",
        cwd=fresh,
        env=os.environ | {"HF_HUB_OFFLINE": "1"},
    )
    before, after = (int(re.search(rf"Accuracy {when}: (\d+)%", output)[1]) for when in ("before", "after"))
    assert before <= 15
    assert after >= 90
    assert "2 on cpu, ZeRO-3, optimizer on CPU" in output
    assert (fresh / "runs/demo/adapter/adapter_config.json").exists()
    chat = shlex.split(output.splitlines()[-1])
    picture, question = re.search(r"type `(.*)`, and then `(.*)`", output).groups()
    assert chat[-3:] == ["chat", "--model", "runs/demo"]
    assert call(*chat, input=f"{picture}\n{question}\n", cwd=fresh).strip() in output
    assert not (fresh / ".venv").exists()


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_installed_package_finds_its_recipes(fresh, tmp_path, source):
    requirement = f"git+file://{fresh}"
    if source == "wheel":
        call(sys.executable, "-m", "build", "--no-isolation", "--outdir", tmp_path, fresh)
        (requirement,) = tmp_path.glob("*.whl")
    site = tmp_path / "site"
    call(sys.executable, "-m", "pip", "install", "--no-deps", "--no-build-isolation", "--target", site, requirement)
    place = {"cwd": tmp_path, "env": os.environ | {"PYTHONPATH": str(site)}}
    where = "from finetune.config.paths import shipped_folder; print(shipped_folder('recipes'))"
    assert call(sys.executable, "-c", where, **place).startswith(str(site))
    paths = [f"model.path={REFERENCE}/glm-4v/model", f"data.train={REFERENCE}/glm-4v/data.jsonl"]
    call(site / "bin/finetune", "train", "--recipe", "glm4v_lora.yaml", *paths, **place)
    assert len(metrics(tmp_path / "runs/glm4v_lora")) == 3
    assert (tmp_path / "runs/glm4v_lora/adapter/adapter_model.safetensors").exists()
