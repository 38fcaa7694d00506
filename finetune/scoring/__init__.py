"""Metrics and rewards, which are functions of a reply and the row that it answers.

Rewards start at `rewards.py`, which runs on a rank. It builds each call's `keywords`, and sends them through `process`
to a `worker`, where `functions` loads and calls the user's code or the rewards in `shipped`. This file imports nothing,
so that a worker starts without torch.
"""
