"""What a reward function is given, and what becomes of its result."""

import json
import re
from pathlib import Path

import numpy as np
import pytest

from finetune.chat.messages import Call
from finetune.chat.replies import Answer
from finetune.scoring.rewards import RewardError, Rewards
from tests.scoring.support import CHAT, own_rewards, recipe, replies, reply, row
from tests.support.runs import ROOT

pytestmark = pytest.mark.usefixtures("workspace")

RECORDER = """
    import json, sys

    def spoil(prompts, completions, completion_ids, tags, trainer_state):
        for value in (prompts, completions, completion_ids[0], tags[0] or []):
            value.clear()
        trainer_state.global_step = -1
        return [None] * len(completion_ids)

    def record(trainer_state, log_metric, log_extra, **keywords):
        log_metric("accuracy", 0.5)
        log_extra("note", keywords["completions"])
        keywords |= {"state": vars(trainer_state), "imported": sorted({"torch", "sympy"} & set(sys.modules))}
        with open("calls.jsonl", "a") as file:
            print(json.dumps(keywords), file=file)
        return [len(ids) for ids in keywords["completion_ids"]]
"""


def recorded():
    return [json.loads(line) for line in Path("calls.jsonl").read_text().splitlines()]


def test_a_function_gets_trls_keywords_for_one_group_at_a_time(capfd):
    call = {"type": "function", "function": {"name": "add", "arguments": {"a": 1}}}
    groups = [
        (row(1, "2+2=", Answer("4", "easy"), tags=["a"], level=1.5), replies("4", "five")),
        (row(2, CHAT, Answer("x"), [{"name": "add"}], level=True), [reply("", [Call("add", {"a": 1})])]),
    ]
    with own_rewards(RECORDER, "spoil record") as rewards:
        assert rewards.score([], 0, 9).shape == (0, 2)
        scores = rewards.score(groups, 3, 9)
        rewards.score([(row(3, reference=Answer("reply"), tags=[]), replies("a"))], 4, 9)
        (own := row(4, reference=Answer("reply"))).columns["reference"] = 7
        rewards.score([(own, replies("a"))], 4, 9)
    assert scores.dtype == np.float64
    np.testing.assert_array_equal(scores, [[np.nan, 2], [np.nan, 5], [np.nan, 1]])
    text, chat, with_reply, with_column = recorded()
    state = text.pop("state")
    assert (state["global_step"], state["max_steps"]) == (3, 9)
    assert text == {
        "prompts": ["2+2="] * 2,
        "completions": ["4", "five"],
        "completion_ids": [[52, 0], [*b"five", 0]],
        "completion_tool_calls": [[], []],
        "finish_reasons": ["stop"] * 2,
        "reference": ["4"] * 2,
        "reference_message": [{"role": "assistant", "content": "4"}] * 2,
        "tools": [None] * 2,
        "tags": [["a"]] * 2,
        "level": [1.5] * 2,
        "imported": [],
    }
    assert chat["prompts"] == [CHAT] and chat["tools"] == [[{"name": "add"}]]
    assert chat["completions"] == [[{"role": "assistant", "content": "", "tool_calls": [call]}]]
    assert chat["tags"] == [None] and chat["level"][0] is True
    assert (with_reply["reference"], with_column["reference"]) == (["reply"], [7])
    assert "step 3, reward record: accuracy = 0.5" in capfd.readouterr().out


def test_reasoning_that_the_prompt_opened_gets_its_tag():
    groups = [
        (row(prompt="a"), replies("hm</think>4", "cut off", opening="<think>")),
        (row(prompt="b"), replies("hm</think>4", "<think>hm</think>4")),
        (row(prompt="c"), replies("", "")),
    ]
    with own_rewards(RECORDER, "record") as rewards:
        rewards.score(groups, 0, 1)
        rewards.score([(row(prompt="d"), replies("hm</think>4"))] * 2, 0, 1, opens_reasoning=[False, True])
    assert [call["completions"] for call in recorded()] == [
        ["<think>hm</think>4", "<think>cut off"],
        ["hm</think>4", "<think>hm</think>4"],
        ["", ""],
        ["hm</think>4"],
        ["<think>hm</think>4"],
    ]


