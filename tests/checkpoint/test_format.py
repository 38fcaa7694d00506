"""Resharding, and the stored fixture of each format version."""

import json
import shutil
import tempfile
from itertools import pairwise
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from finetune.checkpoint.manifest import FORMAT_VERSION, Manifest
from finetune.checkpoint.saved_rollout import load_rollout, save_rollout
from finetune.checkpoint.shards import Checkpoint, check_coverage, shard_name, write_shard
from finetune.cli import main
from finetune.distributed.zero.slices import KINDS, TensorRange, local_range
from finetune.errors import UserError
from tests.support.results import assert_curve, tensors_in
from tests.support.runs import ROOT, expected, reference_settings, train

FIXTURES = ROOT / "tests/formats"


def stage3_ranges(sizes, rank, ranks):
    place = {"ds_id": 0, "ds_zero_partition_rank": rank, "ds_zero_partition_world_size": ranks}
    return [TensorRange(name, *local_range(SimpleNamespace(ds_numel=size, **place))) for name, size in sizes.items()]


def stage2_ranges(sizes, rank, ranks):
    share, ends = -(-sum(sizes.values()) // ranks), torch.tensor([0, *sizes.values()]).cumsum(0).tolist()
    return [
        TensorRange(name, max(rank * share, first) - first, min((rank + 1) * share, last) - first)
        for name, (first, last) in zip(sizes, pairwise(ends), strict=True)
    ]


def divide(sizes, layout):
    stage, ranks = layout
    return [[part for part in stage(sizes, rank, ranks) if part.stop > part.start] for rank in range(ranks)]


_layouts = st.tuples(st.sampled_from([stage3_ranges, stage2_ranges]), st.integers(1, 9))


@given(st.lists(st.integers(1, 40), min_size=1, max_size=5), _layouts, _layouts)
def test_any_division_reads_what_any_other_wrote(lengths, writers, readers):
    sizes = {f"tensor.{index}": length for index, length in enumerate(lengths)}
    torch.manual_seed(0)
    state = {(name, kind): torch.randn(size) for name, size in sizes.items() for kind in KINDS}
    manifest = Manifest.read(FIXTURES / "v1/checkpoints/step-4")
    manifest.identity.tensors = {name: (size,) for name, size in sizes.items()}
    with tempfile.TemporaryDirectory() as name:
        folder, manifest.files = Path(name), {}
        for rank, ranges in enumerate(divide(sizes, writers)):
            tensors = (state[part.name, kind][part.start : part.stop] for part in ranges for kind in KINDS)
            manifest.files[shard_name(rank)] = write_shard(folder / shard_name(rank), ranges, tensors)
        check_coverage(manifest)
        manifest.write(folder)
        checkpoint = Checkpoint.open(folder)
        checkpoint.verify()
        parts = [part for ranges in divide(sizes, readers) for part in ranges]
        for (name, kind), whole in state.items():
            pieces = [checkpoint.read(name, part.start, part.stop, kind) for part in parts if part.name == name]
            assert torch.equal(torch.cat(pieces), whole)


@pytest.mark.parametrize("version", range(1, FORMAT_VERSION + 1))
def test_a_stored_run_of_each_version_exports_and_trains_on(tmp_path, version):
    """Each fixture is the first four steps of the glm-4v reference LoRA curve, on two ranks."""
    run, settings = shutil.copytree(FIXTURES / f"v{version}", tmp_path / "run"), reference_settings("glm-4v", "lora")
    assert main(["export", str(run), "--out", str(tmp_path / "adapter")]) == 0
    torch.testing.assert_close(tensors_in(tmp_path / "adapter"), tensors_in(run / "adapter"), rtol=0, atol=0)
    assert "step-4" in train(run, settings, ranks=1)
    assert_curve(run, expected("glm-4v")["lora"])


def test_a_later_format_is_refused_and_not_taken_for_damage(tmp_path):
    manifest = Manifest.read(FIXTURES / "v1/checkpoints/step-4")
    manifest.format_version = FORMAT_VERSION + 1
    manifest.write(tmp_path)
    with pytest.raises(UserError, match="Upgrade glm-finetune") as caught:
        Manifest.read(tmp_path)
    assert type(caught.value) is UserError
    assert json.loads((tmp_path / "manifest.json").read_text())["format_version"] == FORMAT_VERSION + 1


def test_a_run_whose_data_an_earlier_release_misread_says_why_and_still_exports(tmp_path):
    run = shutil.copytree(FIXTURES / "v1", tmp_path / "run")
    data = ROOT / "tests/cases/loss-scale-zero/data.jsonl"
    said = train(run, reference_settings("glm-4v", "lora") | {"data.train": data}, ranks=1, status=2)
    assert "an earlier release began this run" in said and "loss_scale" in said
    base = ["--base", str(ROOT / "tests/reference/glm-4v/model")]
    assert main(["export", str(run), "--out", str(tmp_path / "out"), *base]) == 0 and tensors_in(tmp_path / "out")


def test_a_rollout_that_format_1_has_stored():
    stored = (ROOT / "tests/formats/v1-rollout.txt").read_text().strip()
    rollout = load_rollout(stored)
    assert (rollout.conversations, rollout.replies, rollout.is_cut_off.tolist()) == (
        [3],
        [[5, 6], [7]],
        [[True, False]],
    )
    assert rollout.rewards.nan_to_num(-9).tolist() == [[1, -9]] and rollout.scores["length"][0, 0] == 2
    assert rollout.log_probs["old"].tolist() == [-1, -2, -3] and (rollout.entropy, rollout.temperature) == (4.5, 0.8)
    assert save_rollout(rollout) == stored
