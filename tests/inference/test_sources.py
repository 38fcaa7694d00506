"""Whatever a run leaves can be given as `--model`, and brings its settings along."""

import json
import shutil

import pytest

from finetune.api import Sampling, UserError, load
from tests.support.data import TEXT_MODEL, write
from tests.support.inference import evaluate, finetune, ids_of, reference_rows
from tests.support.results import metrics
from tests.support.runs import REFERENCE, ROOT, reference_settings, train

TEMPLATE = "[gMASK]<sop>{% for m in messages %}<|{{ m.role }}|>: {{ m.content }}{% endfor %}"
TEMPLATE += "{% if add_generation_prompt %}<|assistant|>{% endif %}"


@pytest.mark.parametrize("mode", ["lora", "full"])
def test_every_form_of_a_run_has_its_loss(tmp_path, capsys, mode):
    base, template = shutil.copytree(TEXT_MODEL, tmp_path / "base"), write(tmp_path / "own.jinja", TEMPLATE)
    data = write(tmp_path / "data.jsonl", [{"ask": f"Say {n}.", "say": f"{n}!"} for n in range(4)])
    settings = {"model.path": base, "model.chat_template": template, "data.train": data, "data.eval": data}
    settings |= {"data.columns": "{prompt: ask, response: say}", "tune.language": mode, "train.learning_rate": 1e-2}
    run = tmp_path / "run"
    assert f"chat --model {run}" in train(run, settings)
    template.unlink()
    loss, checkpoint = metrics(run)[-1]["eval_loss"], run / "checkpoints/step-3"
    # A full run's model is rounded to the base's bf16.
    for source, tolerance in ((checkpoint, 1e-5), (run, 1e-5 if mode == "lora" else 0.02)):
        found = evaluate(capsys, source, data, "--loss-only")
        assert found["loss"] == pytest.approx(loss, rel=tolerance)
        assert (found["base"] is not None) == (mode == "lora")
    with load(checkpoint, quantize="int8") as quantized, load(checkpoint) as plain:
        assert plain.decoder_bytes[0] - quantized.decoder_bytes[0] == pytest.approx(3 * 61_440, rel=0.05)

    moved = base.rename(tmp_path / "moved")
    finetune("eval", "--model", checkpoint, "--data", data, status=2)
    assert f"Use --model BASE --adapter {checkpoint}" in capsys.readouterr().err
    assert evaluate(capsys, moved, data, "--adapter", run, "--loss-only")["loss"] == pytest.approx(loss, rel=1e-5)
    config = shutil.copytree(moved, base) / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"rope_ratio": 7}))
    with pytest.raises(UserError, match="is no longer the model"):
        load(checkpoint)
    with pytest.warns(match="was trained on another model"):
        load(base, checkpoint).close()


def test_a_run_that_has_trained_on_gives_its_newest_checkpoint(tmp_path, capsys):
    settings = reference_settings("glm-4", "lora") | {"data.eval": REFERENCE / "glm-4/data.jsonl"}
    train(run := tmp_path / "run", settings | {"train.steps": 1}, ranks=1)
    shutil.copytree(run, stale := tmp_path / "stale")
    train(run, settings | {"train.steps": 3}, ranks=1)
    shutil.copytree(run / "checkpoints/step-3", stale / "checkpoints/step-3")
    found = evaluate(capsys, stale, settings["data.eval"], "--loss-only")
    assert found["loss"] == pytest.approx(metrics(run)[-1]["eval_loss"], rel=1e-5)


def test_a_stored_run_of_format_1_replies():
    run, rows = ROOT / "tests/formats/v1", reference_rows("glm-4")
    with load(TEXT_MODEL, run) as from_run, load(TEXT_MODEL, run / "adapter") as from_adapter:
        assert ids_of(from_run.generate(rows, Sampling(8))) == ids_of(from_adapter.generate(rows, Sampling(8)))
