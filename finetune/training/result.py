"""The end of a run: writing its result, and saying what to do with it."""

from rich.console import Console

from finetune.checkpoint.export import write_result
from finetune.checkpoint.manifest import MANIFEST
from finetune.checkpoint.run_folder import RunFolder
from finetune.checkpoint.shards import Checkpoint
from finetune.checkpoint.store import CheckpointStore
from finetune.console import finetune_command, printable
from finetune.errors import counted
from finetune.storage.digests import file_digest, json_digest
from finetune.training.run_spec import Job


def finish(job: Job, run: RunFolder, store: CheckpointStore, step: int, console: Console) -> None:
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
    flags = ["--quantize", quantize] if (quantize := job.recipe.model.quantize) else []
    console.print(printable(f"Chat with it: {finetune_command('chat', '--model', str(run.path), *flags)}"))
