"""One launch of a run on one rank: find out where the run stands, train on, and write the result."""

import secrets
import shutil
import time
from collections.abc import Iterator
from contextlib import contextmanager

from rich.console import Console

from finetune.checkpoint.export import write_result
from finetune.checkpoint.guard import check_resumable
from finetune.checkpoint.manifest import MANIFEST, Best
from finetune.checkpoint.run_folder import RunFolder
from finetune.checkpoint.shards import Checkpoint
from finetune.checkpoint.store import CheckpointStore
from finetune.config.recipe import portable, to_yaml
from finetune.config.schema import Recipe
from finetune.config.zero import ZeroFile
from finetune.errors import EXIT_UNFINISHED, FinetuneError, UserError, counted
from finetune.planner.advice import after_running_out
from finetune.planner.plan import Plan
from finetune.runtime.console import if_slow, own_command, printable, share_done
from finetune.runtime.group import Group
from finetune.runtime.hardware import is_out_of_memory
from finetune.runtime.ranks import reuse_freed_memory
from finetune.runtime.signals import StopRequest, ending_with
from finetune.runtime.zero.startup import join_group
from finetune.storage.digests import file_digest, json_digest
from finetune.storage.durable import write_text
from finetune.training import metrics
from finetune.training.assembly import assembled, choose_setup
from finetune.training.evaluation import own_questions
from finetune.training.job import Job, plan_job
from finetune.training.loop import Loop
from finetune.training.plot import draw_curves
from finetune.training.progress import ProgressDisplay
from finetune.training.summary import summary
from finetune.training.trackers import tracking

# NFS may show a new file to other machines only after a while.
_VISIBILITY_SECONDS = 10


def train(recipe: Recipe, zero: ZeroFile, run: RunFolder, console: Console, stop: StopRequest) -> int:
    """Returns the exit status. Rank 0 holds the claim on `run`."""
    with if_slow(console, "Waiting for the other ranks to start."):
        group = join_group()
    with ending_with(group.local_peers()):
        _check_shared(run, group)
        store = CheckpointStore(run.checkpoints)
        checkpoint = store.newest_whole(console.print, group)
        if not checkpoint and group.on_first_rank(run.state).has_saved:
            raise UserError(
                f"{run.path} holds a run whose checkpoints are gone. Restore {run.checkpoints} from a copy, or set "
                "output.dir to a new folder to start again."
            )
        with (
            if_slow(console, f"Preparing the data, and fetching any hub model's weights (see {run.logs})."),
            share_done(console, "Tokenizing") as progress,
        ):
            job = group.patiently(lambda: plan_job(recipe, zero, checkpoint, progress))
        _check_same_inputs(job, group)
        if checkpoint:
            check_resumable(checkpoint, job.identity, run.path)
        step = checkpoint.manifest.progress.step if checkpoint else 0
        best = group.on_first_rank(lambda: _best_so_far(job, checkpoint, store, console))
        group.on_first_rank(lambda: metrics.rewind(run.metrics, step))
        if job.is_finished(step, best):
            raised = "train.steps or train.epochs" if step >= job.total_steps else "train.patience"
            console.print(f"This run is already finished, at step {step}. To train on, raise {raised}.")
            group.on_first_rank(
                lambda: store.prune(recipe.output.keep, checkpoint.manifest.progress.best if checkpoint else None)
            )
        else:
            step, best = _train_on(job, run, store, checkpoint, best, group, console, stop)
    # From here on a rank may end at any time, so none may still be watching the others.
    group.exchange(None)
    if group.rank == 0:
        draw_curves(run)
    if not job.is_finished(step, best):
        console.print(f"Stopped after step {step} of {job.total_steps}, and saved. Repeat the command to continue.")
        return EXIT_UNFINISHED
    if group.rank == 0:
        _finish(job, run, store, step, console)
    return 0


def _best_so_far(job: Job, checkpoint: Checkpoint | None, store: CheckpointStore, console: Console) -> Best | None:
    if not (checkpoint and (best := checkpoint.manifest.progress.best)):
        return None
    is_same = (best.metric, best.data) == (job.recipe.train.best_metric, job.data.eval and job.data.eval.fingerprint)
    if is_same and store.folder_of(best.step).is_dir():
        return best
    console.print(f"Step {best.step} no longer counts as the best: it is gone, or the metric or its data has changed.")
    return None


