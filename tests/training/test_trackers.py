import os
import signal

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from finetune.api import Sampling, UserError, load
from finetune.api import train as train_recipe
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


@pytest.mark.parametrize("name", ["wandb", "swanlab"])
def test_an_installed_tracker_writes_its_offline_run(tmp_path, name):
    pytest.importorskip(name)
    said = train(tmp_path / "run", SETTINGS | {"output.trackers": name}, ranks=1, env=OFFLINE)
    assert f"The {name} tracker" not in said, (tmp_path / f"run/logs/{name}.log").read_text()
    assert any(b"train/grad_norm" in file.read_bytes() for file in (tmp_path / "run").rglob(f"*.{name}"))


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
