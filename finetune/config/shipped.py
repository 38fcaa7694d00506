"""Finding a recipe or a DeepSpeed file by its path or its bare name."""

from pathlib import Path
from typing import Literal

from finetune.config.schema import expand_home
from finetune.errors import UserError, did_you_mean

Kind = Literal["recipes", "ds_configs"]


def shipped_folder(kind: Kind) -> Path:
    """Inside the package when installed from a wheel, and beside it in a checkout."""
    package = Path(__file__).resolve().parent.parent
    return package / "shipped" / kind if (package / "shipped").is_dir() else package.parent / kind


def find_file(name: str, kind: Kind, place: str, named_in: Path | None = None) -> Path:
    """Look in the working directory, then beside the recipe that names it, then among the shipped files."""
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
        f"{place}: there is no file {name}.{did_you_mean(path.name, names)} The shipped ones are {', '.join(names)}."
    )
