"""A run's `checkpoints/` folder: saving one atomically, finding the newest whole one, and removing old ones."""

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
from finetune.errors import FinetuneError, UserError, listing
from finetune.storage.durable import explain_write_errors, publish, retired_path, staging_path, sync

if TYPE_CHECKING:
    from finetune.distributed.zero.state import OptimizerShard

_STEP_FOLDER = re.compile(r"step-([0-9]+)")
_LEFTOVER = re.compile(r"\.step-[0-9]+\.(partial|old)")
_OWN_FILE = re.compile(rf"rank-[0-9]+\.safetensors|{re.escape(MANIFEST)}")


class CheckpointStore:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._damaged: set[Path] = set()

    def folder_of(self, step: int) -> Path:
        return self.folder / f"step-{step}"

    def best_or(self, newest: Checkpoint, warn: Callable[[str], None]) -> Checkpoint:
        """The checkpoint that the run's result is made from."""
        if not (best := newest.manifest.progress.best) or best.step == newest.manifest.progress.step:
            return newest
        try:
            checkpoint = Checkpoint.open(self.folder_of(best.step))
            checkpoint.verify()
        except DamagedCheckpoint as error:
            warn(f"{error}, and it was the best. Using {newest.folder.name}, the newest whole checkpoint.")
            return newest
        return checkpoint

    def newest_first(self) -> list[Path]:
        entries = [entry for entry in self.folder.glob("step-*") if entry.is_dir()]
        steps = {int(match[1]): entry for entry in entries if (match := _STEP_FOLDER.fullmatch(entry.name))}
        return [steps[step] for step in sorted(steps, reverse=True)]

    def newest_whole(self, warn: Callable[[str], None], group: Group | None = None) -> Checkpoint | None:
        """None only when there is no checkpoint at all. With a group, its ranks share the checking."""

        def verified(folder: Path) -> None:
            Checkpoint.open(folder).verify(*((group.rank, group.dims.world_size) if group else ()))

        problems = []
        for folder in group.on_first_rank(self.newest_first) if group else self.newest_first():
            try:
                group.on_all_ranks(partial(verified, folder)) if group else verified(folder)
            except DamagedCheckpoint as error:
                problems.append(str(error))
                self._damaged.add(folder)
                continue
            for problem in problems:
                warn(f"{problem}. Using {folder.name}, the newest whole checkpoint.")
            return Checkpoint.open(folder)
        if problems:
            raise UserError(
                f"No checkpoint in {self.folder} is whole:\n{listing(problems)}\n"
                "Restore those files from a copy, or set output.dir to a new folder to start again."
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
        """Every rank writes its own file. The folder gets its name only when all of them are on the disk."""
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
        """Keep the best, and the newest whole ones. A damaged one never counts, and goes once a whole one is newer."""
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
        for entry in self.folder.iterdir() if self.folder.is_dir() else ():
            if _LEFTOVER.fullmatch(entry.name):
                _empty(entry)


def find_checkpoint(path: Path, warn: Callable[[str], None]) -> Checkpoint:
    """The checkpoint at `path`, or the best or else the newest whole one of the run there, verified."""
    if not path.is_dir():
        raise UserError(f"There is no folder {path}. Give a run's output.dir, or one of its checkpoints.")
    if any(_OWN_FILE.fullmatch(entry.name) for entry in path.iterdir()):
        try:
            checkpoint = Checkpoint.open(path)
            checkpoint.verify()
        except DamagedCheckpoint as error:
            raise UserError(f"{error}. Restore it from a copy, or use another checkpoint.") from error
        return checkpoint
    store = CheckpointStore(path / "checkpoints" if (path / "checkpoints").is_dir() else path)
    if (newest := store.newest_whole(warn)) is None:
        raise UserError(f"{path} holds no checkpoint. Give a run's output.dir, or one of its checkpoints.")
    return store.best_or(newest, warn)


def holds_checkpoints(path: Path) -> bool:
    return any(any(path.glob(f"{inside}rank-*.safetensors")) for inside in ("", "step-*/"))


def _remove(folder: Path) -> None:
    """Renamed first, so that a kill cannot leave half a checkpoint under a checkpoint's name."""
    retired = retired_path(folder)
    folder.rename(retired)
    _empty(retired)


def _empty(folder: Path) -> None:
    """Delete our files. Anybody else's stay, under a name that no longer looks like a checkpoint's."""
    if folder.is_symlink():
        # What it points to is somebody's archive, or another run's checkpoint.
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
