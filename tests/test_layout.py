"""What docs/architecture.md promises, beyond the imports that `make lint` checks."""

import re

from finetune.models.registry import FAMILIES
from finetune.objectives.losses import OBJECTIVES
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
    assert OBJECTIVES.keys() == OBJECTIVES.keys() <= listed("preferences.md") | {"sft"}
