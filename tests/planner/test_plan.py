"""`finetune plan`, the same advice in a run, and `finetune doctor`."""

import json
import sys
from functools import partial

import pytest
import torch

from benchmarks import recipe_memory, tensor_peak, workloads
from benchmarks.watch import GIB, our_arguments, our_plan
from finetune.cli import main
from finetune.config.deepspeed_file import load_deepspeed_file
from finetune.config.recipe import load_recipe
from finetune.data.packing import Packer
from finetune.distributed.hardware import Hardware
from finetune.planner.advice import advise
from finetune.planner.memory import MemoryModel
from finetune.planner.plan import Plan
from finetune.training.run_spec import RunSpec
from tests.support.hooks import during_step
from tests.support.results import assert_curve
from tests.support.runs import ROOT, expected, reference_settings, train


@pytest.fixture(scope="module")
def glm4v(tmp_path_factory):
    """The real sizes, and no weights."""
    folder = tmp_path_factory.mktemp("glm4v")
    model = workloads.write_legacy(folder / "model", workloads.GLM_4_9B, workloads.GLM_4V_ENCODER, weights=False)
    return {"model.path": model, "data.train": workloads.write_data(folder / "a.jsonl", [2400, 400] * 8, images=True)}


@pytest.mark.parametrize("gpus", [1, 4])
def test_glm4v_lora_fits_gpus_of_24_gb_as_shipped(glm4v, gpus):
    plan = our_plan(glm4v, "--gpu-memory", 24, "--ranks", gpus, recipe="glm4v_lora.yaml")
    assert plan["fits"] and plan["overrides"] == []
    assert type(plan["device_bytes"]) is int and sum(plan["device"].values()) == plan["device_bytes"] < 22 * GIB
    # The authors' count of a rank-8 adapter's parameters.
    assert plan["checkpoint_bytes"] == 12 * 21_176_320
    # The embedding stays in the files. The vision encoder, the published count less glm-4-9b's, is pinned.
    assert plan["mapped_bytes"] == 2 * 151_552 * 4096 and not plan["keeps_vision_encoder"]
    assert 2 * (13.91e9 - 9.4e9) < plan["pinned_bytes"] < 2 * (13.91e9 - 9.4e9) + GIB


def test_cpu_adams_staging_buffers_are_planned_only_for_a_cpu_that_uses_them(glm4v, monkeypatch):
    def pinned_bytes(capability):
        monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: capability)
        return our_plan(glm4v, "--gpu-memory", 24)["pinned_bytes"]

    assert pinned_bytes("AVX512") - pinned_bytes("AVX2") == 2 * 2 * 2**26


def test_lora_at_stage_two_holds_the_whole_model_on_each_gpu(glm4v):
    plan = our_plan(glm4v | {"deepspeed": "zero2.json"}, "--gpu-memory", 80, "--ranks", 4)
    assert plan["fits"] and plan["device"]["weights"] > 2 * (9.4e9 - 151_552 * 4096)


def test_auto_spends_a_larger_gpu_on_speed(glm4v):
    small, large = (our_plan(glm4v, "--gpu-memory", size, "--ranks", 2) for size in (16, 80))
    assert small["fits"] and small["recomputed_blocks"] > 0 and not small["keeps_gathered"]
    assert large["fits"] and large["recomputed_blocks"] == 0 and large["keeps_gathered"]


@pytest.mark.parametrize(
    ("size", "settings", "overrides"),
    [
        (24, {"train.activation_checkpointing": False}, ["train.activation_checkpointing=auto"]),
        (22, {"train.micro_batch_tokens": 100_000}, ["train.micro_batch_tokens=auto"]),
        (12, {}, ["deepspeed=zero3_offload_all.json"]),
        (48, {"tune.language": "full", "deepspeed": "zero2.json"}, ["deepspeed=zero3_offload.json"]),
    ],
)
def test_the_advised_overrides_fit(glm4v, size, settings, overrides):
    plan = our_plan(glm4v | settings, "--gpu-memory", size)
    assert not plan["fits"] and plan["overrides"] == overrides
    assert our_plan(glm4v | settings | dict(each.split("=") for each in overrides), "--gpu-memory", size)["fits"]


def test_when_nothing_fits_it_says_what_else_to_change(glm4v, capsys):
    assert main(["plan", "--gpu-memory", "2", *our_arguments(glm4v)]) == 0
    output = capsys.readouterr().out
    assert "No setting" in output and "data.max_length" in output and "activations" in output


def test_a_host_that_is_too_small_moves_the_optimizer_to_the_gpus(glm4v):
    recipe = load_recipe("glm4_full.yaml", [f"{key}={value}" for key, value in glm4v.items()])
    spec, hardware = (
        RunSpec.open(recipe, load_deepspeed_file(recipe)),
        Hardware(4, 4, 80 * GIB, 128 * GIB),
    )
    plan = Plan(recipe, spec.zero, spec.model, spec.data.train, hardware, "bf16", torch.bfloat16)
    assert not plan.fits and advise(plan).overrides == ["deepspeed=zero3.json"]


