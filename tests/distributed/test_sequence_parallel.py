"""Ranks that share each sequence, against the authors' curves, transformers, and one rank."""

import json
import re
from functools import partial

import pytest
import torch

from benchmarks import recipe_memory
from benchmarks.watch import our_plan
from finetune.distributed.parallel_dims import ParallelDims
from tests.support.data import write
from tests.support.families import TEXT_TYPES, VISION_TYPES, plain_loss, write_family
from tests.support.family_case import RATE, Case
from tests.support.inference import finetune, reference_rows
from tests.support.native import CONVERSATIONS, write_native
from tests.support.oracle import plain_curve
from tests.support.results import assert_curve, metrics, repeatable_metrics
from tests.support.runs import CASES, REFERENCE, expected, reference_settings, train, write_conversations

slow = partial(pytest.param, marks=pytest.mark.slow)
FULL = {f"tune.{part}": "full" for part in ("language", "projector", "vision")}
TILES = {"train.activation_checkpointing": "offload"}


def shared(ranks):
    return {"parallel.sequence": ranks}


def assert_same_metrics(run, other):
    assert repeatable_metrics(run) == [pytest.approx(line, rel=2e-4, abs=1e-6) for line in repeatable_metrics(other)]


@pytest.mark.parametrize(
    ("case", "mode"),
    [
        (pytest.param if (case, mode) == ("glm-4v", "full") else slow)(case, mode)
        for case in CASES
        for mode in ("lora", "full")
    ],
)
def test_the_reference_curves_across_resumes_that_change_the_layout(tmp_path, case, mode):
    run, settings = tmp_path / "run", reference_settings(case, mode)
    said = train(run, settings | shared(2) | {"train.steps": 3}, 2, by_block=True)
    assert "each sequence shared by 2 ranks" in said and "packed into" in said and "on each rank)" in said
    train(run, settings | shared(2) | TILES | {"train.steps": 6}, 4)
    assert "shared by" not in train(run, settings, 1)
    assert_curve(run, expected(case)[mode])


def test_a_frozen_encoder_evaluation_and_generation(tmp_path):
    settings = reference_settings("glm-4v", "lora") | {"data.eval": REFERENCE / "glm-4v/data.jsonl"}
    settings |= {"train.eval_generate": True, "train.eval_max_new_tokens": 4}
    train(tmp_path / "shared", settings | shared(2))
    assert_curve(tmp_path / "shared", expected("glm-4v")["lora"])
    train(tmp_path / "alone", settings, ranks=1)
    assert "eval_rouge_l" in metrics(tmp_path / "shared")[-1]
    assert_same_metrics(tmp_path / "shared", tmp_path / "alone")


def test_6_query_heads_in_3_groups_with_a_vision_encoder_of_4(tmp_path):
    """2 ranks cut a group of heads in two, 3 do not divide the encoder's, and images straddle the slices."""
    sizes = {"hidden_size": 96, "num_attention_heads": 6, "num_key_value_heads": 3}
    case = Case(tmp_path, "glm4v", sizes=sizes, encoder={"num_heads": 4, "hidden_size": 32})
    for steps, ranks in ((2, 2), (4, 3)):
        train(case.run, case.settings | FULL | shared(ranks) | {"train.steps": steps}, ranks, by_block=True)
    assert_curve(case.run, plain_curve(case.load(), lambda each: plain_loss(each, case.rows), 4, RATE))


@pytest.mark.parametrize(
    "model_type",
    [(pytest.param if t == "glm_moe_dsa" else slow)(t) for t in TEXT_TYPES | VISION_TYPES if t != "glm5_next"],
)
def test_each_native_family_with_its_experts_spread_too(tmp_path, model_type):
    case, has_experts = Case(tmp_path, model_type), "moe" in model_type
    experts = ["experts.down_proj", "experts.gate_up_proj"] if has_experts else None
    model = case.with_adapter(case.load(), lambda _: True, target_parameters=experts)
    settings = case.settings | shared(2) | {"tune.vision": "lora", "tune.projector": "lora"}
    settings |= {"parallel.experts": 2 if has_experts else 1}
    train(case.run, settings | {"train.steps": 2, "train.micro_batch_tokens": 24})
    train(case.run, settings | TILES, by_block=True)
    assert_curve(case.run, plain_curve(model, lambda each: plain_loss(each, case.rows), 4, RATE))


