"""Each key of `zero_optimization` is in force, is named as unused, or is refused with a reason."""

import json
import re
from dataclasses import replace

import pytest
from deepspeed.runtime.zero.config import DeepSpeedZeroConfig
from hypothesis import given
from hypothesis import strategies as st

from finetune.config.deepspeed_file import ModelSizes, engine_config, load_deepspeed_file
from finetune.config.recipe import load_recipe
from finetune.config.zero_keys import KEYS, read_zero_section
from finetune.errors import UserError
from tests.support.runs import REFERENCE, ROOT, arguments, reference_settings
from tests.support.zero_schema import SPELLINGS, section_with

SIZES = ModelSizes(trained=5000, largest_tensor=1000, largest_block=3000, largest_resident=10)
REFUSED = {"compute_grad_norm", "legacy_stage1", "zenflow", "reflow"}


@pytest.fixture
def read(tmp_path):
    """Return the file, and its `zero_optimization` as DeepSpeed reads it from the engine's config."""

    def read_section(section, sizes=SIZES):
        settings = reference_settings("glm-4", "full") | {"deepspeed": {"zero_optimization": section}}
        _, name, *overrides = arguments(tmp_path / "run", settings)
        recipe = load_recipe(name, overrides)
        file = load_deepspeed_file(recipe)
        return file, DeepSpeedZeroConfig(**engine_config(file, recipe, "fp32", sizes, 2)["zero_optimization"])

    return read_section


def _dump(config):
    return config.model_dump(warnings=False)


@pytest.mark.parametrize("stage", [2, 3])
@pytest.mark.parametrize("spelling", SPELLINGS)
def test_each_key_is_in_force_or_named_or_refused(read, spelling, stage):
    for device in ("cpu", "nvme") if spelling.startswith("offload") and stage == 3 else ("cpu",):
        section = section_with(spelling, stage, device)
        if spelling in REFUSED:
            with pytest.raises(UserError, match=rf"run\.json: remove {spelling}, because \w+"):
                read(section)
            continue
        file, found = read(section)
        # A section that is unused as a whole is named as a whole.
        named = set(re.findall(r"zero_optimization\.([\w.]*\w)", "".join(file.notes())))
        if named & {spelling, spelling.partition(".")[0]}:
            continue
        # What the key changes in DeepSpeed's reading of the bare file has the same value in the engine.
        wanted, plain = _dump(DeepSpeedZeroConfig(**section)), _dump(DeepSpeedZeroConfig(stage=stage))
        changed = [name for name in plain if wanted.get(name, plain[name]) != plain[name]]
        assert changed or spelling == "overlap_comm"
        for name in changed:
            inner = spelling.partition(".")[2]
            value, expected = _dump(found)[name], wanted[name]
            assert value[inner] == expected[inner] if inner else value == expected


def test_the_table_has_deepspeeds_keys():
    names = {field.alias or name for name, field in DeepSpeedZeroConfig.model_fields.items()}
    nested = {spelling for spelling in SPELLINGS if spelling.startswith("offload")}
    assert KEYS.keys() | {"cpu_offload", "cpu_offload_param"} == names | nested


def test_keys_without_the_prefix_are_in_force_and_settle_the_gathering(read):
    case = json.loads((ROOT / "tests/cases/zero-key-without-prefix/ds.json").read_text())
    file, found = read(case["zero_optimization"])
    assert (found.max_live_parameters, found.max_reuse_distance) == (0, 0)
    assert not file.leaves_gathering_open() and not file.notes()


def test_the_planner_sees_the_older_offload_flags(read):
    file, _ = read({"stage": 3, "cpu_offload": "true", "cpu_offload_param": True})
    assert (file.offload("optimizer"), file.offload("param")) == ("cpu", "cpu")
    assert read({"stage": 3, "cpu_offload": "false"})[0].offload("optimizer") is None


def test_stage_2_says_that_it_does_not_swap(read):
    file, _ = read({"stage": 2, "offload_optimizer": {"device": "nvme"}})
    assert file.offload("optimizer") == "cpu" and "cannot swap to NVMe" in file.notes()[0]


def test_gradients_are_quantized_only_between_machines(read):
    file, found = read({"stage": 3, "zero_quantized_gradients": True})
    assert found.zero_quantized_gradients and "changes the loss" in file.notes()[0]
    assert not file.allows_flat_adapters(1) and file.on_one_machine().allows_flat_adapters(1)
    (note,) = file.on_one_machine().notes()
    assert "not used: zero_optimization.zero_quantized_gradients" in note


def test_a_refused_flag_may_keep_its_default(read):
    section = {"zero_quantized_weights": False, "legacy_stage1": "false", "compute_grad_norm": 1, "zenflow": None}
    assert not read({"stage": 3, **section})[0].notes()


@pytest.mark.parametrize(
    ("section", "complaint"),
    [
        ({"max_live_parameters": 1, "stage3_max_live_parameters": 2}, "are one setting"),
        ({"max_live_parameters": "many"}, ": max_live_parameters is 'many'"),
        ({"reduce_bucket_size": 0}, "Set it to 1 or more"),
        ({"overlap_comm": "perhaps"}, "true or false"),
        ({"cpu_offload": "perhaps"}, "true or false"),
        ({"cpu_offload": True, "offload_optimizer": {"device": "nvme"}}, "older form of offload_optimizer"),
        ({"zero_hpz_partition_size": 2, "offload_param": {"device": "nvme"}}, "second copy of the weights on NVMe"),
        ({"offload_optimizer": {"device": "nvme", "buffer_count": 0}}, "Set it to 1 or more"),
    ],
)
def test_a_setting_that_cannot_work_is_refused(read, section, complaint):
    with pytest.raises(UserError, match=complaint):
        read({"stage": 3, **section})


def test_a_swap_buffer_must_hold_the_largest_slice_that_is_swapped(read):
    section = {"stage": 3, "offload_param": {"device": "nvme", "buffer_size": 499}}
    assert read(section)[1].offload_param.buffer_size == 499
    with pytest.raises(UserError, match="which has 1000000 elements"):
        read(section, replace(SIZES, largest_tensor=2_000_000))


def test_hpz_groups_must_divide_the_ranks(read):
    file, _ = read({"stage": 3, "zero_hpz_partition_size": 2})
    recipe = load_recipe("glm4_lora.yaml", [f"data.train={REFERENCE / 'glm-4' / 'data.jsonl'}"])
    for ranks in (1, 2, 4):
        file.check_counts(recipe, ranks, steps=1)
    with pytest.raises(UserError, match="3 ranks do not divide"):
        file.check_counts(recipe, 3, steps=1)


_values = st.one_of(
    st.booleans(),
    st.integers(),
    st.floats(),
    st.sampled_from(["", "no", "1e9", "inf", "none", "cpu"]),
    st.lists(st.integers(), max_size=1),
)


@given(st.sampled_from([2, 3]), st.sampled_from(sorted(SPELLINGS)), _values)
def test_no_value_ends_in_a_traceback_or_is_lost(stage, spelling, value):
    section, (outer, _, inner) = section_with(spelling, stage), spelling.partition(".")
    (section[outer] if inner else section)[inner or outer] = value
    zero = read_zero_section(section)
    assert zero.problems or zero.unused or len(zero.settings) > 1 or outer.startswith("cpu_offload") or value == "none"
