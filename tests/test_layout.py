"""What docs/architecture.md promises, beyond the imports that `make lint` checks."""

import re

import pytest

from finetune.config.objectives import OBJECTIVES
from finetune.models.registry import FAMILIES
from tests.support.runs import ROOT

_PRIVATE = re.compile(r"\.ds_[a-z]|[\"']ds_(?!configs)[a-z]|\._engine\b|\._zero\._|\._hp_mapping")


def test_one_package_touches_deepspeeds_private_attributes():
    touching = {file.parent for file in (ROOT / "finetune").rglob("*.py") if _PRIVATE.search(file.read_text())}
    assert touching == {ROOT / "finetune/distributed/zero"}


def test_each_family_and_objective_has_its_row_in_the_docs():
    def listed(page):
        cells = re.findall(r"^\|([^|]*)\|", (ROOT / "docs" / page).read_text(), re.MULTILINE)
        return set(re.findall(r"`([^`]+)`", "".join(cells)))

    assert FAMILIES.keys() <= listed("models.md")
    assert OBJECTIVES.keys() <= listed("preferences.md") | {"sft", "grpo", "distill"}


@pytest.mark.parametrize(
    ("call", "home"),
    [
        ("CausalLM(", "models/build.py"),
        ("load_weights(", "models/build.py"),
        ("MetricAccumulator(", "evaluation/evaluator.py"),
        ("read_row(", "data/rows.py"),
    ],
)
def test_there_is_one_builder_one_evaluator_and_one_row_reader(call, home):
    pattern = re.compile(rf"(?<!class )(?<!def )\b{re.escape(call)}")
    assert [file for file in (ROOT / "finetune").rglob("*.py") if pattern.search(file.read_text())] == [
        ROOT / "finetune" / home
    ]
