"""The templates of GLM-5.3 and GLM-5.3-Flash, and `model.reasoning_effort`, against `apply_chat_template`."""

import pytest
import yaml

from finetune import api
from finetune.chat.messages import Message
from finetune.chat.replies import ReplyReader
from finetune.errors import UserError
from tests.chat.test_published_templates import CALL, TOOLS, Model, ask, say
from tests.support.data import chat, prepared, refusal, write
from tests.support.inference import finetune
from tests.support.native import TEMPLATE
from tests.support.oracle import open_model
from tests.support.runs import REFERENCE, train

OWN_TEMPLATE = "{{ 'Effort: ' + (reasoning_effort if reasoning_effort in ['low', 'high'] else 'max') }}" + TEMPLATE
THINKING = ["true", "false", "mixed"]


@pytest.fixture(scope="module", params=["GLM-5.3", "GLM-5.3-Flash"])
def model(request, published, tmp_path_factory):
    template = (published / "added" / request.param / "chat_template.jinja").read_text()
    return Model(tmp_path_factory.mktemp("model"), template)


def with_tools(*thoughts):
    call = say("", thoughts[0], tool_calls=[{"function": {"name": "f", "arguments": {"k": "v"}}}])
    return [ask("a"), call, {"role": "tool", "content": "O"}, say("b", thoughts[1]), ask("c"), say("d", thoughts[2])]


def spans(first, second, third):
    return [f"{first}</think>{CALL}<|observation|>", f"{second}</think>b<|user|>", f"{third}</think>d<|user|>"]


@pytest.mark.parametrize("effort", [None, "low", "high", "max"])
def test_past_thinking_and_tools_stay_in_one_sequence(model, effort):
    messages, overrides = with_tools("R", "Q", "P"), [f"model.reasoning_effort={effort}"] if effort else []
    ids = model.ids(messages, tools=TOOLS, reasoning_effort=effort)
    assert model.read(messages, *overrides, tools=TOOLS) == [(ids, spans("R", "Q", "P"))]
    assert f"<|system|>Reasoning Effort: {(effort or 'max').title()}<|system|>" in model.tokenizer.decode(ids)


def test_a_reply_without_reasoning_learns_to_close_the_tag_that_the_prompt_opens(model):
    plain, low = with_tools("", "", ""), "model.reasoning_effort=Low"
    wanted = [(model.ids(plain, tools=TOOLS, reasoning_effort="low"), spans("", "", ""))]
    for thinking in THINKING:
        assert model.read(plain, f"model.thinking={thinking}", low, tools=TOOLS) == wanted
    assert model.read(with_tools("R", "Q", "P"), "model.thinking=false", low, tools=TOOLS) == wanted

    some, supervised = with_tools("R", "", ""), spans("R", "", "")
    assert model.read(some, tools=TOOLS) == [(model.ids(some, tools=TOOLS), supervised)]
    assert model.read(some, "model.thinking=mixed", tools=TOOLS) == [
        (model.ids(some[:4], tools=TOOLS), supervised[:2]),
        (model.ids(some, tools=TOOLS), supervised[2:]),
    ]


@pytest.mark.parametrize("thinking", [True, False, "mixed"])
def test_the_generation_prompt_is_what_training_masks(model, thinking):
    processor = open_model(model.folder, thinking=thinking, reasoning_effort="high").processor
    history = [Message("user", "a"), Message("assistant", "b", reasoning="R"), Message("user", "c")]
    prompt, plain = processor.prompt(history), [ask("a"), say("b", "R" if thinking else None), ask("c")]
    assert prompt.input_ids == model.ids(plain, add_generation_prompt=True, reasoning_effort="high")[:-1]
    trained = processor.encode([*history, Message("assistant", "d", reasoning="Q")])[-1]
    assert trained.input_ids[: prompt.length] == prompt.input_ids and trained.labels[prompt.length - 1] == -100
    answer = ReplyReader(processor).answer(prompt, trained.labels[prompt.length :])
    assert (answer.reasoning, answer.content) == ("Q" if thinking else "", "d")


@pytest.mark.parametrize("effort", ["medium", "effort", "system", "none", "<|user|>"])
def test_an_effort_that_the_template_would_ignore_is_refused(model, effort):
    with pytest.raises(UserError, match=r"model\.reasoning_effort is .* Use one of low, high, max, or remove"):
        open_model(model.folder, reasoning_effort=effort)


def test_each_template_has_its_own_efforts(tmp_path, published):
    model, messages = Model(tmp_path, (published / "GLM-5.2/chat_template.jinja").read_text()), [ask("a"), say("b")]
    assert model.read(messages, "model.reasoning_effort=high")[0][0] == model.ids(messages, reasoning_effort="high")
    assert "Use one of high, max," in refusal(tmp_path / "a.jsonl", tmp_path, "model.reasoning_effort=low")


def test_templates_that_print_any_effort_or_raise(tmp_path):
    model, messages = Model(tmp_path, "{{ reasoning_effort }}" + TEMPLATE), [ask("a"), say("b")]
    assert model.read(messages, "model.reasoning_effort=medium")[0][0] == model.ids(messages, reasoning_effort="medium")
    user = model.tokenizer.convert_tokens_to_ids("<|user|>")
    assert model.read(messages, "model.reasoning_effort=<|user|>")[0][0].count(user) == 2
    strict = "{% if reasoning_effort != 'low' %}{{ raise_exception('no') }}{% endif %}" + TEMPLATE
    settings = {"chat_template": write(tmp_path / "strict.jinja", strict)}
    assert open_model(tmp_path, reasoning_effort="low", **settings).processor.prompt([Message("user", "a")])
    with pytest.raises(UserError, match="Use one of low,"):
        open_model(tmp_path, reasoning_effort="high", **settings)


@pytest.mark.parametrize("case", ["glm-4", "glm-4v", "chatglm3"])
def test_a_chat_format_without_an_effort_refuses_one(case):
    with pytest.raises(UserError, match=r"has no reasoning effort\. Remove the key"):
        open_model(REFERENCE / case / "model", reasoning_effort="low")


def test_a_run_records_its_effort_and_inference_inherits_it(tmp_path, capsys):
    model, data = Model(tmp_path / "model", OWN_TEMPLATE), write(tmp_path / "a.jsonl", [chat("a", "b")])
    choices = [[], *([f"model.reasoning_effort={effort}"] for effort in ("null", "max", "low"))]
    *default, low = (prepared(data, model.folder, *choice).train.fingerprint for choice in choices)
    assert len(set(default)) == 1 and low not in default

    settings = {"model.path": model.folder, "data.train": data, "train.steps": 1, "model.reasoning_effort": "low"}
    train(run := tmp_path / "run", settings, ranks=1)
    assert yaml.safe_load((run / "recipe.yaml").read_text())["model"]["reasoning_effort"] == "low"
    finetune("export", run, "--out", tmp_path / "merged", "--merge")
    for text in (capsys.readouterr().out, (tmp_path / "merged/README.md").read_text()):
        assert 'trained with the reasoning effort "low"' in text
    for overrides, effort in (([], "low"), (["model.reasoning_effort=high"], "high")):
        with api.load(run, overrides=overrides) as loaded:
            prompt = loaded.processor.prompt([Message("user", "a")]).input_ids
        assert prompt == model.ids([ask("a")], add_generation_prompt=True, reasoning_effort=effort)[:-1]
