"""Each objective with each family. Both lists come from the product's tables, so a new entry is tested at once."""

import math
from functools import cache, partial

import pytest

from finetune.config.objectives import OBJECTIVES
from finetune.models.registry import FAMILIES
from tests.support import families
from tests.support.data import write
from tests.support.inference import reference_rows
from tests.support.native import write_native
from tests.support.ranks import Ranks
from tests.support.results import LOSS_TOLERANCE, metrics
from tests.support.runs import CASES, REFERENCE, arguments

QUICK = ("glm-4v", "glm4_moe")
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


def _train_in_turn(runs):
    """Have this rank train each of the runs, so that they share one launch."""
    from finetune.cli import rank
    from finetune.training import run

    run_rank, run.join_group, run.draw_curves = rank.run_rank, cache(run.join_group), lambda _run: None
    rank.run_rank = lambda _arguments: max(map(run_rank, runs))


@pytest.mark.parametrize(
    "family", [pytest.param(name, marks=[] if name in QUICK else pytest.mark.slow) for name in FAMILIES]
)
def test_each_objective_trains_and_evaluates(tmp_path, family):
    model, rows = tiny_model(family, tmp_path)
    runs = []
    for name, objective in OBJECTIVES.items():
        data = write(
            tmp_path / f"{name}.jsonl", [row | {"rejected": "No."} if objective.pairs else row for row in rows]
        )
        settings = {
            "model.path": model,
            "model.family": family,
            "model.dtype": "fp32",
            "data.train": data,
            "data.eval": data,
        }
        settings |= {"train.objective": name, "train.steps": 2, "train.eval_every": 1, "train.schedule": "constant"}
        runs.append(arguments(tmp_path / name, settings, by_block=True))
    ended = Ranks([], 2, partial(_train_in_turn, runs)).wait()
    assert ended.statuses == [0, 0], ended.output
    assert ended.output.count(f"({family}, ") == len(OBJECTIVES)

    for name in OBJECTIVES:
        first, second = metrics(tmp_path / name)
        assert first["loss"] > second["loss"] > second["eval_loss"], name
        # Each step has all the rows, so what the evaluator finds after one step is what the next step starts from.
        assert first["eval_loss"] == pytest.approx(second["loss"], rel=LOSS_TOLERANCE), name
    assert metrics(tmp_path / "dpo")[0]["loss"] == pytest.approx(math.log(2), rel=1e-6)
