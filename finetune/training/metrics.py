"""`metrics.jsonl`: a line for each step, each step once."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from finetune.storage.durable import explain_write_errors, write_text


def rewind(path: Path, step: int) -> None:
    """Drop the lines after `step`, which are about to be run again, and any line that a kill cut short."""
    kept = {}
    for line in path.read_text(encoding="utf-8", errors="replace").splitlines() if path.exists() else ():
        try:
            if (number := json.loads(line)["step"]) <= step:
                kept[number] = f"{line}\n"
        except (ValueError, KeyError, TypeError):
            continue
    write_text(path, "".join(kept.values()))


def append(path: Path, line: Mapping[str, Any]) -> None:
    with explain_write_errors(path), path.open("a", encoding="utf-8") as file:
        file.write(json.dumps(line, allow_nan=False) + "\n")
