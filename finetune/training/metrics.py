"""`metrics.jsonl`: a line for each step, each step once."""

import json
import math
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from finetune.storage.durable import explain_write_errors, write_text


def finite(number: float | None) -> float | None:
    """JSON has no NaN."""
    return number if number is not None and math.isfinite(number) else None


def read(path: Path) -> list[dict[str, Any]]:
    """Without any line that a kill cut short."""
    lines = {}
    for text in path.read_text(encoding="utf-8", errors="replace").splitlines() if path.exists() else ():
        with suppress(ValueError, KeyError, TypeError):
            line = json.loads(text)
            lines[int(line["step"])] = line
    return list(lines.values())


def rewind(path: Path, step: int) -> None:
    """Drop the lines after `step`, which are about to be run again."""
    write_text(path, [f"{json.dumps(line)}\n" for line in read(path) if line["step"] <= step])


def append(path: Path, line: Mapping[str, Any]) -> None:
    with explain_write_errors(path), path.open("a", encoding="utf-8") as file:
        file.write(json.dumps(line, allow_nan=False) + "\n")
