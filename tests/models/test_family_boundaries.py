"""What is particular to a family stays in its folder: no other module imports from there, or tests for a family."""

import ast
import re

import pytest

from finetune.models.registry import FAMILIES
from tests.support.runs import ROOT

PACKAGE = ROOT / "finetune"
# Every folder but that of FP8, which is a format, belongs to families.
FOLDERS = [file.parent for file in (PACKAGE / "models").glob("*/__init__.py") if file.parent.name != "fp8"]
OUTSIDE = [file for file in sorted(PACKAGE.rglob("*.py")) if not any(map(file.is_relative_to, FOLDERS))]
REGISTRY = PACKAGE / "models/registry.py"
NAMES = FAMILIES.keys() | {family.model_type for family in FAMILIES.values() if family.model_type}
# Only one architecture has each of these classes, layers and config fields.
PARTICULAR = re.compile(
    r"Glm[A-Z0-9]\w*|GLMBlock|Indexer|query_key_value|dense_h_to_4h|dense_4h_to_h|q_b_proj|ffn_hidden_size|kv_channels"
)


def imported(tree):
    for node in ast.walk(tree):
        if isinstance(node, ast.Import | ast.ImportFrom):
            yield from (".".join(filter(None, [getattr(node, "module", None), alias.name])) for alias in node.names)


def family_imports(tree, folders=FOLDERS):
    packages = tuple(f"finetune.models.{folder.name}." for folder in folders)
    return [name for name in imported(tree) if f"{name}.".startswith(packages)]


def family_tests(tree):
    """The comparisons of a family's name or a `model_type`, and the uses of names that belong to one family."""
    docstrings = {node.value for node in ast.walk(tree) if isinstance(node, ast.Expr)}
    for node in ast.walk(tree):
        if isinstance(node, ast.Compare) and re.search(r"family\.name|model_type", ast.unparse(node)):
            yield ast.unparse(node)
        elif isinstance(node, ast.Attribute) and PARTICULAR.fullmatch(node.attr):
            yield node.attr
        elif isinstance(node, ast.Constant) and isinstance(node.value, str) and node not in docstrings:
            # The generic family is named after the library, which other code may well name.
            is_family = node.value in NAMES - {"transformers"}
            yield from [node.value] if is_family else PARTICULAR.findall(node.value)


def findings(check, files):
    found = {str(file.relative_to(PACKAGE)): list(check(ast.parse(file.read_text()))) for file in files}
    return {file: each for file, each in found.items() if each}


def test_only_the_registry_imports_from_a_familys_folder():
    assert list(findings(family_imports, OUTSIDE)) == ["models/registry.py"]


@pytest.mark.parametrize("folder", FOLDERS, ids=lambda folder: folder.name)
def test_one_familys_folder_does_not_import_from_another(folder):
    others = [other for other in FOLDERS if other != folder]
    assert findings(lambda tree: family_imports(tree, others), folder.rglob("*.py")) == {}


def test_no_other_code_tests_for_a_family():
    assert findings(family_tests, [file for file in OUTSIDE if file != REGISTRY]) == {}


def test_the_registry_looks_families_up_without_naming_one():
    strings = {node.value for node in ast.walk(ast.parse(REGISTRY.read_text())) if isinstance(node, ast.Constant)}
    assert not strings & FAMILIES.keys()
    assert "chatglm" not in strings


@pytest.mark.parametrize(
    "code",
    [
        "from finetune.models.chatglm import decoder",
        "from finetune.models import hf",
        "import finetune.models.hf.text",
        "spec.family.name != 'transformers'",
        "config.model_type in SPECIAL",
        "SIZES = {'glm-4v': 1}",
        "hasattr(config, 'ffn_hidden_size')",
        "block.query_key_value",
        "'Indexer' in type(module).__name__",
    ],
)
def test_the_checks_notice_a_breach(code):
    tree = ast.parse(code)
    assert family_imports(tree) or list(family_tests(tree))
