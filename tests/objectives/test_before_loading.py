"""What GRPO and distillation refuse, and what they plan, before any weight loads."""

import json
from dataclasses import replace

import pytest

from benchmarks import recipe_memory
from benchmarks.watch import GIB, our_plan
from finetune.config.deepspeed_file import load_deepspeed_file
from finetune.config.recipe import load_recipe
from finetune.errors import UserError
from finetune.models.frozen_spec import check_vocabulary
from finetune.training.run_spec import RunSpec
from tests.support.oracle import open_model
from tests.support.rollouts import write_model, write_prompts
from tests.support.runs import REFERENCE

GRPO, DISTILL = "train.objective=grpo rewards=length", "train.objective=distill"


def recipe_with(overrides):
    common = [f"model.path={REFERENCE / 'glm-4/model'}", f"data.train={REFERENCE / 'glm-4/data.jsonl'}"]
    return load_recipe("glm4_lora.yaml", [*common, *overrides.split()])


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("rewards=length", "rewards has no effect under sft"),
        ("rollout.samples=4", "rollout.samples has no effect under sft"),
        (f"{GRPO} teacher.path=a/b", "teacher.path has no effect under grpo"),
        (f"{DISTILL} teacher.path=a/b train.clip=[0.1,0.1]", "train.clip has no effect under distill"),
        ("train.objective=grpo", "is grpo, which needs rewards"),
        (f"{GRPO} rollout.samples=1", "rollout.samples is 1, but GRPO compares"),
        (f"{GRPO} data.eval_fraction=0.5 train.best_metric=loss", "not measured on sampled replies. Use reward"),
        ("data.eval_fraction=0.5 train.best_metric=kl", "is measured against a teacher"),
        ("train.objective=dpo train.beta=0", "train.beta is 0, with which dpo learns nothing"),
        (DISTILL, "is distill, which needs a teacher"),
        (f"{DISTILL} teacher.path=/no/such/model", "teacher.path: .*/no/such/model"),
        (f"{DISTILL} teacher.path=a/b model.trust_remote_code=true", "distill needs ours"),
    ],
)
def test_keys_that_conflict(overrides, message):
    with pytest.raises(UserError, match=message):
        recipe_with(overrides)


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("teachers")
    write_model(folder / "student", "glm4v")
    write_model(folder / "text", "glm4")
    write_model(folder / "larger", "glm4", vocab_size=300)
    write_model(folder / "short", "glm4", max_position_embeddings=100)
    file = write_model(folder / "swapped", "glm4") / "tokenizer.json"
    content = json.loads(file.read_text())
    content["model"]["vocab"] |= {"a": content["model"]["vocab"]["b"], "b": content["model"]["vocab"]["a"]}
    file.write_text(json.dumps(content))
    write_prompts(folder, with_images=True)
    return folder


@pytest.mark.parametrize(
    ("teacher", "message"),
    [
        ("path={}/larger", "another vocabulary than model.path: .*larger has 300 tokens"),
        ("path={}/swapped", "the id 64 is 'b' in .*swapped, and 'a' in .*student"),
        ("path={}/short", "teacher.path has a context of 100 tokens"),
        ("path={}/text", "images.jsonl.*1 has an image, but teacher.path takes only text"),
        ("adapter={}/text", "teacher.adapter: .* is neither a PEFT adapter nor a finished LoRA run"),
        (f"adapter={REFERENCE}/glm-4/adapter", "teacher.adapter: .* does not fit this model"),
    ],
)
def test_teachers_that_cannot_teach(models, teacher, message):
    student = f"model.path={models}/student data.train={models}/images.jsonl"
    recipe = recipe_with(f"{DISTILL} {student} teacher.{teacher.format(models)}")
    with pytest.raises(UserError, match=message):
        RunSpec.open(recipe, load_deepspeed_file(recipe))


def test_a_teacher_on_the_students_base_shares_it_and_must_belong_to_it():
    def opened(overrides):
        recipe = recipe_with(f"{DISTILL} {overrides}")
        return RunSpec.open(recipe, load_deepspeed_file(recipe))

    itself = f"teacher.path={REFERENCE / 'glm-4/model'}"
    assert "nothing to learn" in opened(itself).notes[0]
    assert opened(f"{itself} model.quantize=nf4").frozen.borrows
    assert not opened(f"{itself} teacher.quantize=nf4").frozen.borrows
    teacher = opened(f"teacher.adapter={REFERENCE / 'glm-4/adapter'}").frozen
    with pytest.raises(UserError, match="trained on another base model"):
        replace(teacher, tuned_on="another").fingerprint()


@pytest.mark.slow
def test_the_published_vocabularies(published):
    student, teacher = (open_model(published / name) for name in ("glm-4-9b-chat", "glm-4v-9b"))
    check_vocabulary(teacher, student)
    with pytest.raises(UserError, match="another vocabulary"):
        check_vocabulary(open_model(published / "chatglm3-6b"), student)


@pytest.mark.slow
def test_the_plan_counts_the_kv_cache_and_the_teacher(tmp_path):
    name = "glm4_0414_distill"
    settings = recipe_memory.write_inputs(name, recipe_memory.RECIPES[name], tmp_path)

    def plan(ranks, gib, **changes):
        return our_plan(settings | changes, "--ranks", ranks, "--gpu-memory", gib, recipe=f"{name}.yaml")

    whole = plan(4, 80, **{"teacher.quantize": "null"})
    # GLM-4-32B has 31.6 billion weights besides its embedding, which stays in its file.
    assert whole["teacher_bytes"] == pytest.approx(2 * 31.6e9 / 4, rel=0.01)
    # A token has keys and values for 40 layers, each with 2 heads of 128, and the longest sequence 1,637 tokens.
    assert whole["rollout_slots"] == 16
    # Pages are filled only in part, and some are spare.
    assert 1 < whole["kv_cache_bytes"] / (16 * 1637 * 2 * 40 * 2 * 128 * 2) < 1.5
    long = plan(1, 48, **{"rollout.max_new_tokens": 16_000})
    assert long["fits"]
    assert 8 <= long["rollout_slots"] < 64
    assert long["device_bytes"] > 16 * GIB + long["teacher_bytes"] + long["kv_cache_bytes"]
