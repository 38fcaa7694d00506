"""Measure how the time to label one conversation through a chat template grows with its number of turns.

Ten times the turns should cost at most 15 times the time.
"""

import argparse
import time
from pathlib import Path

from finetune.chat.messages import Message
from finetune.config.schema import ModelSection
from finetune.models.spec import ModelSpec

MODEL = Path(__file__).parent.parent / "tests/reference/glm-4/model"
REPEATS = 3


def measure(turns: int = 200, model: Path = MODEL, template: Path | None = None) -> tuple[float, float]:
    """Return the CPU seconds to label a conversation of `turns` turns, and one of ten times as many."""
    processor = ModelSpec.open(ModelSection(path=str(model), chat_template=template)).processor

    def seconds(count: int) -> float:
        messages = [Message("assistant" if i % 2 else "user", f"This is turn number {i}.") for i in range(count)]
        start = time.process_time()
        (_one_sequence,) = processor.encode(messages)
        return time.process_time() - start

    few, many = (min(seconds(count) for _ in range(REPEATS)) for count in (turns, 10 * turns))
    return few, many


def main() -> None:
    """Print the two times, and their ratio."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--turns", type=int, default=200)
    parser.add_argument("--model", type=Path, default=MODEL)
    parser.add_argument("--template", type=Path)
    arguments = parser.parse_args()
    few, many = measure(arguments.turns, arguments.model, arguments.template)
    print(f"{arguments.turns:,} turns: {few:.3f} s. Ten times as many: {many:.3f} s, {many / few:.1f} times as long.")


if __name__ == "__main__":
    main()
