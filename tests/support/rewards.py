"""Rewards for the tiny models, whose replies are noise. TRL can call them too."""

import os
import time


def low_ids(completion_ids, **_):
    return [sum(token % 7 < 3 for token in ids) / len(ids) for ids in completion_ids]


def sometimes(completion_ids, parity, **_):
    """It does not apply to some replies, nor to any of a row without a parity."""
    return [
        None if wanted is None or ids[0] % 4 == 0 else float(ids[0] % 2 == wanted)
        for ids, wanted in zip(completion_ids, parity, strict=True)
    ]


def breaks_later(completion_ids, trainer_state, parity, **_):
    """From the third step on, it does to one row what the environment says."""
    fault = os.environ.get("REWARD_FAULT") if trainer_state.global_step >= 2 and parity[0] == 1 else None
    if fault == "raises":
        raise ValueError("no such answer")
    if fault == "hangs":
        time.sleep(600)
    return low_ids(completion_ids)