@pytest.mark.parametrize(
    "changes",
    [
        {"train.objective": "dpo", "train.micro_batch_tokens": 16},
        slow({"train.objective": "dpo", "model.quantize": "nf4", **TILES}),
        slow({"train.objective": "orpo", "data.packing": False}),
        slow({"train.objective": "simpo", "deepspeed": "zero2.json"}),
    ],
    ids=str,
)
def test_preference_objectives(tmp_path, changes):
    data = write(tmp_path / "pairs.jsonl", [row | {"rejected": "No."} for row in reference_rows("glm-4v")])
    settings = reference_settings("glm-4v", "lora") | {"data.train": data, "data.eval": data, "train.steps": 3}
    train(tmp_path / "shared", settings | changes | shared(2))
    train(tmp_path / "alone", settings | changes, ranks=1)
    assert_same_metrics(tmp_path / "shared", tmp_path / "alone")


@pytest.mark.slow
def test_a_slice_with_no_supervised_token_in_another_architecture(tmp_path):
    write_native(tmp_path / "base", "llama", head_dim=16)
    data = write_conversations(tmp_path / "a.jsonl", [["Why? " * 20, "So."]])
    settings = {"model.path": tmp_path / "base", "data.train": data, "train.steps": 3, "tune.language": "full"}
    train(tmp_path / "shared", settings | shared(2), by_block=True)
    train(tmp_path / "alone", settings, ranks=1)
    assert_same_metrics(tmp_path / "shared", tmp_path / "alone")


@pytest.mark.parametrize("stage", [2, slow(3)])
def test_ranks_with_other_numbers_of_tiles_reduce_their_gradients_in_one_order(tmp_path, stage):
    write_family(tmp_path / "base", "glm4")
    data = write_conversations(tmp_path / "a.jsonl", [["Why? " * 20, "So."], ["Hi", "Yes."]])
    settings = {"model.path": tmp_path / "base", "data.train": data, "train.steps": 3, "tune.language": "full"}
    small_buckets = {"deepspeed": {"zero_optimization": {"stage": stage, "reduce_bucket_size": 3000}}}
    assert "blocks in tiles" in train(tmp_path / "tiled", settings | TILES | small_buckets)
    train(tmp_path / "alone", settings, ranks=1)
    assert_same_metrics(tmp_path / "tiled", tmp_path / "alone")


def _record_log_probs(folder):
    from finetune.objectives.sft import SFT

    loss = SFT.loss

    def recorded(self, outputs, batch):
        by_sample = [outputs.log_probs[batch.sample_ids == n].tolist() for n in batch.sample_ids.unique()]
        with (folder / f"rank-{torch.distributed.get_rank()}.json").open("w") as file:
            json.dump(by_sample, file)
        return loss(self, outputs, batch)

    SFT.loss = recorded


@pytest.mark.parametrize(
    ("model_type", "ranks", "changes"),
    [("glm_moe_dsa", 2, {}), slow("glm4", 2, TILES), slow("glm4_moe_lite", 2, {}), slow("glm_moe_dsa", 1, TILES)],
)
def test_changing_one_packed_conversation_does_not_move_the_others(tmp_path, model_type, ranks, changes):
    case, found = Case(tmp_path, model_type), []
    # Both versions have one length, so the packing stays the same. The longest conversation is packed first.
    for name, first in (("one", "a" * 21), ("other", "z" * 21)):
        (folder := tmp_path / name).mkdir()
        data = write_conversations(folder / "a.jsonl", [[first * 9, first], *CONVERSATIONS])
        settings = case.settings | {"data.train": data, "train.steps": 1, "train.micro_batch_tokens": 1000}
        train(folder / "run", settings | shared(ranks) | changes, ranks, prepare=partial(_record_log_probs, folder))
        found.append(json.loads((folder / "rank-0.json").read_text()))
    unmoved = [one == pytest.approx(other, abs=1e-5) for one, other in zip(*found, strict=True)]
    assert sorted(unmoved) == [False] + [True] * len(CONVERSATIONS)


def _record_layouts(path):
    from finetune.training import trainer

    train_step = trainer.train_step

    def recorded(model, objective, batch, *others):
        if model.group.rank == 0:
            with path.open("a") as file:
                print(batch.tokens, batch.dims.sequence, batch.micro_batches[0].tier, file=file)
        return train_step(model, objective, batch, *others)

    trainer.train_step = recorded


