"""A conversation, and the token sequences that it becomes."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, Protocol

from finetune.errors import UserError

Role = Literal["system", "user", "assistant", "observation"]
NO_LOSS = -100


class RowError(UserError):
    """One conversation cannot be used. Whoever reads the file adds the place."""


@dataclass(frozen=True)
class Message:
    role: Role
    content: str
    metadata: str = ""
    """On an assistant turn, the name of the tool that it calls."""
    tools: Sequence[dict[str, Any]] = ()
    image: Path | None = None


@dataclass
class Tokens:
    """One sequence. Labels are aligned with the ids, not shifted, and `NO_LOSS` where there is no loss."""

    input_ids: list[int] = field(default_factory=list)
    labels: list[int] = field(default_factory=list)
    image: Path | None = None
    image_at: int = -1
    """The index of the first of the image's placeholder ids."""

    def add(self, ids: Sequence[int], *, supervised: bool = False) -> None:
        self.input_ids += ids
        self.labels += ids if supervised else [NO_LOSS] * len(ids)


class ChatFormat(Protocol):
    def encode(self, messages: Sequence[Message]) -> list[Tokens]:
        """Sequences that between them supervise every assistant turn once, with the token that ends it."""

    def prompt(self, messages: Sequence[Message]) -> Tokens:
        """The ids after which the model writes its next reply."""
