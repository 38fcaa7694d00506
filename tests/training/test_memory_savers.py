"""What stays out of the engine, in the files or gathered, and that none of it moves the curve."""

import json
import math
import os
import shutil
import tempfile
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import save_file

from finetune.storage.tensor_cache import TensorCache
from tests.support.results import assert_curve, fingerprint, metrics, tensors_in
from tests.support.runs import REFERENCE, expected, reference_settings, train


def _observe(log):
    """After each step, log what rank 0 has gathered and sent through the vision encoder, and what it holds."""
    from deepspeed import comm

    from finetune.distributed.zero import flat
    from finetune.models.frozen_encoder import FrozenEncoder
    from finetune.training.trainer import Trainer

    advance, encode = Trainer._advance, FrozenEncoder.__call__
    counts = {"gathered": 0, "images": 0}

    def counting(gather):
        def counting_gather(whole, *others, **options):
            counts["gathered"] += whole.numel()
            return gather(whole, *others, **options)

        return counting_gather

    def counting_encode(self, pixels, grids):
        counts["images"] += len(pixels)
        return encode(self, pixels, grids)

    def advance_and_note(self, *arguments):
        line = advance(self, *arguments)
        maps = [entry.split() for entry in Path("/proc/self/maps").read_text().splitlines() if ".safetensors" in entry]
        files = [range(*(int(end, 16) for end in entry[0].split("-"))) for entry in maps]
        held = dict(self.engine.model.model.named_parameters())
        slices = {name: getattr(p, "ds_tensor", p) for name, p in held.items()}
        mapped = [name for name, own in slices.items() if any(own.data_ptr() in file for file in files)]
        modules = self.engine.model.modules()
        counts["hooks"] = sum(len(module._forward_hooks) + len(module._forward_pre_hooks) for module in modules)
        trained = sum(map(math.prod, self.spec.model.trained.values()))
        if self.group.rank == 0:
            with log.open("a") as file:
                file.write(json.dumps(counts | {"held": list(held), "mapped": mapped, "trained": trained}) + "\n")
        counts.update(gathered=0, images=0)
        return line

    Trainer._advance, FrozenEncoder.__call__ = advance_and_note, counting_encode
    # DeepSpeed gathers through the first, and the flat adapters through the second.
    comm.allgather_fn = counting(comm.allgather_fn)
    flat.dist = SimpleNamespace(**vars(flat.dist))
    flat.dist.all_gather_into_tensor = counting(flat.dist.all_gather_into_tensor)


def observed(run, settings, ranks=2, **options):
    log = run.with_suffix(".observed")
    output = train(run, settings, ranks, prepare=partial(_observe, log), **options)
    return output, [json.loads(line) for line in log.read_text().splitlines()]


@pytest.mark.parametrize(("mode", "ranks"), [("lora", 1), ("lora", 3), ("full", 2)])
def test_with_room_the_weights_stay_gathered(tmp_path, mode, ranks):
    settings = reference_settings("glm-4v", mode) | {"train.micro_batch_tokens": 60, "train.eval_every": 3}
    settings |= {"data.eval": settings["data.train"]}
    output, steps = observed(tmp_path / "run", settings, ranks)
    assert_curve(tmp_path / "run", expected("glm-4v")[mode])
    assert steps[-1]["hooks"] == 0
    if ranks > 1:
        assert "weights kept gathered" in output
        # Only what the update changed, once, with some padding.
        assert steps[-1]["trained"] <= steps[-1]["gathered"] < 1.1 * steps[-1]["trained"]


def test_without_room_auto_recomputes_and_gathers_by_block(tmp_path):
    settings = reference_settings("glm-4v", "lora") | {"train.device_memory_gib": 1e-5}
    output = train(tmp_path / "run", settings, 3)
    assert "activation checkpointing with offload" in output
    assert output.index("will probably not fit") < output.index("step 1/")
    assert_curve(tmp_path / "run", expected("glm-4v")["lora"])


