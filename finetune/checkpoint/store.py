"""Saves checkpoints atomically, finds the newest intact one, and removes old ones."""

import os
import re
import shutil
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from finetune.checkpoint.manifest import MANIFEST, Best, DamagedCheckpoint, Identity, Manifest, Progress, Shard
from finetune.checkpoint.shards import Checkpoint, check_coverage, shard_name, write_shard
from finetune.distributed.group import Group
from finetune.errors import FinetuneError, UserError, explain_read_errors, listing
from finetune.storage.durable import explain_write_errors, publish, retired_path, staging_path, sync

if TYPE_CHECKING:
    from finetune.distributed.zero.state import OptimizerShard

_STEP_FOLDER = re.compile(r"step-([0-9]+)")
_LEFTOVER = re.compile(r"\.step-[0-9]+\.(partial|old)")
_OWN_FILE = re.compile(rf"rank-[0-9]+\.safetensors|{re.escape(MANIFEST)}")


class CheckpointStore:
    """The `checkpoints/` folder of a run, which has a `step-N/` folder for each checkpoint."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._damaged: set[Path] = set()

    def folder_of(self, step: int) -> Path:
        """Return the folder of a step's checkpoint, whether or not it exists."""
        return self.folder / f"step-{step}"

    def best_or(self, newest: Checkpoint, warn: Callable[[str], None]) -> Checkpoint:
        """Return the best checkpoint by `train.best_metric`, or `newest` if there is no best or it is damaged."""
        if not (best := newest.manifest.progress.best) or best.step == newest.manifest.progress.step:
            return newest
        try:
            return Checkpoint.open(self.folder_of(best.step)).verify()
        except DamagedCheckpoint as error:
            warn(f"{error}, and it was the best. Using {newest.folder.name}, the newest intact checkpoint.")
            return newest

    def newest_first(self) -> list[Path]:
        """Return the folders of all checkpoints, intact or not, from the newest to the oldest."""
        entries = [entry for entry in self.folder.glob("step-*") if entry.is_dir()]
        steps = {int(match[1]): entry for entry in entries if (match := _STEP_FOLDER.fullmatch(entry.name))}
        return [steps[step] for step in sorted(steps, reverse=True)]

    def newest_whole(self, warn: Callable[[str], None], group: Group | None = None) -> Checkpoint | None:
        """Return the newest intact checkpoint, and warn about each damaged one that is newer.

        The result is None only if there is no checkpoint at all. With a `group`, every rank must call this, and each
        verifies a share of the files.
        """
        rank, ranks = (group.rank, group.size) if group else (0, 1)

        def verify(folder: Path) -> Checkpoint:
            return Checkpoint.open(folder).verify(rank, ranks)

        problems = []
        for folder in group.on_first_rank(self.newest_first) if group else self.newest_first():
            try:
                checkpoint = group.on_all_ranks(partial(verify, folder)) if group else verify(folder)
            except DamagedCheckpoint as error:
                problems.append(str(error))
                self._damaged.add(folder)
                continue
            for problem in problems:
                warn(f"{problem}. Using {folder.name}, the newest intact checkpoint.")
            return checkpoint
        if problems:
            raise UserError(
                f"Every checkpoint in {self.folder} is damaged:\n{listing(problems)}\n"
                "Restore those files from a backup, or set output.dir to a new folder to start again."
            )
        return None

    def save(
        self,
        group: Group,
        state: "OptimizerShard",
        identity: Identity,
        progress: Progress,
        recipe: dict[str, Any],
        keep: int,
    ) -> None:
        """Save a checkpoint, and then prune the old ones down to `keep`. Every rank must call this.

        Each rank writes its own shard into a hidden folder. Rank 0 adds the manifest, and renames the folder only when
        everything is on the disk, so a crash leaves either a complete checkpoint or none.
        """
        target = self.folder_of(progress.step)
        staged = staging_path(target)

        def begin() -> None:
            with explain_write_errors(target):
                self._remove_leftovers()
                staged.mkdir(parents=True, exist_ok=True)
                sync(self.folder.parent)

        def write() -> Shard:
            with explain_write_errors(target):
                return write_shard(staged / shard_name(group.rank), state.ranges, state.tensors())

        def finish() -> None:
            files = {shard_name(rank): shard for rank, shard in enumerate(shards)}
            manifest = Manifest(identity=identity, progress=progress, recipe=recipe, files=files)
            check_coverage(manifest)
            with explain_write_errors(target):
                manifest.write(staged)
                if os.path.lexists(target):
                    _remove(target)
                publish(staged, target)
                self._damaged.discard(target)
                self.prune(keep, progress.best)

        try:
            group.on_first_rank(begin)
            shards = group.gather_results(write)
            group.on_first_rank(finish)
        except FinetuneError:
            if group.rank == 0:
                shutil.rmtree(staged, ignore_errors=True)
            raise

    def prune(self, keep: int, best: Best | None = None) -> None:
        """Remove all but the best checkpoint and the newest `keep` intact ones.

        A damaged checkpoint does not count towards `keep`, and is removed once there is a newer intact one.
        """
        self._remove_leftovers()
        kept = 0
        for folder in self.newest_first():
            if kept >= keep and best and folder == self.folder_of(best.step):
                continue
            if kept >= keep or (kept and folder in self._damaged):
                _remove(folder)
            elif folder not in self._damaged:
                kept += 1

    def _remove_leftovers(self) -> None:
        """Delete the hidden folders of saves and removals that were interrupted."""
        for entry in self.folder.glob(".step-*"):
            if _LEFTOVER.fullmatch(entry.name):
                _delete(entry)


@explain_read_errors("the checkpoint")
def find_checkpoint(path: Path, warn: Callable[[str], None]) -> Checkpoint:
    """Open and verify the checkpoint at `path`. Of a run folder, take the best one, or else the newest intact one."""
    if not path.is_dir():
        raise UserError(f"There is no folder {path}. Give a run's output.dir, or one of its checkpoints.")
    if any(_OWN_FILE.fullmatch(entry.name) for entry in path.iterdir()):
        try:
            return Checkpoint.open(path).verify()
        except DamagedCheckpoint as error:
            raise UserError(f"{error}. Restore it from a backup, or use another checkpoint.") from error
    store = CheckpointStore(path / "checkpoints" if (path / "checkpoints").is_dir() else path)
    if (newest := store.newest_whole(warn)) is None:
        raise UserError(f"{path} holds no checkpoint. Give a run's output.dir, or one of its checkpoints.")
    return store.best_or(newest, warn)


def holds_checkpoints(path: Path) -> bool:
    """Tell whether a folder is a checkpoint, or a run's `checkpoints/` folder with one in it."""
    return any(any(path.glob(f"{inside}rank-*.safetensors")) for inside in ("", "step-*/"))


def _remove(folder: Path) -> None:
    """Remove a checkpoint. It is renamed first, so that a crash cannot leave half of it under a checkpoint's name."""
    _delete(folder.rename(retired_path(folder)))


def _delete(folder: Path) -> None:
    """Delete a checkpoint's own files. If a user has added others, they stay in a folder named `files-from-step-N`."""
    if folder.is_symlink():
        # The link may point to a user's archive or to another run's checkpoint, so only the link goes.
        folder.unlink()
        return
    if folder.is_dir():
        for entry in folder.iterdir():
            if _OWN_FILE.fullmatch(entry.name):
                entry.unlink()
        if not any(folder.iterdir()):
            folder.rmdir()
            return
    name = f"files-from-{folder.stem.lstrip('.')}"
    while (folder.parent / name).exists():
        name += "+"
    folder.rename(folder.parent / name)