def test_every_kind_of_callable_and_of_number():
    code = """
        import asyncio, decimal, fractions, functools, os, signal
        import numpy as np
        from neighbour import SEVEN
        from finetune.scoring.shipped import ExactMatch

        print("at import")

        def passing_on(function):
            @functools.wraps(function)
            def wrapper(*args, **kwargs):
                return function(*args, **kwargs)
            return wrapper

        def per_reply(function):
            @functools.wraps(function)
            def wrapper(completions, **kwargs):
                return [function(each) for each in completions]
            return wrapper

        class Judge:
            async def __call__(self, completions):
                await asyncio.sleep(0)
                return np.array([[1], [2]], dtype=np.float16)

        judge, partial = Judge(), functools.partial(lambda completions, by: (by, True), by=SEVEN)
        city = ExactMatch(column="city")

        @passing_on
        async def decorated(completions, scale=3):
            return [np.float32(scale), np.bool_(False)]

        @per_reply
        def single(text):
            return len(text)

        def generator(completions):
            os.write(1, b'["done", 0, [9, 9]]\\n')
            signal.signal(signal.SIGALRM, signal.SIG_IGN)
            asyncio.run(asyncio.sleep(0))
            yield decimal.Decimal("0.5")
            yield fractions.Fraction(1, 4)
    """
    Path("neighbour.py").write_text("SEVEN = 7\n")
    with own_rewards(code, "judge partial decorated single generator city") as rewards:
        for step in range(2):
            scores = rewards.score([(row(prompt="?", city="Rome"), replies("Rome", "Paris"))], step, 2)
            assert scores.T.tolist() == [[1, 2], [7, 1], [3, 0], [4, 5], [0.5, 0.25], [1, 0]]


RANDOM = """
    import asyncio, random
    import numpy as np

    AT_IMPORT = random.random()

    def plain(completions):
        return [random.random() + AT_IMPORT + hash("text") % 100, np.random.rand()]

    async def draw():
        await asyncio.sleep(0)
        return random.random() + np.random.rand()

    async def overlapping(completions):
        return [await draw(), sum(await asyncio.gather(draw(), draw()))]
"""


def test_random_numbers_depend_only_on_the_seed_the_step_and_the_row():
    groups = [(row(prompt=f"question {number}"), replies("a", "b")) for number in range(3)]
    with own_rewards(RANDOM, "plain overlapping") as rewards:
        together, later = rewards.score(groups, 5, 9), rewards.score(groups, 6, 9)
    with own_rewards(RANDOM, "plain overlapping") as resumed:
        apart = [resumed.score([group], 5, 9) for group in reversed(groups)]
    with own_rewards(RANDOM, "plain overlapping", "train.seed=1") as rewards:
        other_seed = rewards.score(groups, 5, 9)
    np.testing.assert_array_equal(np.concatenate(apart[::-1]), together)
    assert len(np.unique([together, later, other_seed])) == 3 * together.size


def test_async_calls_overlap_on_one_loop():
    code = """
        import asyncio

        BARRIER = asyncio.Barrier(3)

        async def meet(level):
            await BARRIER.wait()
            try:
                await asyncio.wait_for(asyncio.Event().wait(), 0.001)
            except TimeoutError:
                return level
    """
    with own_rewards(code, "meet", "rollout.reward_timeout=30") as rewards:
        for step in range(2):
            scores = rewards.score([(row(level=level), replies("a")) for level in range(3)], step, 2)
            assert scores.tolist() == [[0], [1], [2]]


@pytest.mark.slow
def test_files_in_two_folders_keep_their_own_neighbours_and_their_order():
    for folder, value in (("a", 1), ("b", 2)):
        Path(folder).mkdir()
        Path(folder, "helpers.py").write_text(f"VALUE = {value}\n")
        Path(folder, "math.py").write_text("import helpers, math\nf = lambda prompts: [math.floor(helpers.VALUE)]\n")
    entries = "[a/math.py:f, {function: length, limit: 4, weight: 0.5}, b/math.py:f, {function: a/math.py:f, name: g}]"
    with Rewards(recipe("", f"rewards={entries}")) as rewards:
        assert (rewards.names, rewards.weights) == (["f", "length", "f_2", "g"], [1, 0.5, 1, 1])
        assert rewards.score([(row(), replies("a"))], 0, 1).tolist() == [[1, -0.5, 2, 1]]