def test_frozen_parts_are_outside_the_engine_or_on_the_files_own_pages(tmp_path):
    settings = reference_settings("glm-4v", "lora") | {"deepspeed": "zero3_offload_all.json"}
    # Only weights that are stored in the dtype of the run can be used where they lie.
    model = shutil.copytree(settings["model.path"], tmp_path / "model", ignore=shutil.ignore_patterns("model*"))
    widened = {name: tensor.float() for name, tensor in tensors_in(settings["model.path"]).items()}
    save_file(widened, model / "model.safetensors")
    last = observed(tmp_path / "run", settings | {"model.path": model}, by_block=True)[1][-1]
    assert not [name for name in last["held"] if "vision" in name or "embedding" in name]
    assert last["mapped"] == last["held"]
    assert_curve(tmp_path / "run", expected("glm-4v")["lora"])


@pytest.mark.parametrize("projector", ["frozen", "full"])
def test_an_image_goes_through_a_frozen_encoder_once(tmp_path, projector):
    settings = reference_settings("glm-4v", "lora") | {"train.steps": 3, "tune.projector": projector}
    rows = map(json.loads, (REFERENCE / "glm-4v/data.jsonl").read_text().splitlines())
    images = len({turn["image"] for row in rows for turn in row["messages"] if turn.get("image")})

    def through_the_encoder(name, **changes):
        _, steps = observed(tmp_path / name, settings | changes, 1, env={"FINETUNE_CACHE": str(tmp_path / "cache")})
        assert not [name for name in steps[0]["held"] if "vision.transformer" in name]
        assert fingerprint(tmp_path / name) == fingerprint(tmp_path / "first")
        return [step["images"] for step in steps]

    assert through_the_encoder("first") == [images, 0, 0]
    damaged = min((tmp_path / "cache/features").glob("*.tensor"))
    damaged.write_bytes(damaged.read_bytes()[:-1] + b"?")
    assert through_the_encoder("second") == [1, 0, 0]
    assert through_the_encoder("uncached", **{"data.feature_cache_gib": 0}) == [images] * 3


def test_with_only_the_projector_trained_a_pass_needs_no_image(tmp_path):
    settings = reference_settings("glm-4v", "full") | {"tune.language": "frozen", "tune.vision": "frozen"}
    train(tmp_path / "packed", settings | {"train.steps": 3}, 2)
    train(tmp_path / "alone", settings | {"train.steps": 3, "data.packing": False}, 1)
    assert_curve(tmp_path / "alone", metrics(tmp_path / "packed"))


@given(st.lists(st.tuples(st.integers(0, 2), st.integers(0, 9)), max_size=25), st.integers(0, 3000))
def test_the_cache_keeps_its_bound_and_gives_back_what_it_got(actions, bound):
    with tempfile.TemporaryDirectory() as name:
        caches = [TensorCache(Path(name), bound) for _ in range(2)]
        for who, key in actions:
            if who == 2:
                caches[key % 2] = TensorCache(Path(name), bound)
                continue
            values = torch.full([key, 20], float(key))
            caches[who].put(str(key), values)
            found = caches[1 - who].get(str(key))
            assert found is None or torch.equal(found, values)
            assert sum(file.stat().st_size for file in Path(name).glob("*.tensor")) <= bound


def test_a_full_cache_gives_up_only_what_this_run_has_not_used(tmp_path):
    values, bound = torch.ones(1000), 9000
    for key in "ab":
        TensorCache(tmp_path, bound).put(key, values)
        os.utime(tmp_path / f"{key}.tensor", (1, 1))
    cache = TensorCache(tmp_path, bound)
    cache.get("a")
    cache.put("c", values)
    cache.put("d", values)
    assert [key for key in "abcd" if cache.get(key) is not None] == ["a", "c"]


def test_a_cache_that_cannot_be_written_is_no_error(tmp_path):
    (tmp_path / "file").touch()
    cache = TensorCache(tmp_path / "file" / "features", 10_000)
    cache.put("a", torch.ones(3))
    assert cache.get("a") is None
