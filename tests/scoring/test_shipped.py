"""The shipped rewards, called as a user's own file would call them."""

import numpy as np
import pytest

from finetune.chat.messages import Call
from finetune.chat.replies import Answer
from finetune.config.rewards import SHIPPED_OPTIONS
from finetune.errors import UserError
from finetune.scoring import math_check
from finetune.scoring.keywords import group_keywords
from finetune.scoring.rewards import RewardError, Rewards
from finetune.scoring.shipped import SHIPPED, ExactMatch, Format, JsonSchema, Length, Math, ToolCall
from tests.scoring.support import CHAT, recipe, replies, reply, row


def score(reward, text, calls=(), /, **fields):
    """A string prompt and a conversation must give the same score."""
    rows = [row(prompt=prompt, **fields) for prompt in ("?", CHAT)]
    (first,), (second,) = (reward(**group_keywords(each, [reply(text, calls)], (), False)) for each in rows)
    assert first == second
    return first


def test_the_recipe_knows_each_reward_and_its_options():
    assert {name: set(kind.__dataclass_fields__) for name, kind in SHIPPED.items()} == {
        name: set(options) for name, options in SHIPPED_OPTIONS.items()
    }


@pytest.mark.parametrize(
    ("text", "fields", "expected"),
    [
        (" New  York\n", {"reference": Answer("New York", "why")}, 1),
        ("new york", {"reference": Answer("New York")}, 0),
        ("It is Rome", {"answer": "Rome"}, 0),
        ("<think>Paris?</think>\n<answer>Rome</answer>", {"answer": "Rome"}, 1),
        ("It is <|begin_of_box|>Rome<|end_of_box|>.", {"ground_truth": "Rome"}, 1),
        ("<think>Rome</think>Paris", {"answer": "Rome"}, 0),
        ("<think><answer>Rome</answer>", {"answer": "Rome"}, 0),
        ("42", {"answer": "6 * 7 = <<6*7=42>>42\n#### 42"}, 1),
        ("Six sevens.\n#### 42", {"solution": 42.0}, 1),
        ("0", {"answer": 0}, 1),
        ("false", {"answer": False}, 1),
        ("Roma", {"answer": ["Rome", "Roma"]}, 1),
        ("Rome", {"reference": Answer("Paris"), "answer": "Rome"}, 0),
        ("Rome", {"answer": None, "solution": "Rome", "column": "other", "self": 1}, 1),
        ("", {"answer": ""}, None),
        ("Rome", {"city": "Rome"}, None),
    ],
)
def test_exact_match(text, fields, expected):
    assert score(ExactMatch(), text, **fields) == expected


def test_the_options_of_exact_match():
    assert score(ExactMatch("city", ignore_case=True), "ROME", reference=Answer("Paris"), city="Rome") == 1
    assert score(ExactMatch("city"), "Paris", reference=Answer("Paris")) is None


MATH = [
    (r"So it is \boxed{0.5}.", r"\frac{1}{2}", 1),
    (r"\boxed{2}", r"2\sqrt{3}", 0),
    (r"\sqrt{12}", r"2\sqrt{3}", 1),
    (r"$\boxed{(x+1)^2}$", "x^2 + 2x + 1", 1),
    (r"\boxed{(3, \pi)}", r"\left( 3, \frac{\pi}{2} \right)", 0),
    ("She has 3 + 4 apples, so the answer is 1,000.", "It takes 5 days.\n#### 1000", 1),
    ("1000", "#### 1,000", 1),
    ("It is 18", 18, 1),
    ("18 dollars", 18.0, 1),
    ("$18", "18", 1),
    ("**18**", "18", 1),
    ("答案是 18。", "18", 1),
    ("-18", "18", 0),
    ("0.0000001", 1e-7, 1),
    (r"The final answer is 3, no: \boxed{4}", r"Two and two make $\boxed{4}$.", 1),
    (r"<think>\boxed{4}</think>It is 5.", "4", 0),
    (r"<think>\boxed{4}", "4", 0),
    (r"\boxed{\frac14}", "0.25", 1),
    ("I do not know.", "4", 0),
    ("Paris", "Paris", None),
]


def test_math():
    assert [(text, answer, score(Math(), text, answer=answer)) for text, answer, _ in MATH] == MATH


@pytest.mark.slow
def test_math_agrees_with_trl():
    from trl.rewards import accuracy_reward

    values = [r"\frac{1}{3}", r"\dfrac{2}{6}", "0.25", r"\frac{1}{4}", r"\sqrt{8}", r"2\sqrt{2}", "[0, 1)", "[0, 1]"]
    completions = [[{"content": rf"It is \boxed{{{value}}}."}] for value in values for _ in values]
    solution = [f"${value}$" for _ in values for value in values]
    expected = accuracy_reward(completions, solution)
    assert sum(expected) == 14
    assert Math()(completions, solution=solution) == expected
    assert Math()(completions, solution=[each.strip("$") for each in solution]) == expected


