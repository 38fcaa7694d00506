"""Resolves the paths in a recipe. A path may name a file, a folder, a glob, a Hub repository or a shipped file."""

import glob
import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from finetune.config.schema import Source, expand_home
from finetune.errors import UserError, did_you_mean

HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*", re.ASCII)
DATA_SUFFIXES = (".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".parquet", ".arrow")
WORKBOOK_SUFFIXES = (".xlsx", ".xlsm")
IMAGE_SUFFIXES = (".png", ".jpg", ".jpeg", ".webp", ".bmp", ".gif", ".tif", ".tiff", ".avif")
TEXT_SUFFIXES = (".txt", ".text", ".md")
PACKED_SUFFIXES = (".gz", ".bz2", ".xz")
_WITH_SPLIT = re.compile(r"(.+):(\w[\w.]*)")


@dataclass(frozen=True)
class ResolvedSource:
    """What the path of a data source turned out to name."""

    name: str
    """The path as it was written, without any `:split`."""
    split: str | None
    paths: list[Path]
    """The file, the folder or the glob's matches. The list is empty for a Hub dataset."""


def find_source(source: Source) -> ResolvedSource:
    """Resolve a data source without reading it or going online. Local files win over a Hub dataset of the same name."""
    name, split = _name_and_split(source)
    path = expand_home(name)
    if _exists(name):
        if not (path.is_file() or path.is_dir()):
            raise UserError(f"{path} is a pipe or a device, which cannot be read twice. Save it to a file.")
        if path.is_file() and split:
            raise UserError(f"{path} is one file, so it has no split {split}. Remove the split.")
        return ResolvedSource(name, split, [path])
    if glob.has_magic(name) and "\0" not in name:
        if matches := [Path(match) for match in glob.glob(str(path), recursive=True)]:  # noqa: PTH207
            return ResolvedSource(name, split, matches)
        raise UserError(f"no file matches {name}. Check the pattern, and the working directory ({Path.cwd()}).")
    if _is_on_hub(name):
        return ResolvedSource(name, split, [])
    several = " Write several sources as a list: [a.jsonl,b.jsonl]." if "," in name else ""
    raise UserError(describe_missing("file", path) + several)


def portable_source(source: Source) -> str | dict[str, Any]:
    """Return a source as a recipe would write it, with a path that works from any working directory."""
    # Every checkpoint calls this, so unlike `find_source` it must not fail once the files have gone.
    path, (name, _) = source.path, _name_and_split(source)
    if not _is_on_hub(name) and not expand_home(path).is_absolute():
        here = str(Path.cwd())
        path = str(Path(glob.escape(here) if glob.has_magic(name) and not _exists(name) else here, path))
    settings = source.model_dump(exclude_unset=True, exclude={"path"})
    return {"path": path, **settings} if settings else path


def _name_and_split(source: Source) -> tuple[str, str | None]:
    """Take `path:split` apart, unless a file really has that name."""
    short = None if _exists(source.path) else _WITH_SPLIT.fullmatch(source.path)
    return (short[1], short[2]) if short else (source.path, source.split)


def describe_missing(kind: Literal["file", "folder"], path: Path) -> str:
    """Return a message that says the path does not exist, and suggests a similar name beside it."""
    if _exists(path):
        return f"{path} is not a {kind}."
    try:
        neighbours = [entry.name for entry in path.parent.iterdir()]
    except (OSError, ValueError):
        neighbours = []
    where = "" if path.is_absolute() else f" in the working directory, {Path.cwd()}"
    return f"there is no {kind} {path}{where}.{did_you_mean(path.name, neighbours)}"


def _is_on_hub(name: str) -> bool:
    """Tell a Hub id such as `owner/name` from a mistyped local path such as `data/trian.jsonl`."""
    is_file_name = name.lower().endswith((*DATA_SUFFIXES, *WORKBOOK_SUFFIXES, *TEXT_SUFFIXES, *PACKED_SUFFIXES))
    return bool(HUB_ID.fullmatch(name)) and not is_file_name and not _exists(name.partition("/")[0])


def _exists(name: str | Path) -> bool:
    """Tell whether a path exists. `Path.exists` would raise for a name that is too long."""
    return os.path.exists(expand_home(name))  # noqa: PTH110


Kind = Literal["recipes", "ds_configs"]


def shipped_folder(kind: Kind) -> Path:
    """Return the folder of the shipped files. It is inside the package in a wheel, and beside it in a checkout."""
    package = Path(__file__).resolve().parent.parent
    return package / "shipped" / kind if (package / "shipped").is_dir() else package.parent / kind


def find_file(name: str, kind: Kind, place: str, named_in: Path | None = None) -> Path:
    """Find a recipe or a DeepSpeed file. `place` begins the error message, and says where the name was written.

    The search tries the working directory, then the folder of the recipe `named_in`, and then the shipped files.
    """
    path = expand_home(name)
    candidates = [path]
    if named_in:
        candidates.append(named_in.parent / path)
    if path.name == name:
        candidates.append(shipped_folder(kind) / name)
    for candidate in candidates:
        # A user's glm4_lora.yaml may extend the shipped file of the same name.
        if candidate.is_file() and not (named_in and candidate.samefile(named_in)):
            return candidate
    names = sorted(file.name for file in shipped_folder(kind).iterdir())
    raise UserError(
        f"{place}: there is no file {name}.{did_you_mean(path.name, names)} The shipped files are {', '.join(names)}."
    )