@pytest.mark.parametrize(
    ("section", "complaint"),
    [
        ({"stage3_max_live_parameters": "1000000000", "reduce_bucket_size": "Auto", "sub_group_size": None}, None),
        ({"reduce_bucket_size": "large"}, "reduce_bucket_size is 'large'"),
        ({"offload_param": {"device": "gpu"}}, "offload_param.device is 'gpu'"),
        ({"no_such_key": 1}, "DeepSpeed rejects"),
    ],
)
def test_a_users_deepspeed_file_is_checked(glm4v, tmp_path, capsys, section, complaint):
    (file := tmp_path / "mine.json").write_text(json.dumps({"zero_optimization": {"stage": 3, **section}}))
    status = main(["plan", "--gpu-memory", "24", "--ranks", "2", *our_arguments(glm4v | {"deepspeed": file})])
    assert status == (2 if complaint else 0) and (complaint or "") in capsys.readouterr().err


def test_hpz_is_planned_with_its_second_copy_of_the_weights(glm4v, tmp_path):
    def weights(size):
        file = tmp_path / f"{size}.json"
        file.write_text(json.dumps({"zero_optimization": {"stage": 3, "zero_hpz_partition_size": size}}))
        return our_plan(glm4v | {"deepspeed": file}, "--gpu-memory", 80, "--ranks", 8)["device"]["weights"]

    # In bf16, half of glm-4-9b without its embedding, which stays in the files.
    assert weights(2) - weights(1) == pytest.approx(9.4e9 - 151_552 * 4096, rel=0.01)


def test_a_large_batch_that_does_not_fit_is_packed_and_predicted_only_a_few_times(glm4v, tmp_path, monkeypatch):
    data = workloads.write_data(tmp_path / "a.jsonl", [30, 40, 50, 200] * 1024)
    packed, assign = [], Packer.assign
    monkeypatch.setattr(Packer, "assign", lambda self, step: packed.append(len(step)) or assign(self, step))
    predicted, predict = [], MemoryModel.predict
    monkeypatch.setattr(MemoryModel, "predict", lambda *given: predicted.append(1) or predict(*given))
    settings = glm4v | {"data.train": data, "train.batch_size": 4096, "train.steps": 100}
    assert "No setting" in our_plan(settings, "--gpu-memory", 2)["advice"]
    assert 0 < len(packed) < 30 and len(predicted) < 1500


def test_more_steps_change_no_choice(glm4v):
    keys = ("micro_batch_tokens", "recomputed_blocks", "keeps_gathered")
    plans = [our_plan(glm4v | {"train.batch_size": 3, "train.steps": n}, "--gpu-memory", 24) for n in (1, 500)]
    assert [plans[0][key] for key in keys] == [plans[1][key] for key in keys]


@pytest.mark.parametrize("size", ["0", "-3", "nan", "24GB"])
def test_a_gpu_needs_a_size(size, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["plan", "--recipe", "glm4_lora.yaml", "--gpu-memory", size])
    assert "such as 24" in capsys.readouterr().err


@pytest.mark.slow
def test_the_plan_is_near_the_allocators_own_count(tmp_path):
    model = workloads.write_native(tmp_path / "model", workloads.SMALL)
    settings = {"model.path": model, "data.train": workloads.write_data(tmp_path / "a.jsonl", [500, 300, 200, 100])}
    settings |= {"train.steps": 3, "output.dir": tmp_path / "run"}
    assert our_plan(settings, "--ranks", 2)["device_bytes"] == pytest.approx(tensor_peak.measure(settings, 2), rel=0.15)


@pytest.mark.parametrize("name", sorted(path.stem for path in (ROOT / "recipes").iterdir()))
@pytest.mark.slow
def test_each_recipe_states_its_planned_memory(tmp_path, name):
    assert (ROOT / "recipes" / f"{name}.yaml").read_text() == recipe_memory.with_statement(name, tmp_path)


def _ask_for_too_much():
    torch.empty(1 << 55)


@pytest.mark.slow
def test_running_out_of_memory_gives_overrides_that_continue_the_run(tmp_path):
    settings = reference_settings("glm-4", "lora") | {"output.save_every": 2}
    output = train(tmp_path / "run", settings, status=1, prepare=partial(during_step, 3, 1, _ask_for_too_much))
    assert "Out of memory" in output and "Traceback" not in output
    overrides = output.split(" Add ")[1].split(",")[0].split()
    assert "Resuming" in train(tmp_path / "run", settings | dict(each.split("=") for each in overrides))
    assert_curve(tmp_path / "run", expected("glm-4")["lora"])


def test_doctor_reports_each_subject_and_a_fix_for_each_problem(monkeypatch, tmp_path, capsys):
    (tmp_path / "file").touch()
    monkeypatch.setenv("CXX", "/no/compiler")
    monkeypatch.setenv("FINETUNE_CACHE", str(tmp_path / "file" / "cache"))
    assert main(["doctor", "--json"]) == 0
    checks = {check["subject"]: check for check in json.loads(capsys.readouterr().out)["checks"]}
    assert checks.keys() >= {"deepspeed", "transformers", "devices", "bf16", "CUDA", "memory"}
    assert checks["torch"]["found"] in torch.__version__ and not checks["torch"]["fix"]
    assert "g++" in checks["compiler"]["fix"] and "libaio-dev" in checks["async I/O"]["fix"]
    assert "FINETUNE_CACHE" in checks["disk"]["fix"]


def test_doctor_names_a_library_that_does_not_import(monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "peft", None)
    assert main(["doctor"]) == 1
    assert "pip install --force-reinstall 'peft" in capsys.readouterr().out
