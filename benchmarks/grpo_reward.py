"""The checker of `make bench-grpo`, which both toolkits call."""

import re
from collections.abc import Sequence
from typing import Any


def is_right(completions: Sequence[Any], person: Sequence[str], others: Sequence[list[str]], **_: Any) -> list[float]:
    """Give 1 to a reply that names the right person and no other."""
    words = (set(re.findall(r"\w+", completion[0]["content"])) for completion in completions)
    return [
        float(right in own and own.isdisjoint(wrong)) for own, right, wrong in zip(words, person, others, strict=True)
    ]
