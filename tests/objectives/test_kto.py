"""KTO against TRL's trainer, and the same run on any layout and across a kill."""

import signal
from functools import partial

import pytest
import torch
from datasets import Dataset
from peft import PeftModel
from transformers import AutoModelForCausalLM, AutoTokenizer

from finetune.checkpoint.shards import Checkpoint
from finetune.data.mismatching import longest_mismatch, mismatched
from finetune.models.weights import plain_name
from tests.support import families
from tests.support.data import TEXT_MODEL, chat, prepared, read, sequences, write
from tests.support.hooks import during_step, signal_self
from tests.support.inference import evaluate
from tests.support.ranks import Ranks
from tests.support.results import LOSS_TOLERANCE, NORM_TOLERANCE, metrics
from tests.support.rollouts import train_in_turn, write_adapter
from tests.support.runs import arguments

KTO, STEPS, MAX_LENGTH = "train.objective=kto", 4, 64
ROWS = [
    {"prompt": "Hello", "completion": "Hello to you, and a very good day too.", "label": True},
    {"prompt": "Name a colour.", "completion": "No.", "label": False},
    {"prompt": "A longer question, which fills more of a pass.", "completion": "So.", "label": True},
    {"prompt": "2 + 2", "completion": "I cannot say what that is, you know.", "label": False},
    {"prompt": "Well?", "completion": "Very good.", "label": True},
]
# nf4 takes only layers whose input width divides by 64.
WIDE = {"hidden_size": 64, "intermediate_size": 64, "head_dim": 32}


def test_each_prompt_gets_the_reply_to_another(tmp_path):
    def expected(*pairs, **data):
        return read(write(tmp_path / "expected.jsonl", [chat(*pair) for pair in pairs]), **data)

    rows = [{"prompt": prompt, "chosen": prompt.upper(), "rejected": prompt * 2} for prompt in "abc"]
    dataset = prepared(write(tmp_path / "pairs.jsonl", rows), TEXT_MODEL, KTO).train
    assert sequences(mismatched(dataset, [4, 0, 3])) == expected("aC", "bA", ("c", "bb"))
    assert sequences(mismatched(dataset, [0, 1, 2, 3])) == expected("aB", ("a", "bb"), "bA", ("b", "aa"))
    assert sequences(mismatched(dataset, [1])) == expected("aC")

    long = "word " * 6
    path = write(tmp_path / "long.jsonl", [chat(long, "a") | {"label": 1}, chat("b", long) | {"label": 0}])
    dataset = prepared(path, TEXT_MODEL, KTO).train
    assert longest_mismatch(dataset) == mismatched(dataset, [0, 1]).lengths.max() > dataset.lengths.max()
    limit = {"max_length": dataset.lengths.max(), "overlong": "truncate"}
    dataset = prepared(path, TEXT_MODEL, KTO, **limit).train
    assert sequences(mismatched(dataset, [0, 1])) == expected((long, long), "ba", **limit)
    assert longest_mismatch(dataset) == limit["max_length"]


