"""A reward that goes wrong is named with its row, and its processes never outlive the rank."""

import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import psutil
import pytest

from finetune.distributed.signals import STOP_SIGNALS, _has_ended
from finetune.scoring.functions import Misuse, checked_scores
from finetune.scoring.rewards import RewardError
from tests.scoring.support import own_rewards, replies, reply, row
from tests.support.runs import ROOT

pytestmark = pytest.mark.usefixtures("workspace")

# The second of three rows meets the fault, which is on line 8. The others are still waiting when an async one does.
FAULTY = """
import asyncio, ctypes, json, os, signal, subprocess, sys, time

def fine(completions):
    return [1, 1]

{kind}def faulty(completions, bad):
    if bad[0]:
        {fault}
    {rest}
    return [0, 0]

async def inner(action):
    action()
"""
GROUPS = [(row(line, bad=line == 2), replies("a", "b")) for line in (1, 2, 3)]
HOLD_THE_GIL = "ctypes.PyDLL(None).sleep(1000)"
HANG = "did not return within 1 seconds.*rollout.reward_timeout"


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@pytest.mark.parametrize(
    ("kind", "fault", "message"),
    [
        ("", "json.loads('')", r"raised JSONDecodeError at .*/mine.py:8: Expecting value"),
        ("", "return [1, float('nan')]", "returned nan for completion 2.*or None where"),
        slow("", "sys.exit(0)", r"called sys.exit\(0\) at .*/mine.py:8"),
        slow("", "raise KeyboardInterrupt", "raised KeyboardInterrupt at"),
        slow("", "os.fork() or time.sleep(1000); os._exit(0)", "ended its process with exit status 0"),
        slow("", "os.kill(os.getpid(), signal.SIGKILL)", "ended its process by signal 9.*out of memory"),
        slow("", HOLD_THE_GIL, HANG),
        slow("async ", "await asyncio.sleep(0); 1 / 0", r"raised ZeroDivisionError at .*/mine.py:8"),
        slow("async ", "return [1]", "returned 1 score for 2 completions"),
        slow("async ", "await asyncio.gather(inner(sys.exit))", r"called sys.exit\(None\) at .*/mine.py:13"),
        slow("async ", f"await asyncio.gather(inner(lambda: {HOLD_THE_GIL}))", HANG),
        slow("async ", "await asyncio.Event().wait()", HANG),
    ],
)
def test_a_fault_names_the_function_and_the_row(kind, fault, message):
    code = FAULTY.format(kind=kind, fault=fault, rest="await asyncio.sleep(0.05)" if kind else "")
    rewards = own_rewards(code, "fine faulty", f"rollout.reward_timeout={1 if message == HANG else 60}")
    expected = f"reward mine.py:faulty failed on the row at data.jsonl:2: it {message}"
    with rewards, pytest.raises(RewardError, match=expected):
        rewards.score(GROUPS, 0, 1)


@pytest.mark.parametrize(
    ("result", "message"),
    [
        (None, "None, which is not a list"),
        (1.0, "not a list"),
        ("10", "not a list"),
        ({0: 1, 1: 0}, "not a list"),
        ({0, 1}, "not a list"),
        (np.float32(1), "not a list"),
        ([1, 2, 3], "3 scores for 2 completions"),
        ([1, "1"], "'1' for completion 2"),
        (np.array([np.inf, 1]), "inf for completion 1"),
        ([10**400, 1], "for completion 1"),
        ([1j, 1], "1j for completion 1"),
        (np.ones((2, 2)), r"\[1.0, 1.0\] for completion 1"),
    ],
)
def test_results_that_are_not_scores(result, message):
    with pytest.raises(Misuse, match=message):
        checked_scores(result, 2)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("code", "message"),
    [
        ("def reward(:\n", r"raised SyntaxError at .*/mine.py:1"),
        ("x = 1\nimport absent_module\n", r"raised ModuleNotFoundError at .*/mine.py:2"),
        ("def rewards(completions): ...\n", r"is not in .*/mine.py. Did you mean rewards\?"),
        ("class reward: ...\n", "is a class"),
        ("reward = 3\n", "is 3, which cannot be called"),
    ],
)
def test_a_function_that_cannot_be_loaded(code, message):
    expected = f"mine.py:reward could not be loaded: it {message}"
    with own_rewards(code, "reward") as rewards, pytest.raises(RewardError, match=expected):
        rewards.try_on(row(), reply("Hello"))


@pytest.mark.slow
def test_a_failed_trial_shows_its_reply_and_leaves_the_rewards_usable():
    with own_rewards("def number(completions):\n    return [int(completions[0])]", "number") as rewards:
        with pytest.raises(RewardError, match=r"(?s)ValueError at .*mine.py:2.*made-up reply, 'Hello'"):
            rewards.try_on(row(prompt="?"), reply("Hello"))
        assert rewards.score([(row(prompt="?"), replies("3"))], 0, 1).tolist() == [[3]]


@pytest.mark.slow
def test_a_rewards_own_fork_exits_with_its_status_and_never_answers():
    code = """
        import os, sys

        def statuses(completions):
            for ending in (lambda: sys.exit(3), lambda: 1 / 0, lambda: None):
                if (child := os.fork()) == 0:
                    ending()
                    yield 9
                    return
                yield os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    """
    with own_rewards(code, "statuses") as rewards:
        assert rewards.score([(row(), replies("a", "b", "c"))], 0, 1).tolist() == [[3], [1], [0]]


def wait_until(condition):
    """pytest's own time limit ends a wait that is in vain."""
    while not condition():
        time.sleep(0.02)


def test_a_worker_survives_stop_signals_but_its_own_processes_do_not():
    code = """
        import atexit, multiprocessing, os, subprocess, time

        atexit.register(lambda: open("exited", "w").close())
        LEFT_RUNNING = subprocess.Popen(["sleep", "1000"])

        def statuses(completions):
            program, fork = subprocess.Popen(["sleep", "1000"]), multiprocessing.Process(target=time.sleep, args=[1000])
            fork.start()
            program.terminate(), fork.terminate(), fork.join()
            return [program.wait(), fork.exitcode, os.getpid()]
    """
    groups = [(row(), replies("a", "b", "c"))]
    with own_rewards(code, "statuses", "rollout.reward_timeout=30") as rewards:
        *statuses, pid = rewards.score(groups, 0, 1)[:, 0].astype(int).tolist()
        assert statuses == [-signal.SIGTERM] * 2
        family = [psutil.Process(pid), *psutil.Process(pid).children()]
        for number in STOP_SIGNALS:
            os.kill(pid, number)
        assert rewards.score(groups, 0, 1)[2, 0] == pid
    assert Path("exited").exists() and len(family) == 3
    wait_until(lambda: all(map(_has_ended, family)))


@pytest.mark.slow
def test_nothing_outlives_a_rank_that_is_killed():
    code = f"""
        import ctypes, subprocess

        def stuck(completions):
            subprocess.Popen(["sleep", "1000"])
            print("stuck")
            {HOLD_THE_GIL}
    """
    script = f"from tests.scoring.support import *; own_rewards({code!r}, 'stuck').try_on(row(), reply('a'))"
    environment = os.environ | {"PYTHONPATH": str(ROOT)}
    with subprocess.Popen([sys.executable, "-c", script], stdout=subprocess.PIPE, env=environment) as rank:
        assert rank.stdout.readline() == b"stuck\n"
        family = psutil.Process(rank.pid).children(recursive=True)
        rank.kill()
    assert len(family) == 3
    wait_until(lambda: all(map(_has_ended, family)))
