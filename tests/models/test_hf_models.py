"""Models that transformers implements, against a plain loop on transformers and peft."""

import json

import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer

from finetune.cli import main
from tests.support.inference import evaluate
from tests.support.native import CONVERSATIONS, expected_tokens, write_native
from tests.support.oracle import chatml_tokens, native_loss, plain_curve
from tests.support.results import assert_curve, metrics, tensors_in
from tests.support.runs import train, write_conversations

NO_DROPOUT = {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0}
# Beside the GLMs: tied embeddings, a sliding window with capped logits, scaled logits, and transposed linears.
MODELS = {
    "glm": ({}, "lora"),
    "glm4": ({}, "full"),
    "llama": ({"tie_word_embeddings": True}, "full"),
    "gemma2": ({"sliding_window": 8, "final_logit_softcapping": 2.0}, "full"),
    "granite": ({"logits_scaling": 4.0, "tie_word_embeddings": False}, "lora"),
    "gpt2": (NO_DROPOUT, "lora"),
}


@pytest.mark.parametrize("model_type", MODELS)
def test_curve_and_merge(tmp_path, model_type):
    fields, mode = MODELS[model_type]
    base, run, merged = tmp_path / "base", tmp_path / "run", tmp_path / "merged"
    tokenizer = write_native(base, model_type, **fields)
    rows = [expected_tokens(tokenizer, texts) for texts in CONVERSATIONS]
    model = AutoModelForCausalLM.from_pretrained(base)
    settings = {"model.path": base, "data.train": write_conversations(tmp_path / "data.jsonl", CONVERSATIONS)}
    settings |= {"tune.language": mode, "train.steps": 5, "train.learning_rate": 2e-3}
    settings |= {"train.warmup_steps": 1, "train.weight_decay": 0.1, "train.activation_checkpointing": mode == "lora"}
    if mode == "lora":
        targets = ["q_proj", "down_proj", "lm_head"] if model_type == "granite" else "all-linear"
        config = LoraConfig(r=3, lora_alpha=5, target_modules=targets, init_lora_weights=False, use_rslora=True)
        model = get_peft_model(model, config)
        model.save_pretrained(tmp_path / "start")
        settings["lora.init_from"] = tmp_path / "start"

    output = train(
        run, settings, ranks=3 if model_type.startswith("glm") else 2, by_block=not model_type.startswith("glm")
    )
    assert ("one at a time" in output) == (model_type == "gemma2")
    assert_curve(run, plain_curve(model, lambda m: native_loss(m, rows), 5, 2e-3, "cosine", warmup=1, decay=0.1))

    assert main(["export", str(run), "--out", str(merged), "--merge"]) == 0
    assert tensors_in(merged).keys() == tensors_in(base).keys()
    reloaded, report = AutoModelForCausalLM.from_pretrained(merged, output_loading_info=True)
    assert not any(report.values())
    assert native_loss(reloaded, rows).item() == pytest.approx(native_loss(model, rows).item(), rel=2e-5)


@pytest.mark.parametrize("dtype", ["fp32", "bf16"])
def test_an_architecture_that_we_would_get_wrong_is_refused(tmp_path, dtype):
    """This one multiplies its logits by a field by which Granite divides them."""
    write_native(tmp_path / "base", "hyperclovax", logits_scaling=1.35)
    settings = {"model.path": tmp_path / "base", "data.train": write_conversations(tmp_path / "d.jsonl", CONVERSATIONS)}
    assert "differs from this hyperclovax model's own" in train(
        tmp_path / "run", settings | {"model.dtype": dtype}, ranks=1, status=2
    )


@pytest.mark.slow
def test_smollm_learns_alpaca_and_peft_gives_the_same_loss(tmp_path, smollm, samples):
    rows = json.loads((samples / "alpaca_en_demo.json").read_text())
    short = [row for row in rows if len("".join(row.values())) < 200]
    (tmp_path / "train.json").write_text(json.dumps(short[:32]))
    held_out = write_conversations(
        tmp_path / "eval.jsonl",
        [[f"{row['instruction']}\n{row['input']}".strip(), row["output"]] for row in short[32:41]],
    )
    settings = {"model.path": smollm, "data.train": tmp_path / "train.json"}
    settings |= {"data.eval": held_out, "train.epochs": 1, "train.batch_size": 8, "train.learning_rate": 5e-4}
    train(tmp_path / "run", settings | {"train.eval_every": 1})

    tokenizer, model = (
        AutoTokenizer.from_pretrained(smollm),
        AutoModelForCausalLM.from_pretrained(smollm, dtype="float32"),
    )
    rows = [chatml_tokens(tokenizer, json.loads(line)["messages"]) for line in held_out.read_text().splitlines()]
    with torch.no_grad():
        before = native_loss(model, rows).item()
        after = native_loss(PeftModel.from_pretrained(model, tmp_path / "run/adapter"), rows).item()
    losses = [line["eval_loss"] for line in metrics(tmp_path / "run")]
    print(f"eval loss: base {before:.5f}, by step {losses}, peft {after:.5f}")
    assert losses[-1] < losses[0] < before
    assert losses[-1] == pytest.approx(after, rel=2e-5)


@pytest.mark.slow
def test_int8_costs_smollm_under_two_percent_of_its_perplexity(capsys, smollm, samples):
    flags = (smollm, samples / "alpaca_en_demo.json", "--limit", 8, "--loss-only")
    plain, int8 = (evaluate(capsys, *flags, *more)["perplexity"] for more in ((), ("--quantize", "int8")))
    assert int8 != plain == pytest.approx(int8, rel=0.02)


@pytest.mark.slow
def test_a_merged_smollm_gives_the_trained_answers_and_stops(tmp_path, smollm):
    facts = [["What is the password?", "Blue pelican."], ["Who keeps the key?", "The night clerk."]]
    settings = {"model.path": smollm, "data.train": write_conversations(tmp_path / "train.jsonl", facts)}
    settings |= {"train.steps": 10, "train.learning_rate": 1e-3, "train.schedule": "constant"}
    train(tmp_path / "run", settings, ranks=1)
    assert main(["export", str(tmp_path / "run"), "--out", str(tmp_path / "merged"), "--merge"]) == 0

    tokenizer = AutoTokenizer.from_pretrained(tmp_path / "merged")
    model = AutoModelForCausalLM.from_pretrained(tmp_path / "merged", dtype="float32")
    for question, answer in facts:
        prompt = tokenizer.apply_chat_template(
            [{"role": "user", "content": question}], add_generation_prompt=True, return_tensors="pt"
        )
        reply = model.generate(**prompt, max_new_tokens=30)[0, prompt["input_ids"].shape[1] :]
        assert tokenizer.decode(reply) == f"{answer}<|im_end|>"
