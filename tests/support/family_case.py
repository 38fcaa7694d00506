"""A tiny model of a later family with its data, and the checks of a run on it against transformers."""

import re

import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model

from finetune.cli import main
from finetune.config.deepspeed_file import load_deepspeed_file
from finetune.config.recipe import load_recipe
from finetune.training.run_spec import RunSpec
from tests.support.families import (
    VISION_TYPES,
    model_class,
    plain_inputs,
    plain_loss,
    write_data,
    write_family,
)
from tests.support.oracle import plain_curve
from tests.support.results import assert_curve, tensors_in
from tests.support.runs import train

RATE = 2e-3


class Case:
    def __init__(self, folder, model_type, **fields):
        self.folder, self.base, self.run, self.type = folder, folder / "base", folder / "run", model_type
        tokenizer = write_family(self.base, model_type, **fields)
        data, conversations = write_data(folder, model_type in VISION_TYPES)
        self.rows = [plain_inputs(self.base, tokenizer, messages) for messages in conversations]
        self.settings = {"model.path": self.base, "data.train": data, "train.learning_rate": RATE}
        self.settings |= {"train.schedule": "constant", "train.steps": 4}

    def load(self, folder=None, **options):
        return model_class(self.type).from_pretrained(folder or self.base, experts_implementation="eager", **options)

    def with_adapter(self, model, is_target, **config):
        linears = [name for name, module in model.named_modules() if isinstance(module, torch.nn.Linear)]
        targets = [name for name in linears if is_target(name) and not re.search("lm_head|indexer", name)]
        model = get_peft_model(model, LoraConfig(r=3, lora_alpha=5, target_modules=targets, **config))
        for name, parameter in model.named_parameters():
            if "lora_B" in name:
                torch.nn.init.normal_(parameter, std=0.05)
        model.save_pretrained(self.folder / "start")
        self.settings["lora.init_from"] = self.folder / "start"
        return model

    def plan(self, **settings):
        recipe = load_recipe("glm4_lora.yaml", [f"{key}={value}" for key, value in (self.settings | settings).items()])
        spec = RunSpec.open(recipe, load_deepspeed_file(recipe))
        assert spec.identity.tensors
        return spec

    def check(self, model):
        """Half the steps on 3 ranks that gather by block, and half on 1, then the result and its merge."""
        assert "packed into" in train(self.run, self.settings | {"train.steps": 2}, 3, by_block=True)
        assert "Resuming" in train(self.run, self.settings, ranks=1)
        assert_curve(self.run, plain_curve(model, lambda each: plain_loss(each, self.rows), 4, RATE))
        assert main(["export", str(self.run), "--out", str(self.folder / "merged"), "--merge"]) == 0
        before, after = tensors_in(self.base), tensors_in(self.folder / "merged")
        assert {name: t.shape for name, t in after.items()} == {name: t.shape for name, t in before.items()}
        kept = [name for name in before if re.search(r"layers\.2\.|e_score_correction_bias|indexer", name)]
        assert [name for name in kept if not torch.equal(before[name], after[name])] == []
        merged, report = self.load(self.folder / "merged", output_loading_info=True)
        assert not report["missing_keys"]
        results = [merged]
        if (self.run / "adapter").exists():
            results.append(PeftModel.from_pretrained(self.load(), self.run / "adapter"))
        wanted = plain_loss(model, self.rows).item()
        assert [plain_loss(each, self.rows).item() for each in results] == pytest.approx(
            [wanted] * len(results), rel=2e-5
        )
