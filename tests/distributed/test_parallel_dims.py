"""Nothing outside `distributed/` takes a rank for a data-parallel rank."""

from dataclasses import replace

import pytest

from finetune.distributed.parallel_dims import ParallelDims
from tests.support.results import assert_curve, metrics
from tests.support.runs import REFERENCE, expected, reference_settings, train


def _share_each_micro_batch():
    from finetune.training import run

    join_group = run.join_group
    run.join_group = lambda: replace(join_group(), dims=ParallelDims(data=1, sequence=2))


@pytest.mark.parametrize(("mode", "by_block"), [("lora", False), ("full", True)])
def test_two_ranks_in_one_data_parallel_group_train_and_evaluate_as_one_rank(tmp_path, mode, by_block):
    settings = reference_settings("glm-4", mode) | {"data.eval": REFERENCE / "glm-4/data.jsonl"}
    settings |= {"train.eval_generate": True, "train.eval_max_new_tokens": 8}
    train(tmp_path / "shared", settings, by_block=by_block, prepare=_share_each_micro_batch)
    assert_curve(tmp_path / "shared", expected("glm-4")[mode])
    train(tmp_path / "alone", settings, ranks=1)
    shared, alone = (
        {
            key: value
            for key, value in metrics(tmp_path / name)[-1].items()
            if key.startswith("eval_") and value is not None
        }
        for name in ("shared", "alone")
    )
    assert shared == pytest.approx(alone, rel=1e-4) and "eval_rouge_l" in shared


def test_adjacent_ranks_share_a_data_rank():
    dims = ParallelDims(data=3, sequence=2)
    assert [dims.data_rank(rank) for rank in range(dims.world_size)] == [0, 0, 1, 1, 2, 2]
