"""A label file describes the image that has its stem, as `labels/cat.json` does `images/cat.jpg`. This finds those."""

import os
import re
from collections import defaultdict
from functools import cache
from pathlib import Path

from finetune.config.paths import IMAGE_SUFFIXES
from finetune.config.schema import ReadOptions
from finetune.data.sources import suffix_of

_IMAGE_WORD = r"(jpeg|png)?images?|imgs?|photos?|pics?|pictures?|jpe?gs?|pngs?|frames?|scans?|图片?|图像|照片"
# One more word is allowed, as in `train_images` or `images2017`. A longer name is some other project's folder.
_IMAGE_FOLDER = re.compile(rf"([^\W_]+[-_ .])?({_IMAGE_WORD})|({_IMAGE_WORD})([-_ .][^\W_]+|\d{{4}})", re.IGNORECASE)
_LABEL_FOLDER = re.compile(r"(labels?|ann|anns|annotations?|captions?|jsons?|texts?|txt|gt|标注|标签)", re.IGNORECASE)


def images_by_stem(paths: list[Path], read_options: ReadOptions) -> list[list[str]]:
    """Return the images that have the stem of each file: those beside it, or else those in a neighbouring folder.

    Each folder is listed once. The folders' names tell which are neighbours, so that an unrelated one is not searched.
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
        if _LABEL_FOLDER.fullmatch(folder.parent.name):
            # `labels/train` goes with `images/train`.
            found += [other / folder.name for other in image_folders(folder.parent.parent, False)]
        return list(dict.fromkeys(each.resolve() for each in found))

    def images(path: Path) -> list[str]:
        folder, stem = path.absolute().parent, path.name[: path.name.lower().rfind(suffix_of(path))]
        return stems(folder).get(stem) or [each for other in neighbours(folder) for each in stems(other).get(stem, ())]

    return list(map(images, paths))


def is_label_folder(folder: Path) -> bool:
    """Return whether a folder is named for labels, as `annotations` and `labels/train` are."""
    return any(_LABEL_FOLDER.fullmatch(name) for name in (folder.name, folder.parent.name))


def _entries(folder: Path) -> list[str]:
    """Return the names in a folder that may hold images. It need not exist, or belong to this user."""
    try:
        return sorted(entry.name for entry in folder.iterdir())
    except OSError:
        return []
