"""Starting a run on this machine, after the checks that need no torch."""

from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path

from finetune.checkpoint.run_folder import RunFolder
from finetune.config.recipe import load_recipe
from finetune.config.zero import load_zero_file
from finetune.errors import UserError
from finetune.models.locate import model_folder
from finetune.runtime.launcher import choose_ranks, launch


def launch_run(name: str, overrides: Sequence[str], ranks: int | None) -> tuple[int, RunFolder]:
    """Returns the exit status too."""
    recipe = load_recipe(name, overrides)
    load_zero_file(recipe)
    model_folder(recipe.model.path)
    if not find_spec("deepspeed"):
        raise UserError(
            "Training needs DeepSpeed, which is installed only on Linux. Here, chat, generate and eval work."
        )
    run, script = RunFolder(recipe.output.dir), Path(__file__).parent.parent / "train.py"
    return launch(script, ["--recipe", name, *overrides], choose_ranks(ranks), run.logs), run
