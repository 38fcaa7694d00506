"""Things for a rank to do at a chosen moment. Give one to `Ranks` as `prepare`, through `functools.partial`."""

import os
import time


def during_step(step, rank, action):
    """Call `action` on one rank, or with None on all, once the gradients of `step` are computed."""
    from finetune.training.trainer import Trainer

    advance = Trainer._advance

    def advance_and_act(self, *arguments):
        line = advance(self, *arguments)
        if self.step == step and rank in (None, self.group.rank):
            action()
        return line

    Trainer._advance = advance_and_act


def signal_self(number):
    os.kill(os.getpid(), number)


def wait_for(condition, seconds=300):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, f"still waiting after {seconds} seconds"
        time.sleep(0.002)