@pytest.fixture(scope="module")
def cases(tmp_path_factory):
    folder = tmp_path_factory.mktemp("inputs")
    for name, model_type, sizes in (
        ("dense", "glm4", {}),
        ("vision", "glm4v", {}),
        ("moe", "glm4_moe", WIDE | {"moe_intermediate_size": 64}),
    ):
        families.write_family(folder / name, model_type, sizes)
    # TRL shuffles the rows once, and then takes each mismatched reply from the row before.
    data = write(folder / "rows.jsonl", list(Dataset.from_list(ROWS).shuffle(seed=0)))
    pictured = families.write_data(folder, with_images=True)[1]
    images = write(folder / "images.jsonl", [{"messages": row, "label": n != 1} for n, row in enumerate(pictured)])
    adapter = write_adapter(folder / "adapter", folder / "dense", "glm4", 4, ["q_proj", "down_proj"])
    common = {"model.path": folder / "dense", "model.dtype": "fp32", "data.train": data, "train.objective": "kto"}
    common |= {"train.steps": STEPS, "train.schedule": "constant", "train.learning_rate": 5e-3}
    whole = common | {"data.max_length": MAX_LENGTH, "train.batch_size": len(ROWS), "train.beta": 0.2}
    evaluated = {"data.eval": data, "train.eval_every": 1}
    generating = {"train.eval_generate": True, "train.eval_max_new_tokens": 8, "train.eval_every": STEPS}
    return {
        "lora": whole | evaluated | {"lora.init_from": adapter, "train.label_weights": "[2,0.5]"},
        "full": whole | {"tune.language": "full", "train.learning_rate": 1e-3, "train.label_weights": "[1,4]"},
        # The third step has one row, and so has the last batch of an evaluation.
        "steps": common | evaluated | generating | {"train.batch_size": 2, "train.best_metric": "reward_margin"},
        "image": common | {"model.path": folder / "vision", "data.train": images, "tune.projector": "full"},
        "qlora_moe": common | {"model.path": folder / "moe", "model.quantize": "nf4", "lora.experts": True},
    }


@pytest.fixture(scope="module")
def on_one_rank(cases, tmp_path_factory):
    folder = tmp_path_factory.mktemp("one")
    output = train_in_turn([arguments(folder / name, each) for name, each in cases.items()], 1)
    assert "3 desirable, 2 undesirable" in output
    return folder


def trl_trainer(settings, folder):
    """TRL takes plain text as it is, so it gets each prompt as transformers renders it, and the stop token as EOS."""
    from trl import KTOConfig, KTOTrainer

    tokenizer = AutoTokenizer.from_pretrained(settings["model.path"], pad_token="<|endoftext|>", eos_token="<|user|>")
    rows = []
    for row in ROWS:
        messages = chat(row["prompt"], row["completion"])["messages"]
        prompt = tokenizer.apply_chat_template(messages[:1], add_generation_prompt=True, tokenize=False)
        completion = tokenizer.apply_chat_template(messages, tokenize=False).removeprefix(prompt)
        rows.append(row | {"prompt": prompt, "completion": completion})
    model, reference = (AutoModelForCausalLM.from_pretrained(settings["model.path"]) for _ in range(2))
    if adapter := settings.get("lora.init_from"):
        model, reference = PeftModel.from_pretrained(model, adapter, is_trainable=True), None
    weights = map(float, settings["train.label_weights"].strip("[]").split(","))
    config = KTOConfig(
        str(folder),
        **dict(zip(("desirable_weight", "undesirable_weight"), weights, strict=True)),
        beta=settings["train.beta"],
        max_length=MAX_LENGTH,
        max_steps=STEPS,
        per_device_train_batch_size=len(ROWS),
        learning_rate=settings["train.learning_rate"],
        lr_scheduler_type="constant",
        seed=0,
        logging_steps=1,
        save_strategy="no",
        report_to=[],
        use_cpu=True,
        bf16=False,
        gradient_checkpointing=False,
        disable_tqdm=True,
    )
    return KTOTrainer(model, reference, config, train_dataset=Dataset.from_list(rows), processing_class=tokenizer)


