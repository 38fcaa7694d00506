"""The README.md of an adapter or a tuned model."""

import re
from pathlib import Path

from finetune import __version__
from finetune.checkpoint.manifest import Manifest
from finetune.config.recipe import to_yaml


def model_card(manifest: Manifest, base_path: str, *, is_adapter: bool) -> str:
    progress = manifest.progress
    header: dict[str, object] = {"library_name": "peft" if is_adapter else "transformers", "tags": ["glm-finetune"]}
    # The hub rejects a card whose base_model is a local path.
    if not Path(base_path).is_absolute():
        header["base_model"] = base_path
    return "\n\n".join(
        [
            f"---\n{to_yaml(header)}---",
            "# LoRA adapter" if is_adapter else "# Fine-tuned model",
            f"Trained with glm-finetune {__version__}, to step {progress.step} of {progress.schedule.total_steps}. "
            "The base model's licence applies.",
            "## Base model",
            _fenced(f"{base_path}\n", "text"),
            "## Final metrics",
            _fenced(to_yaml(progress.metrics), "yaml"),
            "## Recipe",
            _fenced(to_yaml(manifest.recipe), "yaml") + "\n",
        ]
    )


def _fenced(text: str, language: str) -> str:
    """A code block that no backticks in users' paths can end early."""
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
    return f"{fence}{language}\n{text}{fence}"
