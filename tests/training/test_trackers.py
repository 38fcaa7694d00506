import json
import os
import shutil
import signal
import subprocess
import sys
import warnings
from functools import partial
from types import SimpleNamespace

import pytest
import yaml
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from finetune.api import Sampling, UserError, load
from finetune.api import train as train_recipe
from finetune.checkpoint.run_folder import RunFolder
from finetune.training import trackers
from tests.support.data import write
from tests.support.results import metrics
from tests.support.runs import arguments, reference_settings, train

SETTINGS = reference_settings("glm-4", "lora")
OFFLINE = {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false", "SWANLAB_MODE": "offline"}


def test_tensorboard_gets_each_step_once_across_a_resume(tmp_path):
    settings = SETTINGS | {"output.trackers": "tensorboard", "data.eval": SETTINGS["data.train"]}
    for steps in (2, 4):
        assert "tracker" not in train(tmp_path / "run", settings | {"train.steps": steps}).replace(str(tmp_path), "")
    events = EventAccumulator(str(tmp_path / "run/tensorboard")).Reload()
    assert [each.value for each in events.Scalars("train/loss")] == pytest.approx(
        [m["loss"] for m in metrics(tmp_path / "run")]
    )
    assert [each.step for each in events.Scalars("eval/loss")] == [2, 4]


def _records(reader, record_type, file):
    reader.open(file)
    records = [record_type.FromString(data) for data in iter(reader.scan, None)]
    reader.close()
    return records


def _wandb_launch(file):
    # wandb has no reader of its own files in Python.
    from swanlab.converter.wb.wbdatastore import WBDataStoreReader
    from wandb.proto.wandb_internal_pb2 import Record

    records = _records(WBDataStoreReader(), Record, file)
    run = next(record.run for record in records if record.HasField("run"))
    values = [
        (record.history.step.num, item.nested_key[0], json.loads(item.value_json))
        for record in records
        for item in record.history.item
        if not item.nested_key[0].startswith("_")
    ]
    config = {item.key: json.loads(item.value_json) for item in run.config.update}
    return SimpleNamespace(id=run.run_id, project=run.project, name=run.display_name, config=config, values=values)


def _swanlab_launch(file):
    from swanlab.proto.swanlab.record.v1.record_pb2 import Record
    from swanlab.sdk.internal.core_python.store import DataStoreReader

    records = _records(DataStoreReader(), Record, file)
    run = next(record.start for record in records if record.HasField("start"))
    scalars = [record.scalar for record in records if record.scalar.key.startswith(("train/", "eval/"))]
    values = [(scalar.step, scalar.key, scalar.value.number) for scalar in scalars]
    stored = yaml.safe_load((file.parent / "files/config.yaml").read_text())
    config = {key: entry["value"] for key, entry in stored.items()}
    return SimpleNamespace(id=run.id, project=run.project, name=run.name, config=config, values=values)


def launches(run, name):
    """What the tracker recorded in each launch, read back from its offline files."""
    read = {"wandb": _wandb_launch, "swanlab": _swanlab_launch}[name]
    return [read(file) for file in sorted(run.rglob(f"*.{name}")) if "latest-run" not in file.parts]


def _start_trackers_with(python):
    trackers.sys = SimpleNamespace(executable=python, path=sys.path)


@pytest.fixture
def offline(tmp_path, monkeypatch):
    """Returns the options of `train` that give each tracker an empty home, and a network namespace with no network."""
    for variable in [name for name in os.environ if name.startswith(("WANDB_", "SWANLAB_"))]:
        monkeypatch.delenv(variable)
    isolate = "unshare --map-root-user --net"
    if not shutil.which("unshare") or subprocess.run([*isolate.split(), "true"], capture_output=True).returncode:
        warnings.warn("This machine allows no network namespace, so only the offline modes apply.", stacklevel=1)
        isolate = ""
    python = write(tmp_path / "python", f'#!/bin/sh\nHOME="{tmp_path}" exec {isolate} "{sys.executable}" "$@"\n')
    python.chmod(0o755)
    monkeypatch.setattr(trackers, "sys", SimpleNamespace(executable=str(python), path=sys.path))
    for variable, value in OFFLINE.items():
        monkeypatch.setenv(variable, value)
    return {"prepare": partial(_start_trackers_with, str(python)), "env": OFFLINE}


def test_wandb_and_swanlab_record_each_metric_once_across_a_resume(tmp_path, offline):
    run, settings = (
        tmp_path / "run",
        SETTINGS | {"output.trackers": "wandb,swanlab", "data.eval": SETTINGS["data.train"]},
    )
    offline["env"] = OFFLINE | {"WANDB_PROJECT": "mine", "SWANLAB_PROJECT": "mine"}
    for steps in (2, 4):
        said = train(run, settings | {"train.steps": steps}, ranks=1, **offline)
        assert " tracker " not in said, [log.read_text() for log in (run / "logs").iterdir()]
    wanted = [
        (line["step"], f"eval/{key[5:]}" if key.startswith("eval_") else f"train/{key}", value)
        for line in metrics(run)
        for key, value in line.items()
        if key != "step"
    ]
    assert {(1, "train/loss"), (3, "train/grad_norm"), (2, "eval/loss"), (4, "eval/loss")} <= {w[:2] for w in wanted}
    for name in ("wandb", "swanlab"):
        first, second = launches(run, name)
        assert sorted(first.values + second.values) == sorted(wanted)
        assert first.id == second.id
        assert (second.project, second.name, second.config["train"]["steps"]) == ("mine", "run", 4)


def _finished_run(folder):
    run = RunFolder(folder)
    run.logs.mkdir(parents=True)
    run.recipe.write_text("train: {steps: 1}")
    run.metrics.write_text('{"step": 1, "loss": 1.5, "grad_norm": null}\n')
    return run


@pytest.mark.parametrize(
    ("name", "variable", "project"),
    [
        ("swanlab", "my-project", "my-project"),
        ("swanlab", "", "glm-finetune"),
        ("swanlab", None, "glm-finetune"),
        ("wandb", None, "glm-finetune"),
    ],
)
def test_the_project_comes_from_the_environment(tmp_path, monkeypatch, offline, name, variable, project):
    if variable is not None:
        monkeypatch.setenv(f"{name.upper()}_PROJECT", variable)
    run, said = _finished_run(tmp_path / "run"), []
    with trackers.tracking([name], run, 0, said.append):
        pass
    assert not said, (run.logs / f"{name}.log").read_text()
    (launch,) = launches(run.path, name)
    assert (launch.project, launch.values) == (project, [(1, "train/loss", 1.5)])


def test_a_tracker_that_is_not_installed_is_named_with_the_command_that_installs_it(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "wandb", None)
    said = []
    with trackers.tracking(["wandb"], _finished_run(tmp_path / "run"), 0, said.append):
        pass
    assert said == ["The wandb tracker is not installed, so the run goes on without it. Run: pip install wandb"]


def test_the_api_trains_and_loads_whatever_becomes_of_the_trackers(tmp_path, monkeypatch, capfd):
    write(tmp_path / "broken/wandb.py", "raise ConnectionError('no route')")
    write(tmp_path / "broken/swanlab.py", f"import os; os.kill(os.getpid(), {int(signal.SIGKILL)})")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path / "broken"), prepend=os.pathsep)
    _, recipe, *overrides = arguments(tmp_path / "run", SETTINGS | {"output.trackers": "wandb,swanlab"})
    run = train_recipe(recipe, overrides)
    said = capfd.readouterr().out
    assert "The wandb tracker has failed" in said
    assert "The swanlab tracker has failed" in said
    assert len(metrics(run)) == 8
    with load(run) as model:
        assert model.has_adapter
        assert 1 <= len(model.generate(["Hello"], Sampling(max_new_tokens=3))[0].token_ids) <= 3
        with pytest.raises(UserError, match="Conversation 2: message 1 has the role"):
            model.generate(["Hello", [{"role": "usr", "content": "Hi"}]])
    with pytest.raises(UserError, match=r"train\.patience needs train\.best_metric"):
        train_recipe(recipe, [*overrides, "train.patience=2"])
