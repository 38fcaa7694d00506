"""This module finds the files of a recipe's data source: a file, a folder, a glob or a hub dataset."""

import os
import re
import stat
from collections import deque
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path

from finetune.config.paths import (
    DATA_SUFFIXES,
    IMAGE_SUFFIXES,
    PACKED_SUFFIXES,
    TEXT_SUFFIXES,
    WORKBOOK_SUFFIXES,
    find_source,
)
from finetune.config.schema import Source
from finetune.errors import UserError
from finetune.storage.text import read_json

_TRAIN = ("train",)
_HELD_OUT = ("validation", "valid", "val", "dev", "eval", "test")
# A folder is read for the first of these kinds of file that it has.
_KINDS = (DATA_SUFFIXES, WORKBOOK_SUFFIXES, TEXT_SUFFIXES)
# Excel keeps a lock file, `~$name.xlsx`, beside an open workbook.
_NOT_DATA = re.compile(r"~\$.*|(readme|licen[cs]e)([._-]\w\w)?(\.md|\.txt)?|dataset_(infos?|dict)\.json", re.IGNORECASE)


@dataclass(frozen=True)
class SourceFiles:
    """Lists the files that hold a source's rows, in the order in which they are read."""

    name: str
    paths: list[Path]
    labels: list[str]
    """The name by which messages call each file."""
    left_out: list[Path]
    """The data files in the source's folder that are not read, such as those of another split."""


def list_files(source: Source, *, held_out: bool) -> SourceFiles:
    """Return a source's files, downloading them first if it is a hub dataset.

    If the source has several splits and names none, `held_out` picks its validation or test split, and not `train`.
    """
    found = find_source(source)
    if not found.paths:
        return _from_hub(found.name, source.subset, found.split, held_out)
    paths, left_out = [], []
    for path in sorted(found.paths, key=_natural_order):
        if stat.S_ISDIR(_status(path).st_mode):
            taken, others = _list_folder(path, found.split, held_out)
        else:
            taken, others = ([path], []) if path == Path(found.name).expanduser() or _may_be_data(path) else ([], [])
        paths += taken
        left_out += others
    if not paths:
        suffixes = ", ".join(suffix for kind in _KINDS for suffix in kind)
        raise UserError(f"{found.name} has no data file ({suffixes}). To read any other file, give its own path.")
    # `**` matches a folder, and then the files in it too.
    paths, read = list(dict.fromkeys(paths)), set(paths)
    return SourceFiles(found.name, paths, list(map(str, paths)), [path for path in left_out if path not in read])


def suffix_of(path: Path) -> str:
    """Return a file's extension in lower case, ignoring compression: `.jsonl` for `a.JSONL.gz`."""
    return (Path(path.stem) if path.suffix.lower() in PACKED_SUFFIXES else path).suffix.lower()


def _may_be_data(path: Path) -> bool:
    return not _NOT_DATA.fullmatch(path.name) and path.suffix.lower() not in IMAGE_SUFFIXES


def _natural_order(path: Path) -> list[str]:
    """Return a sort key that puts `part-2` before `part-10`."""
    return [piece.zfill(30) if piece.isdigit() else piece for piece in re.split(r"(\d+)", str(path))]


def _list_folder(folder: Path, split: str | None, held_out: bool) -> tuple[list[Path], list[Path]]:
    """Return the files to read from a folder, and the other data files in it, which are left out."""
    if (folder / "dataset_dict.json").is_file():
        folder /= _choose_split(str(folder), read_json(folder / "dataset_dict.json").get("splits", []), split, held_out)
    if (folder / "dataset_info.json").is_file() and (folder / "state.json").is_file():
        listed = read_json(folder / "state.json").get("_data_files")
        if not isinstance(listed, list) or not all(isinstance(each, dict) and "filename" in each for each in listed):
            raise UserError(f"{folder / 'state.json'} does not list the dataset's files. Save the dataset again.")
        return [folder / str(entry["filename"]) for entry in listed], []
    files = sorted(filter(_may_be_data, _walk(folder)), key=_natural_order)
    structured, workbooks, plain = ([path for path in files if suffix_of(path) in kind] for kind in _KINDS)
    # One workbook among many texts is their index, and one text among workbooks is their README.
    taken = structured or max(workbooks, plain, key=len)
    split_of = {path: _split_in(path.relative_to(folder), split) for path in taken}
    splits = [name for name in dict.fromkeys((*_TRAIN, *_HELD_OUT, split)) if name and name in split_of.values()]
    if split or (len(splits) > 1 and not held_out) or (held_out and set(splits) & set(_HELD_OUT)):
        chosen = _choose_split(str(folder), splits, split, held_out)
        split_of = {path: name for path, name in split_of.items() if name == chosen}
    return list(split_of), sorted({*structured, *workbooks, *plain} - {*split_of}, key=_natural_order)


