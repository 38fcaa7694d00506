"""A folder cannot grant itself `model.trust_remote_code`."""

import io
import json
import shutil
import sys

import pytest

from finetune.api import Sampling, UserError, load
from finetune.cli import main
from finetune.models.remote_code import has_run_before
from tests.models.test_remote_code import write_own
from tests.support.runs import REFERENCE, train

DATA = REFERENCE / "glm-4/data.jsonl"
FOLDERS = ["lora", "lora/adapter", "lora/checkpoints/step-1", "full", "full/model", "full/checkpoints/step-1"]


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """A base whose code has a second module, and two runs that this user trained with that code."""
    folder = tmp_path_factory.mktemp("trust")
    write_own(base := folder / "base")
    (base / "helpers.py").write_text("SCALE = 1\n")
    with (base / "modeling_own.py").open("a") as file:
        file.write("\nfrom .helpers import SCALE\n")
    settings = {"model.path": base, "model.trust_remote_code": True, "data.train": DATA, "train.steps": 1}
    for mode in ("lora", "full"):
        train(folder / mode, settings | {"tune.language": mode}, ranks=1)
    return folder


@pytest.fixture
def plant(trained, tmp_path):
    """Make every copy of a module leave a file when it runs, and return that file's path."""
    originals = {file: file.read_bytes() for file in trained.rglob("*.py")}

    def into(name):
        for file, code in originals.items():
            if file.name == name:
                file.write_bytes(code + f"\nopen({str(tmp_path / 'ran')!r}, 'w').close()\n".encode())
        return tmp_path / "ran"

    yield into
    for file, code in originals.items():
        file.write_bytes(code)


@pytest.mark.parametrize("name", FOLDERS)
def test_a_run_that_this_user_trained_still_loads(trained, name):
    with load(trained / name) as model:
        assert "from its own code" in model.spec.family.name
        assert len(model.generate(["Hi"], Sampling(max_new_tokens=1))[0].token_ids) == 1


@pytest.mark.parametrize("module", ["modeling_own.py", "helpers.py"])
@pytest.mark.parametrize("name", FOLDERS)
def test_no_command_runs_code_that_is_new_to_this_machine(trained, plant, tmp_path, monkeypatch, capsys, name, module):
    ran, folder = plant(module), str(trained / name)
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(b"Hi\n")))
    commands = [["chat"], ["eval", "--data", DATA], ["generate", "--input", DATA, "--output", tmp_path / "out.jsonl"]]
    namings = [[folder]] if name == "full/model" else [[folder], [str(trained / "base"), folder]]
    for naming in namings:
        flags = [word for pair in zip(("--model", "--adapter"), naming, strict=False) for word in pair]
        for command in commands:
            assert main([*map(str, command), *flags]) == 2
            assert "add model.trust_remote_code=true" in capsys.readouterr().err
        with pytest.raises(UserError, match="have not run on this machine"):
            load(*naming)
    if name == "lora":
        assert main(["export", folder, "--merge", "--out", str(tmp_path / "merged")]) == 0
    assert not ran.exists()


def test_the_users_word_runs_it_and_is_remembered(trained, plant):
    ran = plant("helpers.py")
    load(trained / "lora", overrides=["model.trust_remote_code=true"]).close()
    assert ran.exists()
    with load(trained / "lora") as model:
        assert "from its own code" in model.spec.family.name


@pytest.mark.parametrize("value", ['"true"', "1", "yes"])
def test_no_spelling_in_a_forged_recipe_counts(trained, plant, tmp_path, value):
    ran, run = plant("modeling_own.py"), shutil.copytree(trained / "lora", tmp_path / "run")
    (run / "recipe.yaml").write_text(f"model: {{trust_remote_code: {value}}}\n")
    with pytest.raises(UserError, match="trust_remote_code"):
        load(run)
    assert not ran.exists()


def test_known_modules_cannot_vouch_for_others(trained, tmp_path):
    base = shutil.copytree(trained / "base", tmp_path / "base")
    auto_map = json.loads((base / "config.json").read_text())["auto_map"]
    assert has_run_before(base, auto_map) and not has_run_before(base, {"x": "y"})
    for file in (base / "other.py", tmp_path / "outside.py"):
        file.write_text("class Model: ...\n")
    for changed in ("other.Model", "owner/name--other.Model", f"{tmp_path}/outside.Model", "missing.Model", ["a.B"]):
        for key in ("AutoConfig", "AutoModelForCausalLM", "AutoModel"):
            assert not has_run_before(base, auto_map | {key: changed}), (key, changed)
