"""The port at which a job's ranks meet."""

import socket
from datetime import timedelta

import torch.distributed as dist

from finetune.distributed.launcher import free_port


def test_a_chosen_port_is_kept_for_the_ranks_while_other_jobs_start_servers():
    chosen = [free_port() for _ in range(100)]
    given_to_others = set()
    for _ in range(5000):
        with socket.create_server(("127.0.0.1", 0)) as other:
            given_to_others.add(other.getsockname()[1])
    assert len(set(chosen)) == 100
    assert not given_to_others & set(chosen)
    store = dist.TCPStore("127.0.0.1", chosen[0], world_size=1, is_master=True, timeout=timedelta(seconds=30))
    assert store.port == chosen[0]
