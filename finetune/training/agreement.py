"""Checking that all machines of a job see the same files."""

import secrets
import time

from finetune.checkpoint.run_folder import RunFolder
from finetune.distributed.group import Group
from finetune.errors import UserError
from finetune.storage.durable import write_text
from finetune.training.run_spec import Job

# NFS may show a new file to other machines only after a while.
_VISIBILITY_SECONDS = 10


def check_shared(run: RunFolder, group: Group) -> None:
    probe = run.path / group.all_gather_object(f".probe-{secrets.token_hex(8)}")[0]
    group.on_first_rank(lambda: write_text(probe, ""))
    deadline = time.monotonic() + _VISIBILITY_SECONDS
    while not (visible := probe in run.path.iterdir()) and time.monotonic() < deadline:
        time.sleep(0.2)
    seen = group.all_gather_object(visible)
    if group.rank == 0:
        probe.unlink()
    if not all(seen):
        raise UserError(
            f"Rank {seen.index(False)} does not see the files that rank 0 writes to {run.path}. "
            "Put output.dir on storage that all machines share."
        )


def check_same_inputs(job: Job, group: Group) -> None:
    own = {
        "model.path": job.identity.base.fingerprint,
        "data.train": job.identity.data.fingerprint,
        "data.eval": job.data.eval and job.data.eval.fingerprint,
    }
    first, *others = group.all_gather_object(own)
    for rank, theirs in enumerate(others, 1):
        if differing := [key for key in own if theirs[key] != first[key]]:
            raise UserError(f"{differing[0]} is not the same on ranks 0 and {rank}. Give every machine the same files.")
