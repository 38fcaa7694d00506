"""What a new objective can count on: the example in the docs, and the calls that `prepare` is given."""

import json
import os
import re
import shutil
import subprocess
import sys
from functools import partial

import pytest
import torch
from transformers import AutoModelForCausalLM

from tests.support.native import CONVERSATIONS, expected_tokens, write_native
from tests.support.oracle import plain_curve, supervised_count
from tests.support.results import assert_curve, metrics
from tests.support.runs import ROOT, arguments, expected, reference_settings, train, write_conversations


def test_the_example_in_the_docs_follows_its_formula(tmp_path):
    """In a copy of the package, this does what the page says, and nothing more."""
    page = (ROOT / "docs/architecture.md").read_text()
    (module,) = re.findall(r"^```python\n(.*?)^```", page, re.DOTALL | re.MULTILINE)
    (line,) = re.findall(r'`("dft": ObjectiveSpec.*?)`', page)
    assert len(module.splitlines()) + 1 < 40
    for folder in ("finetune", "recipes", "ds_configs"):
        shutil.copytree(ROOT / folder, tmp_path / folder)
    (tmp_path / "finetune/objectives/dft.py").write_text(module)
    table = tmp_path / "finetune/config/objectives.py"
    table.write_text(table.read_text().replace("OBJECTIVES = {\n", f"OBJECTIVES = {{\n    {line}\n"))

    tokenizer, data = write_native(tmp_path / "base", "glm"), write_conversations(tmp_path / "a.jsonl", CONVERSATIONS)
    settings = {"model.path": tmp_path / "base", "data.train": data, "data.eval": data, "train.objective": "dft"}
    settings |= {"tune.language": "full", "train.steps": 4, "train.schedule": "constant", "train.learning_rate": 1e-3}
    command = [sys.executable, "finetune/train.py", *arguments(tmp_path / "run", settings | {"data.packing": False})]
    environment = os.environ | {"PYTHONPATH": str(tmp_path)}
    ended = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True, timeout=600)
    assert ended.returncode == 0, ended.stdout + ended.stderr

    rows = [expected_tokens(tokenizer, texts) for texts in CONVERSATIONS]

    def token_losses(model):
        logits = torch.cat([model(torch.tensor([row.input_ids])).logits[0, :-1] for row in rows])
        labels = torch.tensor([label for row in rows for label in row.labels[1:]])
        return torch.nn.functional.cross_entropy(logits, labels, reduction="none")

    def loss_of(model):
        losses = token_losses(model)
        return (losses * (-losses.detach()).exp()).sum() / supervised_count(rows)

    model = AutoModelForCausalLM.from_pretrained(tmp_path / "base")
    first_nll = token_losses(model).sum().item() / supervised_count(rows)
    assert_curve(tmp_path / "run", plain_curve(model, loss_of, 4, 1e-3))
    first, *_, last = metrics(tmp_path / "run")
    assert first["nll"] == pytest.approx(first_nll, rel=2e-5)
    assert last["eval_loss"] == pytest.approx(loss_of(model).item(), rel=2e-5)


def _use_the_model_in_prepare(prompts, folder):
    from finetune.chat.messages import Tokens
    from finetune.config.sampling import Sampling
    from finetune.data.batch import collate
    from finetune.objectives.base import total_log_probs
    from finetune.objectives.sft import SFT
    from finetune.training import run

    rank, groups, join_group = int(os.environ["RANK"]), [], run.join_group

    def prepare(self, batch, model, generate):
        own = [Tokens(ids, [-100] * len(ids)) for ids in prompts[: len(prompts) if rank else 1]]
        replies = [reply.token_ids for reply in generate(own, Sampling(max_new_tokens=8))]
        totals = total_log_probs(batch, [model(each) for each in batch.micro_batches], groups[0])
        rollout = Tokens(own[0].input_ids + replies[0], own[0].labels + replies[0])
        assert model(collate([rollout], None), "tokens").is_top1.all()
        with (folder / f"seen-{rank}.jsonl").open("a") as file:
            print(json.dumps([replies, -totals.sum().item() / batch.supervised_tokens]), file=file)
        return batch

    SFT.prepare, run.join_group = prepare, lambda: groups.append(join_group()) or groups[0]


@pytest.mark.parametrize("mode", ["lora", "full"])
def test_prepare_can_score_and_generate_without_changing_the_curve(tmp_path, mode):
    """The ranks have different numbers of prompts, and gather every weight. With LoRA, the embedding is on the host."""
    rows = expected("glm-4")["rows"]
    prompts = [row["input_ids"][: row["prompt_length"]] for row in rows]
    prepare = partial(_use_the_model_in_prepare, prompts, tmp_path)
    train(tmp_path / "run", reference_settings("glm-4", mode), by_block=True, prepare=prepare)
    assert_curve(tmp_path / "run", expected("glm-4")[mode])
    seen = [list(map(json.loads, (tmp_path / f"seen-{rank}.jsonl").read_text().splitlines())) for rank in (0, 1)]
    if mode == "full":
        assert [lines[0][0] for lines in seen] == [[rows[0]["greedy"]], [row["greedy"] for row in rows]]
    assert [loss for _, loss in seen[0]] == pytest.approx([line["loss"] for line in metrics(tmp_path / "run")])
