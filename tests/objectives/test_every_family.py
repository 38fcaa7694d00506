"""Each objective with each family. Both lists come from the product's tables, so a new entry is tested at once."""

import math

import pytest

from finetune.config.objectives import OBJECTIVES
from finetune.models.registry import FAMILIES
from tests.support import families
from tests.support.data import write
from tests.support.inference import reference_rows
from tests.support.native import write_native
from tests.support.results import LOSS_TOLERANCE, metrics
from tests.support.rollouts import REWARDS, train_in_turn
from tests.support.runs import CASES, REFERENCE, arguments

QUICK = ("glm4v_moe",)
# The families that `write_native` makes, each with the `model_type` that stands for it.
NATIVE_TYPES = {"glm": "glm", "transformers": "llama"}


def tiny_model(family, folder):
    """Return a model folder of the family, and rows for it."""
    if (case := "chatglm2" if family == "codegeex2" else family) in CASES:
        return REFERENCE / case / "model", reference_rows(case)
    if family in NATIVE_TYPES:
        write_native(folder / "model", NATIVE_TYPES[family])
    else:
        families.write_family(folder / "model", family)
    rows = families.write_data(folder, with_images=family in families.VISION_TYPES)[1]
    return folder / "model", [{"messages": messages} for messages in rows]


@pytest.mark.parametrize(
    "family", [pytest.param(name, marks=[] if name in QUICK else pytest.mark.slow) for name in FAMILIES]
)
def test_each_objective_trains_and_evaluates(tmp_path, family):
    model, rows = tiny_model(family, tmp_path)
    common = {"model.path": model, "model.family": family, "model.dtype": "fp32"}
    common |= {"train.steps": 2, "train.eval_every": 1, "train.schedule": "constant"}
    runs = []
    for name, objective in OBJECTIVES.items():
        added = {"rejected": "No."} if objective.pairs else {"label": True} if objective.labels else {}
        data = write(tmp_path / f"{name}.jsonl", [row | added for row in rows])
        settings = common | {"train.objective": name, "data.train": data, "data.eval": data}
        if objective.prompts:
            settings |= {"rollout.samples": 2, "rollout.max_new_tokens": 3, "train.batch_size": 2}
            settings |= {"teacher.adapter": tmp_path / "sft"} if objective.teacher else {}
            settings |= {"rewards": f"{REWARDS}:low_ids", "train.beta": 0.1} if objective.rewards else {}
        runs.append(arguments(tmp_path / name, settings, by_block=True))
    assert train_in_turn(runs, 2).count(f"({family}, ") == len(OBJECTIVES)

    for name, objective in OBJECTIVES.items():
        first, second = metrics(tmp_path / name)
        if objective.prompts:
            assert first["grad_norm"] > 0 < second["kl"], name
            continue
        if objective.labels:
            # KTO's reference point moves too, and may outrun the rewards, so its loss need not fall.
            assert first["reward_chosen"] < second["reward_chosen"] < second["eval_reward_chosen"]
        else:
            assert first["loss"] > second["loss"] > second["eval_loss"], name
        # Each step has all the rows, so what the evaluator finds after one step is what the next step starts from.
        assert first["eval_loss"] == pytest.approx(second["loss"], rel=LOSS_TOLERANCE), name
    assert metrics(tmp_path / "dpo")[0]["loss"] == pytest.approx(math.log(2), rel=1e-6)
    assert metrics(tmp_path / "grpo")[0]["kl"] == 0
