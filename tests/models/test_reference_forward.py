"""The legacy models, in one process, against the numbers from their authors' code."""

import pytest
import torch
from safetensors.torch import load_file

from finetune.chat.messages import Tokens
from finetune.data import batch as batches
from finetune.data.batch import collate
from finetune.models.causal_lm import CausalLM
from tests.support.oracle import encode_file, legacy_logits, load_legacy, messages_in, open_model
from tests.support.results import LOSS_TOLERANCE
from tests.support.runs import CASES, REFERENCE, expected

CLOSE = {"atol": 2e-5, "rtol": 0}


@pytest.fixture(scope="module", params=CASES)
def case(request):
    folder = REFERENCE / request.param
    pretrained = open_model(folder / "model")
    return request.param, pretrained, load_legacy(folder / "model"), encode_file(pretrained, folder / "data.jsonl")


def test_ids_labels_and_prompts(case):
    name, pretrained, _, rows = case
    wanted = expected(name)["rows"]
    assert pretrained.family.name == name
    assert [(row.input_ids, row.labels) for row in rows] == [(row["input_ids"], row["labels"]) for row in wanted]
    for messages, row in zip(messages_in(REFERENCE / name / "data.jsonl"), wanted, strict=True):
        prompt = pretrained.processor.prompt(messages[:-1])
        assert prompt.input_ids == row["input_ids"][: row["prompt_length"]]


@torch.no_grad()
def test_pixels_features_and_logits(case):
    name, pretrained, model, rows = case
    found = {}
    for index, tokens in enumerate(rows):
        logits, batch = legacy_logits(pretrained, model, tokens)
        found[f"last_logits.{index}"] = logits[-1]
        if tokens.images:
            found[f"pixels.{index}"] = batch.pixel_values[0]
            found[f"image_features.{index}"] = model.transformer.vision(batch.pixel_values)[0]
    torch.testing.assert_close(found, load_file(REFERENCE / name / "expected.safetensors"), **CLOSE)


@torch.no_grad()
def test_each_row_has_its_own_loss_when_packed(case):
    name, pretrained, model, rows = case
    log_probs = CausalLM(model, pretrained.family)(batch=collate(rows, pretrained.processor.images))
    counts = [sum(label != -100 for label in tokens.labels) for tokens in rows]
    losses = [-piece.sum().item() for piece in log_probs.split(counts)]
    assert losses == pytest.approx([row["loss_sum"] for row in expected(name)["rows"]], rel=LOSS_TOLERANCE)


def test_transformers_generates_the_reference_text(case):
    name, pretrained, model, rows = case
    for tokens, row in zip(rows, expected(name)["rows"], strict=True):
        if not tokens.images:
            prompt = torch.tensor([row["input_ids"][: row["prompt_length"]]])
            stops = list(pretrained.processor.stop_ids)
            output = model.generate(prompt, max_new_tokens=8, do_sample=False, eos_token_id=stops)
            assert output[0, prompt.shape[1] :].tolist() == row["greedy"]


def test_a_stand_in_image_changes_nothing_and_gives_the_tower_a_zero_gradient():
    pretrained, model = open_model(REFERENCE / "glm-4v/model"), load_legacy(REFERENCE / "glm-4v/model")
    scorer, row = CausalLM(model, pretrained.family), Tokens([5, 6, 7], [-100, 6, 7])
    with_dummy_image = scorer(
        batch=batches.with_dummy_image(collate([row], pretrained.processor.images), pretrained.processor.images)
    )
    assert torch.equal(with_dummy_image, scorer(batch=collate([row], pretrained.processor.images)))
    with_dummy_image.sum().backward()
    assert all(not parameter.grad.any() for parameter in model.transformer.vision.parameters())


def test_a_pass_runs_on_the_meta_device(case):
    """Where there are no values, a stray CPU tensor or a host sync raises: the nearest thing to a GPU here."""
    _, pretrained, _, rows = case
    model = pretrained.meta_model()
    CausalLM(model, pretrained.family)(batch=collate(rows, pretrained.processor.images).to("meta")).sum().backward()
    assert all(parameter.grad.is_meta for parameter in model.parameters())