def _walk(root: Path) -> list[Path]:
    """Return the files under a folder that are not hidden. Links are followed, and each folder is entered once.

    Linked folders wait for all the others, so that a folder which is also linked to is listed under its own name.
    """
    files: list[Path] = []
    folders, linked = [root], deque[Path]()
    # A link back to a folder above the root would loop too, by way of everything beside the root.
    seen = set(root.resolve().parents)
    while folders or linked:
        folder = folders.pop() if folders else linked.popleft()
        if (real := folder.resolve()) in seen:
            continue
        seen.add(real)
        try:
            entries = sorted(entry for entry in folder.iterdir() if not entry.name.startswith("."))
        except OSError as error:
            raise UserError(f"Cannot list {folder}: {error.strerror}. Make it readable, or move it away.") from error
        for entry in entries:
            if stat.S_ISDIR(mode := _status(entry).st_mode):
                (linked if entry.is_symlink() else folders).append(entry)
            elif stat.S_ISREG(mode):
                files.append(entry)
            elif any(suffix_of(entry) in kind for kind in _KINDS):
                raise UserError(f"{entry} is a pipe or a device, which cannot be read twice. Save it to a file.")
    return files


def _status(path: Path) -> os.stat_result:
    """Return the status of a file or a folder, or of what a link leads to."""
    try:
        return path.stat()
    except OSError as error:
        if os.path.islink(path):  # noqa: PTH114
            problem = f"{path} is a link to {path.readlink()}, which cannot be reached: {error.strerror}."
            raise UserError(f"{problem} Restore that, or remove the link.") from error
        raise UserError(f"Cannot read {path}: {error.strerror}. Make it readable, or move it away.") from error


def _split_in(path: Path, asked: str | None) -> str:
    """Return the first word of the path that names a split. A file that names none belongs to `train`."""
    words = re.split(r"[\W_\d]+", str(path).lower())
    return next((word for word in words if word in (asked, "train", *_HELD_OUT)), "train")


def _choose_split(name: str, splits: Collection[str], asked: str | None, held_out: bool) -> str:
    usual = [*(_HELD_OUT if held_out else _TRAIN), *(splits if len(splits) == 1 else ())]
    if chosen := next((split for split in ([asked] if asked else usual) if split in splits), None):
        return chosen
    problem = f"has no split {asked}" if asked else "has several splits"
    raise UserError(f"{name} {problem}. Write {name}:SPLIT, with one of: {', '.join(splits) or 'it has none'}.")


def _from_hub(name: str, subset: str | None, split: str | None, held_out: bool) -> SourceFiles:
    """Download a dataset with `datasets`, whose Arrow files are then read like any others."""
    import datasets

    try:
        splits = datasets.load_dataset(name, subset)
    except Exception as error:
        # No such dataset, no access and no network each come as another type, some of them the HTTP client's.
        reason = " ".join(str(error).split()[:60]) or type(error).__name__
        raise UserError(
            f"There is no file or folder {name}, and loading it from the hub failed ({reason}). "
            "Check the name. If the dataset has several configs, name one: {path: owner/name, subset: zh}."
        ) from error
    chosen = _choose_split(name, list(splits), split, held_out)
    paths = [Path(file["filename"]) for file in splits[chosen].cache_files]
    label = f"{name}:{chosen}"
    labels = [f"{label}, shard {number}" for number in range(1, len(paths) + 1)] if len(paths) > 1 else [label]
    return SourceFiles(label, paths, labels, [])