def test_auto_shares_only_the_step_that_has_the_long_conversation(tmp_path, capsys):
    case = Case(tmp_path, "glm4", sizes={"max_position_embeddings": 4096})
    data = write_conversations(tmp_path / "a.jsonl", [["Why? " * 400, "So."], *CONVERSATIONS * 3][:8])
    settings = case.settings | {"data.train": data, "train.batch_size": 2, "model.dtype": "fp32"}

    def plan(changes):
        given = [f"{key}={value}" for key, value in (settings | changes).items()]
        finetune("plan", "--recipe", "glm4_lora.yaml", *given, "--ranks", 2, "--json")
        return json.loads(capsys.readouterr().out)

    least = plan(shared(1) | {"train.device_memory_gib": 1e-6})["device_bytes"]
    settings["train.device_memory_gib"] = 0.99 * least / 2**30
    assert plan({})["sequence_ranks"] == 2 and plan({})["fits"]
    said = train(tmp_path / "auto", settings, prepare=partial(_record_layouts, tmp_path / "layouts"))
    assert re.search(r"shorter +steps with no conversation over \d+ tokens", said)
    steps = [tuple(map(int, line.split())) for line in (tmp_path / "layouts").read_text().splitlines()]
    assert sorted((tokens > 2000, ranks, tier) for tokens, ranks, tier in steps) == [(False, 1, 1)] * 3 + [(True, 2, 0)]
    train(tmp_path / "alone", settings | {"train.device_memory_gib": "null"}, ranks=1)
    assert_same_metrics(tmp_path / "auto", tmp_path / "alone")


@pytest.mark.parametrize(
    ("model_type", "ranks", "count", "message"),
    [
        (
            "glm4",
            4,
            4,
            "must divide both the 4 ranks and the decoder's 2 query heads. The values that work are auto, 1, 2",
        ),
        ("glm4", 3, 2, "The values that work are auto, 1."),
        ("glm5_next", 2, 2, "parallel.sequence is 2, but model.path is a glm5_next model, whose linear attention"),
    ],
)
def test_an_impossible_layout_is_named(tmp_path, capsys, model_type, ranks, count, message):
    given = [f"{key}={value}" for key, value in (Case(tmp_path, model_type).settings | shared(count)).items()]
    finetune("plan", "--recipe", "glm4_lora.yaml", *given, "--ranks", ranks, "--gpu-memory", 24, status=2)
    assert message in " ".join(capsys.readouterr().err.split())


@pytest.mark.slow
def test_the_advice_says_when_more_gpus_cannot_share_a_conversation(tmp_path):
    target = recipe_memory.RECIPES["glm53_flash_lora"]._replace(length=131_072)
    settings = recipe_memory.write_inputs("glm53_flash_lora", target, tmp_path) | {"data.max_length": target.length}
    plan = our_plan(settings, "--ranks", 8, "--gpu-memory", 80, recipe="glm53_flash_lora.yaml")
    assert not plan["fits"] and "more GPUs cannot share them" in plan["advice"] and "nf4" not in plan["advice"]


@pytest.mark.parametrize(
    ("fields", "setting", "message"),
    [({}, "data.packing=false", "data.packing=false"), ({"sliding_window": 4}, "data.packing=true", "sliding window")],
)
def test_attention_that_is_not_ours_cannot_be_shared(tmp_path, capsys, fields, setting, message):
    write_native(tmp_path / "base", "mistral", head_dim=16, **{"sliding_window": None} | fields)
    given = [
        f"model.path={tmp_path / 'base'}",
        f"data.train={write_conversations(tmp_path / 'a.jsonl', CONVERSATIONS)}",
    ]
    finetune("plan", "--recipe", "glm4_lora.yaml", *given, setting, "parallel.sequence=2", "--ranks", 2, status=2)
    assert re.search(f"parallel.sequence is 2, but .*{message}", " ".join(capsys.readouterr().err.split()))


def test_adjacent_ranks_share_a_data_rank():
    dims = ParallelDims(data=3, sequence=2)
    assert [dims.data_rank(rank) for rank in range(6)] == [0, 0, 1, 1, 2, 2]
