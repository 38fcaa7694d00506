"""The sampling settings of generation."""

from dataclasses import dataclass

from finetune.config.schema import MAX_NEW_TOKENS
from finetune.errors import UserError

BATCH_SIZE = 8
"""How many replies are generated at once, by default."""


@dataclass(frozen=True)
class Sampling:
    """How each token of a reply is chosen, and how many there may be. The defaults give greedy decoding."""

    max_new_tokens: int = MAX_NEW_TOKENS
    temperature: float = 0.0
    """A temperature of 0 always takes the most likely token."""
    top_p: float = 1.0
    top_k: int = 0
    """With 0, the whole vocabulary is kept."""
    repetition_penalty: float = 1.0
    seed: int = 0

    def __post_init__(self) -> None:
        rules = {
            "max_new_tokens": (isinstance(self.max_new_tokens, int) and self.max_new_tokens > 0, "1 or more"),
            "temperature": (self.temperature == 0 or 1e-6 <= self.temperature <= 100, "0, or from 1e-6 to 100"),
            "top_p": (0 < self.top_p <= 1, "over 0, and at most 1"),
            "top_k": (isinstance(self.top_k, int) and self.top_k >= 0, "0 or more"),
            "repetition_penalty": (0.01 <= self.repetition_penalty <= 100, "from 0.01 to 100, where 1 is no penalty"),
            "seed": (isinstance(self.seed, int) and self.seed >= 0, "0 or more"),
        }
        for name, (holds, wanted) in rules.items():
            if not holds:
                raise UserError(f"{name.replace('_', '-')} is {getattr(self, name)}. It should be {wanted}.")
