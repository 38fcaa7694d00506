"""How a recipe names its rewards, and that nothing but training runs their files."""

import io
import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from finetune import api
from finetune.checkpoint.manifest import Manifest
from finetune.config.recipe import load_recipe, portable, to_yaml
from finetune.config.rewards import reward_names
from finetune.errors import UserError
from tests.scoring.support import MINIMAL, recipe
from tests.support.inference import finetune
from tests.support.runs import REFERENCE, ROOT


@pytest.fixture(autouse=True)
def planted(workspace):
    """A reward's file, which no test here may run."""
    Path("mine.py").write_text(f"open({str(workspace / 'ran')!r}, 'w').close()\n")
    yield
    assert not (workspace / "ran").exists()


@pytest.mark.parametrize(
    ("override", "expected"),
    [
        ("math", [("math", 1)]),
        ("math, mine.py:f", [("math", 1), ("mine.py:f", 1)]),
        ("[mine.py:f,{function: format, weight: -2e-1}]", [("mine.py:f", 1), ("format", -0.2)]),
        ("{function: format, weight: 0}", [("format", 0)]),
    ],
)
def test_an_override_replaces_the_list(override, expected):
    rewards = recipe("rewards: [length]", f"rewards={override}").rewards
    assert [(reward.function, reward.weight) for reward in rewards] == expected


def test_names_are_unique():
    rewards = recipe("rewards: [format, format, mine.py:format, {function: math, name: format_2}]").rewards
    assert reward_names(rewards) == ["format", "format_3", "format_4", "format_2"]


@pytest.mark.parametrize(
    ("entry", "line", "message"),
    [
        ("exact-match", 7, "no shipped reward is called 'exact-match'. Did you mean exact_match?"),
        ("mine.py", 7, "Write mine.py:FUNCTION"),
        ("mien.py:f", 7, "there is no file mien.py in the working directory"),
        ("trl.rewards:accuracy_reward", 7, "import it in a file of your own"),
        ("weight: 2", 7, "a reward has no function"),
        ("", 7, "a reward's function is empty"),
        ("function: math\n    wieght: 2", 8, "no key 'wieght'. Did you mean weight?"),
        ("function: math\n    weight: nan", 8, "a reward's weight is 'nan'"),
        ("function: math\n    name: a/b", 8, "Use letters, digits"),
        ("function: math\n    name: first", 8, "two rewards have the name first"),
        ("function: math\n    pattern: a", 8, "math has no option pattern. Its options are column."),
        ("function: mine.py:f\n    column: a", 8, "Only shipped rewards take options"),
        ("function: format\n    pattern: (a", 8, "not a regular expression: missing )"),
        ("function: format\n    part: anser", 8, "Did you mean answer?"),
        ("function: format\n    part: answer", 8, "Add a pattern"),
        ("function: length\n    target: 512", 8, "but rollout.max_new_tokens is 512"),
        ("function: json_schema\n    schema: {type: obj}", 8, "the JSON schema is wrong at $.type"),
        ("function: json_schema\n    schema: [a]", 8, "is not a JSON schema"),
        ("function: json_schema\n    schema: '{a'", 8, "not valid JSON"),
        ("function: json_schema\n    schema: no.json", 8, "there is no file no.json"),
        ("function: json_schema\n    schema: {items: {$ref: '#/$defs/a'}}", 8, "refers to '#/$defs/a'"),
        ("function: json_schema\n    schema: {$ref: other.json}", 8, "refers to 'other.json'"),
        ("function: json_schema\n    schema: &a {items: *a}", 5, "nested too deeply"),
        ("function: json_schema\n    schema: {}\n    column: a", 9, "Keep one"),
    ],
)
def test_a_mistake_names_its_line(entry, line, message):
    with pytest.raises(UserError, match=f"mine.yaml:{line}: .*{re.escape(message)}"):
        recipe(f"rewards:\n  - {{function: length, name: first}}\n  - {entry}\n")


def test_a_schema_in_yaml_has_jsons_types_and_keeps_its_case():
    text = "{function: json_schema, schema: {maxItems: 2, items: {enum: [yes, '1', 1.5, true, null, None]}}}"
    expected = {"maxItems": 2, "items": {"enum": ["yes", "1", 1.5, True, None, "None"]}}
    assert recipe(f"rewards: [{text}]").rewards[0].json_schema == expected
    assert recipe("", f"rewards={text}").rewards[0].json_schema == expected


def test_files_are_found_beside_the_recipe_and_read_back_from_anywhere(workspace, monkeypatch):
    Path("task").mkdir()
    for name in ("mine.py", "beside.py", "schema.json"):
        Path("task", name).write_text("{}")
    entries = ["mine.py:f", "beside.py:g", {"function": "json_schema", "schema": "schema.json"}]
    entries += [{"function": "json_schema", "schema": {"const": None}}, {"function": "format", "pattern": r"\d: #"}]
    Path("task/base.yaml").write_text(f"{MINIMAL}rewards: {json.dumps(entries)}")
    Path("mine.yaml").write_text("extends: task/base.yaml")
    resolved = portable(load_recipe("mine.yaml"))
    assert resolved["rewards"] == [
        {"function": f"{workspace}/mine.py:f", "weight": 1},
        {"function": f"{workspace}/task/beside.py:g", "weight": 1},
        {"function": "json_schema", "weight": 1, "schema": f"{workspace}/task/schema.json"},
        *(entry | {"weight": 1} for entry in entries[3:]),
    ]
    monkeypatch.chdir("model")
    Path("saved.yaml").write_text(to_yaml(resolved))
    assert portable(load_recipe("saved.yaml")) == resolved


@pytest.mark.slow
def test_rewards_are_checked_without_torch():
    recipe("rewards: [math, mine.py:f, {function: json_schema, schema: {type: object}}]")
    script = f"import sys; sys.path.insert(0, {str(ROOT)!r}); from finetune.config.recipe import load_recipe;"
    script += "load_recipe('mine.yaml'); print({'torch', 'sympy', 'jsonschema'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "{'jsonschema'}\n"


@pytest.mark.slow
def test_a_run_folder_neither_runs_nor_needs_its_rewards(workspace, monkeypatch):
    run, data = shutil.copytree(ROOT / "tests/formats/v1", workspace / "run"), REFERENCE / "glm-4/data.jsonl"
    base, checkpoint = str(REFERENCE / "glm-4v/model"), run / "checkpoints/step-4"
    config = run / "adapter/adapter_config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"base_model_name_or_path": base}))
    rewards = [{"function": f"{workspace}/{file}:f", "weight": 1} for file in ("mine.py", "gone.py")]
    saved = yaml.safe_load((run / "recipe.yaml").read_text()) | {"rewards": rewards}
    saved["model"]["path"], saved["train"]["objective"] = base, "grpo"
    (run / "recipe.yaml").write_text(to_yaml(saved))
    manifest = Manifest.read(checkpoint)
    manifest.recipe, manifest.identity.base.path = saved, base
    manifest.write(checkpoint)
    for number, folder in enumerate((run, run / "adapter", checkpoint)):
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(b"Hi\n")))
        flags = ["--model", folder, "--max-new-tokens", 1]
        finetune("chat", *flags)
        finetune("eval", "--data", data, *flags)
        finetune("generate", "--input", data, "--output", f"out{number}.jsonl", *flags)
        with api.load(folder) as model:
            assert len(model.generate(["Hi"], api.Sampling(max_new_tokens=1))[0].token_ids) == 1
    finetune("export", run, "--merge", "--out", "merged")
    assert Path("merged/config.json").exists() and not Path("ran").exists()
