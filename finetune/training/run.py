"""One launch of a run on one rank: find out where the run stands, train on, and write the result."""

import shutil

from rich.console import Console

from finetune.checkpoint.manifest import Best
from finetune.checkpoint.resume import check_resumable
from finetune.checkpoint.run_folder import RunFolder
from finetune.checkpoint.shards import Checkpoint
from finetune.checkpoint.store import CheckpointStore
from finetune.config.deepspeed_file import DeepSpeedFile
from finetune.config.recipe import portable, to_yaml
from finetune.config.schema import Recipe
from finetune.console import message_if_slow, printable, progress_bar
from finetune.distributed.environment import return_freed_memory, reuse_freed_memory
from finetune.distributed.group import Group
from finetune.distributed.signals import StopRequest, ending_with
from finetune.distributed.zero.startup import join_group
from finetune.errors import EXIT_UNFINISHED, UserError
from finetune.training import metrics
from finetune.training.agreement import check_same_inputs, check_shared
from finetune.training.evaluation import own_requests
from finetune.training.plot import draw_curves
from finetune.training.progress import ProgressDisplay
from finetune.training.reference import Reference
from finetune.training.result import finish
from finetune.training.run_spec import Job, plan_job
from finetune.training.setup import assembled, choose_setup
from finetune.training.summary import summary
from finetune.training.trackers import tracking
from finetune.training.trainer import Trainer


def train(recipe: Recipe, zero: DeepSpeedFile, run: RunFolder, console: Console, stop: StopRequest) -> int:
    """Returns the exit status. Rank 0 holds the claim on `run`."""
    with message_if_slow(console, "Waiting for the other ranks to start."):
        group = join_group()
    with ending_with(group.local_peers()):
        check_shared(run, group)
        store = CheckpointStore(run.checkpoints)
        checkpoint = store.newest_whole(console.print, group)
        if not checkpoint and group.on_first_rank(run.state).has_saved:
            raise UserError(
                f"{run.path} holds a run whose checkpoints are gone. Restore {run.checkpoints} from a copy, or set "
                "output.dir to a new folder to start again."
            )
        with (
            message_if_slow(console, f"Preparing the data, and fetching any hub model's weights (see {run.logs})."),
            progress_bar(console, "Tokenizing") as progress,
        ):
            job = group.with_heartbeat(lambda: plan_job(recipe, zero, checkpoint, progress))
        check_same_inputs(job, group)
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
    group.all_gather_object(None)
    if group.rank == 0:
        draw_curves(run)
    if not job.is_finished(step, best):
        console.print(f"Stopped after step {step} of {job.total_steps}, and saved. Repeat the command to continue.")
        return EXIT_UNFINISHED
    if group.rank == 0:
        finish(job, run, store, step, console)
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
    with message_if_slow(console, "Compiling kernels. The first run may wait a minute for this."):
        setup = choose_setup(job, group)
    requests = own_requests(job, group)
    group.on_first_rank(lambda: run.write_recipe(to_yaml(portable(job.recipe))))
    group.on_first_rank(lambda: run.write_skipped(job.data.skipped_lines() if job.data.skipped else None))
    console.print(printable(summary(job, setup)))
    if group.device.type == "cpu" and job.quantized:
        return_freed_memory()
    reference = None
    if job.recipe.train.objective_spec.reference:
        reference = Reference(job, run.reference, group, setup.plan.precision, resumes=checkpoint is not None)
        if checkpoint and not reference.is_whole:
            reference.restore(setup, console)
    with assembled(job, setup, group, checkpoint) as runner:
        if reference:
            reference.complete(runner, console)
        loop = Trainer(runner, run, store, requests, reference, best)
        if checkpoint:
            console.print(f"Resuming from {checkpoint.folder}")
            loop.resume(checkpoint.manifest.progress)
        if group.device.type == "cpu" and not job.quantized:
            reuse_freed_memory(however_large=setup.plan.has_room)
        stop.defer()
        with (
            tracking(job.recipe.output.trackers if group.rank == 0 else (), run, loop.step, console.print),
            ProgressDisplay(console, loop.step, job.total_steps) as display,
        ):
            loop.train(stop, display)
    group.on_first_rank(lambda: shutil.rmtree(run.path / "offload" / "zero_stage_3", ignore_errors=True))
    return loop.step, loop.best