@pytest.mark.slow
def test_trls_own_rewards_and_tensors():
    from trl import rewards as trl

    code = """
        import torch
        from trl.rewards import accuracy_reward, reasoning_accuracy_reward, think_format_reward
        from trl.rewards import get_cosine_scaled_reward, get_repetition_penalty_reward

        cosine, repetition = get_cosine_scaled_reward(100), get_repetition_penalty_reward(2)

        def tensor(completions):
            return torch.arange(3, dtype=torch.bfloat16, requires_grad=True)

        def scalars(completions):
            return list(torch.rand(3))
    """
    sampled = replies(r"<think>1/3?</think>\boxed{\frac{1}{2}}", r"\boxed{0.5} so so so", r"<think>a</think>\boxed{3}")
    keywords = {"completions": [[{"role": "assistant", "content": each.response}] for each in sampled]}
    keywords["completion_ids"] = [each.token_ids for each in sampled]
    names = "accuracy_reward reasoning_accuracy_reward think_format_reward repetition cosine tensor scalars"
    with own_rewards(code, names) as rewards:
        scores, again = (rewards.score([(row(solution=r"$\frac{1}{2}$"), sampled)], 0, 1).T for _ in range(2))
    assert scores[:2].tolist() == [[1, 1, 0], [1, 0, 0]]
    assert scores[2].tolist() == trl.think_format_reward(**keywords) == [1, 0, 1]
    assert scores[3].tolist() == trl.get_repetition_penalty_reward(2)(**keywords)
    assert np.sign(scores[4]).tolist() == [1, 1, -1]
    assert scores[5].tolist() == [0, 1, 2]
    np.testing.assert_array_equal(scores, again)


def test_the_trial_refuses_a_parameter_that_no_row_has():
    with own_rewards("def f(completions, solution):\n    return [solution == [None]]", "f") as rewards:
        with pytest.raises(RewardError, match=r"mine.py:f .* data.jsonl:1: its parameter solution .* mean solutions"):
            rewards.try_on(row(solutions="4"), reply("Hello"), [row(2)])
        others = iter([row(2), row(3, solution="4"), row(4)])
        rewards.try_on(row(), reply("Hello"), others)
        assert next(others).place == "data.jsonl:4"
        assert rewards.score([(row(), replies("a"))], 0, 1).tolist() == [[1]]


@pytest.mark.slow
def test_the_trial_says_what_a_shipped_reward_lacks():
    lacking = {
        "exact_match": "no final reply to compare with.*column: NAME.*Its other columns are target",
        "{function: math, column: targte}": r"no value in the column targte\. Did you mean target",
        "json_schema": "schema: FILE.json",
        "tool_call": "does not end with an assistant's tool call",
    }
    for entry, message in lacking.items():
        with Rewards(recipe(f"rewards: [format, {entry}]")) as rewards, pytest.raises(RewardError, match=message):
            rewards.try_on(row(target="4"), reply("Hello"))
    with Rewards(recipe("rewards: [exact_match, length]")) as rewards:
        rewards.try_on(row(), reply("Hello"), [row(2, answer=0)])
        scores = rewards.score([(row(), replies("0")), (row(2, answer=0), replies("0"))], 0, 1)
    np.testing.assert_array_equal(scores, [[np.nan, -2 / 512], [1, -2 / 512]])


@pytest.mark.slow
def test_the_examples_in_the_docs():
    page = (ROOT / "docs/rewards.md").read_text()
    Path("rewards.py").write_text(re.search(r"```python\n(.*?)```", page, re.DOTALL)[1])
    first, second = re.findall(r"```yaml\n(.*?)```", page, re.DOTALL)
    assert len(recipe(second).rewards) == 4
    groups = [(row(answer=3, unit="kg"), replies("<think>1+2</think>It is 3 kg.", "<think>3 kg</think>4"))]
    with Rewards(recipe(first + "  - rewards.py:right_and_short")) as rewards:
        assert rewards.names == ["math", "format", "unit", "right_and_short"]
        assert rewards.score(groups, 0, 1).tolist() == [[1, 1, 1, 1 - 30 / 1000], [0, 1, 0, 0]]