def _train_on(
    job: Job,
    run: RunFolder,
    store: CheckpointStore,
    checkpoint: Checkpoint | None,
    best: Best | None,
    group: Group,
    console: Console,
    stop: StopRequest,
) -> tuple[int, Best | None]:
    """Returns the step that it got to, and the best so far."""
    with if_slow(console, "Compiling DeepSpeed's CPU kernels. Only the first run waits for this, a minute or more."):
        setup = choose_setup(job, group)
    questions = own_questions(job, group)
    group.on_first_rank(lambda: run.write_recipe(to_yaml(portable(job.recipe))))
    group.on_first_rank(lambda: run.write_skipped(job.data.skipped_lines() if job.data.skipped else None))
    console.print(printable(summary(job, setup)))
    with _advising(setup.plan), assembled(job, setup, group, checkpoint) as (engine, inputs):
        loop = Loop(job, setup.plan, engine, inputs, group, run, store, questions, best=best)
        if checkpoint:
            console.print(f"Resuming from {checkpoint.folder}")
            reached = checkpoint.manifest.progress
            loop.step, loop.updates, loop.skipped_in_a_row = reached.step, reached.updates, reached.skipped_in_a_row
        if group.device.type == "cpu":
            reuse_freed_memory(however_large=setup.plan.has_room)
        stop.defer()
        with (
            tracking(job.recipe.output.trackers if group.rank == 0 else (), run, loop.step, console.print),
            ProgressDisplay(console, loop.step, job.total_steps) as display,
        ):
            loop.train(stop, display)
    group.on_first_rank(lambda: shutil.rmtree(run.path / "offload" / "zero_stage_3", ignore_errors=True))
    return loop.step, loop.best


@contextmanager
def _advising(plan: Plan) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if not is_out_of_memory(error):
            raise
        raise FinetuneError(
            f"Out of memory. {after_running_out(plan)} Repeating the command continues from the last checkpoint."
        ) from error


def _check_shared(run: RunFolder, group: Group) -> None:
    probe = run.path / group.exchange(f".probe-{secrets.token_hex(8)}")[0]
    group.on_first_rank(lambda: write_text(probe, ""))
    deadline = time.monotonic() + _VISIBILITY_SECONDS
    while not (visible := probe in run.path.iterdir()) and time.monotonic() < deadline:
        time.sleep(0.2)
    seen = group.exchange(visible)
    if group.rank == 0:
        probe.unlink()
    if not all(seen):
        raise UserError(
            f"Rank {seen.index(False)} does not see the files that rank 0 writes to {run.path}. "
            "Put output.dir on storage that all machines share."
        )


def _check_same_inputs(job: Job, group: Group) -> None:
    own = {
        "model.path": job.identity.base.fingerprint,
        "data.train": job.identity.data.fingerprint,
        "data.eval": job.data.eval and job.data.eval.fingerprint,
    }
    first, *others = group.exchange(own)
    for rank, theirs in enumerate(others, 1):
        if differing := [key for key in own if theirs[key] != first[key]]:
            raise UserError(f"{differing[0]} is not the same on ranks 0 and {rank}. Give every machine the same files.")


def _finish(job: Job, run: RunFolder, store: CheckpointStore, step: int, console: Console) -> None:
    """The result is made from a checkpoint, so nothing is gathered, and a launch that was killed here can finish it."""
    last = Checkpoint.open(store.folder_of(step))
    source, result = store.best_or(last, console.print), run.result(is_adapter=job.identity.adapter is not None)
    # An adapter names its base, which may have moved.
    checksum = json_digest([file_digest(source.folder / MANIFEST), job.identity.adapter and job.identity.base.path])
    if run.state().result_of != checksum or not result.is_dir():
        write_result(source, result, base_path=job.identity.base.path)
    run.record(result_of=checksum, finished_at=step, base_fingerprint=job.identity.base.fingerprint)
    if step < job.total_steps:
        console.print(
            f"Stopped early, at step {step}: {counted(job.recipe.train.patience or 0, 'evaluation')} brought no gain."
        )
    if (best := last.manifest.progress.best) and best.step == source.manifest.progress.step:
        console.print(
            f"Step {best.step} was the best, with {best.metric} {best.value:.4g}, and the result is made from it."
        )
    console.print(f"Finished. The result is in {result}")
    console.print(printable(f"Chat with it: {own_command('chat', '--model', str(run.path))}"))