@pytest.mark.slow
@pytest.mark.parametrize(("name", "is_clamped"), [("lora", False), ("full", True)])
def test_the_loss_and_the_gradients_are_trls(cases, on_one_rank, tmp_path, name, is_clamped):
    trainer, lines = trl_trainer(cases[name], tmp_path), metrics(on_one_rank / name)
    lengths = [
        [len(row["prompt_ids"] + row[f"{kind}completion_ids"]) for row in trainer.train_dataset] for kind in ("", "KL_")
    ]
    assert max(lengths[0]) <= MAX_LENGTH < max(lengths[1])
    trainer.train()
    theirs = trainer.state.log_history[:STEPS]
    assert [line["loss"] for line in lines] == pytest.approx([line["loss"] for line in theirs], rel=LOSS_TOLERANCE)
    rewards = {f"reward_{side}": f"rewards/{side}" for side in ("chosen", "rejected")}
    for ours, key in (rewards | {"reward_margin": "rewards/margins", "grad_norm": "grad_norm", "kl": "kl"}).items():
        expected = pytest.approx([line[key] for line in theirs], rel=NORM_TOLERANCE, abs=1e-5)
        assert [line[ours] for line in lines] == expected, ours
    assert (lines[-1]["kl"] == 0) == is_clamped
    # Adam's first moment is a weighted sum of all the steps' gradients, so it shows a fault in any of them.
    checkpoint, state = Checkpoint.open(on_one_rank / name / "checkpoints" / f"step-{STEPS}"), trainer.optimizer.state
    moments = {
        plain_name(key.removeprefix("base_model.model.")): state[parameter]["exp_avg"].flatten()
        for key, parameter in trainer.model.named_parameters()
        if parameter in state
    }
    assert moments.keys() == checkpoint.specs.keys()
    for key, moment in moments.items():
        assert torch.dist(checkpoint.read(key, 0, len(moment), "exp_avg"), moment) <= NORM_TOLERANCE * moment.norm(), (
            key
        )


def assert_same_run(run, other):
    for line, expected in zip(metrics(run), metrics(other), strict=True):
        assert line.keys() == expected.keys()
        assert line["loss"] == pytest.approx(expected["loss"], rel=LOSS_TOLERANCE), (run.name, line["step"])
        for key in line.keys() - {"seconds", "peak_memory_bytes"}:
            assert line[key] == pytest.approx(expected[key], rel=NORM_TOLERANCE, abs=1e-5), (
                run.name,
                line["step"],
                key,
            )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("ranks", "changes"),
    [
        (
            2,
            {
                "lora": {"parallel.sequence": 2},
                "full": {"deepspeed": "zero2.json"},
                "qlora_moe": {"parallel.experts": 2},
            },
        ),
        (3, {"lora": {"data.packing": False}, "full": {"train.micro_batch_tokens": 70}, "steps": {}, "image": {}}),
    ],
)
def test_other_ranks_and_packings_give_the_same_runs(cases, on_one_rank, tmp_path, ranks, changes):
    train_in_turn(
        [arguments(tmp_path / name, cases[name] | own, by_block=True) for name, own in changes.items()], ranks
    )
    for name in changes:
        assert_same_run(tmp_path / name, on_one_rank / name)
        assert metrics(tmp_path / name)[-1]["grad_norm"] > 0


@pytest.mark.slow
def test_a_killed_run_resumes_on_other_ranks_with_its_first_reference(cases, on_one_rank, tmp_path):
    run = arguments(tmp_path / "run", cases["lora"] | {"output.save_every": 1})
    kill = partial(during_step, 3, None, partial(signal_self, signal.SIGKILL))
    assert Ranks(run, 2, kill).wait().statuses == [-signal.SIGKILL] * 2
    assert "step-2" in train_in_turn([run], 1)
    assert_same_run(tmp_path / "run", on_one_rank / "lora")


@pytest.mark.slow
def test_evaluation_has_the_steps_loss_and_scores_only_desirable_replies(cases, on_one_rank, tmp_path, capsys):
    first, second, *_ = metrics(on_one_rank / "lora")
    for key in ("loss", "kl", "reward_margin", "reward_accuracy"):
        assert first[f"eval_{key}"] == pytest.approx(second[key], rel=NORM_TOLERANCE), key
    *_, single, last = metrics(on_one_rank / "steps")
    assert single["reward_margin"] is None
    good = write(tmp_path / "good.jsonl", [row for row in ROWS if row["label"]])
    found = evaluate(capsys, on_one_rank / "steps", good)
    for key in ("perplexity", "rouge_l", "stopped"):
        assert last[f"eval_{key}"] == pytest.approx(found[key], rel=1e-5), key
