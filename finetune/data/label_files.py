"""A label file describes the image that has its stem, as `labels/cat.json` does `images/cat.jpg`. This finds those."""

import os
import re
from collections import Counter, defaultdict
from contextlib import suppress
from functools import cache
from itertools import islice
from pathlib import Path

from finetune.config.paths import IMAGE_SUFFIXES
from finetune.config.schema import ReadOptions
from finetune.data.sources import suffix_of

_LABEL_SUFFIXES = (".json", ".txt")
_IMAGE_WORD = r"(jpeg|png)?images?|imgs?|photos?|pics?|pictures?|jpe?gs?|pngs?|frames?|scans?|图片?|图像|照片"
# One more word is allowed, as in `train_images` or `images2017`. A longer name is some other project's folder.
_IMAGE_FOLDER = re.compile(rf"([^\W_]+[-_ .])?({_IMAGE_WORD})|({_IMAGE_WORD})([-_ .][^\W_]+|\d{{4}})", re.IGNORECASE)
_LABEL_FOLDER = re.compile(
    r"((train|val|valid|dev|test)[-_ .])?(labels?|ann|anns|annotations?|captions?|jsons?|texts?|txt|gt|标注|标签)",
    re.IGNORECASE,
)


def images_by_stem(paths: list[Path], read_options: ReadOptions) -> list[list[str]]:
    """Return the images that have the stem of each file: those beside it, or else those in a neighbouring folder.

    Each folder is listed once. A neighbour is told by its name, or by having the same stems as the files.
    """
    if read_options.columns.get("images", "") is None:
        return [[] for _ in paths]
    entries = cache(_entries)

    @cache
    def stems(folder: Path) -> dict[str, list[str]]:
        found = defaultdict(list)
        for name in entries(folder):
            if Path(name).suffix.lower() in IMAGE_SUFFIXES:
                found[Path(name).stem].append(str(folder / name))
                # Some tools call the label of `cat.jpg` `cat.jpg.json`.
                found[name].append(str(folder / name))
        return found

    @cache
    def image_folders(parent: Path, any_name: bool) -> list[Path]:
        names = (name for name in entries(parent) if any_name or _IMAGE_FOLDER.fullmatch(name))
        return [parent / name for name in names if not name.startswith(".") and os.path.isdir(parent / name)]  # noqa: PTH112

    @cache
    def neighbours(folder: Path) -> list[Path]:
        found = [*image_folders(folder, False), *filter(None, [read_options.image_folder])]
        if not _IMAGE_FOLDER.fullmatch(folder.name):
            found += image_folders(folder.parent, bool(_LABEL_FOLDER.fullmatch(folder.name)))
        if labels := next((each for each in folder.parents[:3] if _LABEL_FOLDER.fullmatch(each.name)), None):
            # `labels/train` goes with `images/train`.
            found += [other / folder.relative_to(labels) for other in image_folders(labels.parent, False)]
        return list(dict.fromkeys(each.resolve() for each in found))

    @cache
    def folders_of_images(parent: Path) -> dict[str, list[Path]]:
        """Return the subfolders that have an image, by its stem. One with a label of its own beside it is taken."""
        found = defaultdict(list)
        for folder in image_folders(parent, True):
            if _has_more_entries(folder, 2 * len(paths)):
                continue
            taken = {_stem(Path(name)) for name in entries(folder) if suffix_of(Path(name)) in _LABEL_SUFFIXES}
            for stem in stems(folder).keys() - taken:
                found[stem].append(folder)
        return found

    @cache
    def twins(folder: Path) -> list[Path]:
        """Return the sibling folders, of any name, whose images and this folder's files nearly all pair up."""
        own = stems_of[folder]
        if len(own) < 2:
            return []
        shared = Counter(other for stem in own for other in folders_of_images(folder.parent).get(stem, ()))
        # `stems` has each image under two names.
        sizes = {other: max(len(own), len(stems(other)) // 2) for other in shared}
        return sorted(other for other, count in shared.items() if 3 * count >= 2 * sizes[other])

    def images(path: Path) -> list[str]:
        folder, stem = path.absolute().parent, _stem(path)
        for search in (lambda own: [own], neighbours, twins):
            if found := [each for other in search(folder) for each in stems(other).get(stem, ())]:
                return found
        return []

    stems_of: dict[Path, set[str]] = defaultdict(set)
    for path in paths:
        if suffix_of(path) in _LABEL_SUFFIXES:
            stems_of[path.absolute().parent].add(_stem(path))
    return list(map(images, paths))


def _stem(path: Path) -> str:
    return path.name[: path.name.lower().rfind(suffix_of(path))]


def is_label_folder(folder: Path) -> bool:
    """Return whether a folder is named for labels, as `annotations` and `labels/train` are."""
    return any(_LABEL_FOLDER.fullmatch(name) for name in (folder.name, folder.parent.name))


def _has_more_entries(folder: Path, count: int) -> bool:
    """Return whether a folder has over `count` entries, without listing all of a large one."""
    with suppress(OSError), os.scandir(folder) as found:
        return any(islice(found, count, count + 1))
    return False


def _entries(folder: Path) -> list[str]:
    """Return the names in a folder that may hold images. It need not exist, or belong to this user."""
    try:
        return sorted(entry.name for entry in folder.iterdir())
    except OSError:
        return []