@pytest.mark.slow
def test_an_answer_that_never_finishes_computing_is_wrong(monkeypatch, capsys):
    assert score(Math(), r"\boxed{2^3}", answer=8) == 1
    with monkeypatch.context() as patch:
        patch.setattr(math_check, "CPU_SECONDS", 1.0)
        assert score(Math(), r"\boxed{5^{5^{5^{5^5}}}}", answer=8) == 0
    assert "counts as wrong" in capsys.readouterr().out
    assert score(Math(), r"\boxed{4+4}", answer=8) == 1


def test_format():
    from trl.rewards import think_format_reward

    texts = ["<think>\na\n</think>\nb", "b", "<think>a", "a</think>b", "x<think>a</think>b", "<think><think>a</think>b"]
    completions = [[{"content": text}] for text in texts]
    assert Format()(completions) == think_format_reward(completions) == [1, 0, 0, 0, 0, 0]
    assert Format()(["<think> </think>b", "<think>a</think> ", "<think>a</think>b</think>c"]) == [0, 0, 0]
    assert Format(r"\d+")(["12\n", "12 a", "<think>a</think>12"], pattern=["a"] * 3) == [1, 0, 0]
    assert Format(r"\d+", part="answer")(["<think>a</think>12", "<think>12", "12"]) == [1, 0, 1]


def test_json_schema():
    schema = {"type": "object", "properties": {"n": {"type": "number"}}, "required": ["n"]}
    right = ['{"n": 1}', '<think>{}</think>```json\n{"n": 1}\n```', '<answer>{"n": 1, "s": "#### 2"}</answer>']
    wrong = ['{"n": "1"}', '{"n": NaN}', 'Here: {"n": 1}', '<think>{"n": 1}', "", "[" * 100_000]
    assert JsonSchema(schema)(right + wrong) == [1] * len(right) + [0] * len(wrong)
    assert JsonSchema({})(["[]", "["]) == [1, 0]
    assert JsonSchema()(["1"] * 3, schema=[schema, '{"type": "integer"}', None]) == [0, 1, None]
    with pytest.raises(UserError, match="should be a JSON schema, but is not JSON"):
        JsonSchema(column="shape")(["1"], shape=["{"])


def test_tool_call():
    add, stop = Call("add", {"a": 1, "b": [2]}), Call("stop", {})
    both = Answer("Let me see.", "", [add, stop])
    assert score(ToolCall(), "", [stop, Call("add", {"b": [2.0], "a": 1})], reference=both) == 1
    for wrong in ([], [add], [add, stop, stop], [Call("add", {"a": True, "b": [2]}), stop]):
        assert score(ToolCall(), "", wrong, reference=both) == 0
    declines = {"reference": Answer("Hello"), "tools": [{"name": "add"}]}
    assert [score(ToolCall(), "Hi", calls, **declines) for calls in ([], [add])] == [1, 0]
    assert score(ToolCall(), "Hi", reference=Answer("Hello")) is None
    openai = [{"type": "function", "function": {"name": "add", "arguments": '{"a": 1, "b": [2]}'}}]
    for calls in (openai, '{"name": "add", "arguments": {"a": 1, "b": [2]}}'):
        assert score(ToolCall("calls"), "", [add], calls=calls) == 1


def test_length_is_dapos_soft_overlong_punishment():
    from trl.rewards import get_soft_overlong_punishment

    ids = [[1] * count for count in range(1, 14)]
    expected = get_soft_overlong_punishment(max_completion_len=10, soft_punish_cache=4)(ids)
    assert Length(limit=10, target=6)([""] * len(ids), completion_ids=ids) == expected


@pytest.mark.slow
@pytest.mark.usefixtures("workspace")
def test_a_recipes_options_reach_the_worker():
    text = r"""
rollout: {max_new_tokens: 10}
rewards:
  - math
  - {function: exact_match, column: word, ignore_case: true}
  - {function: format, pattern: '\d'}
  - {function: json_schema, schema: {type: integer, minimum: 5}}
  - {function: length, target: 2}
  - {function: tool_call, column: calls}
"""
    with Rewards(recipe(text)) as rewards:
        scores = rewards.score([(row(answer="8/2", word="FOUR"), replies("4", "four", "40"))], 0, 1)
        with pytest.raises(RewardError, match=r"tool_call failed on the row at data.jsonl:7: .* 3 is not a tool call"):
            rewards.score([(row(7, calls=[3]), replies("4"))], 0, 1)
    expected = [[1, 0, 0], [0, 1, 0], [1, 0, 0], [0, 0, 1], [0, -3 / 8, -1 / 8], [np.nan] * 3]
    np.testing.assert_array_equal(scores.T, expected)
