"""A conversation, and the token sequences that it becomes."""

import sys
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from finetune.config.schema import Role
from finetune.errors import UserError

IGNORE_INDEX = -100
UNLIMITED = sys.maxsize


class RowError(UserError):
    """One conversation cannot be used. Whoever reads the file adds the place."""


@dataclass(frozen=True)
class Call:
    name: str
    arguments: dict[str, Any]


class Attachment(NamedTuple):
    path: Path
    offset: int = 0
    """How many characters of the message come before the image."""


class PlacedImage(NamedTuple):
    path: Path
    at: int
    """The index of the id that stands for its vectors."""
    vectors: int


@dataclass(frozen=True)
class Message:
    role: Role
    content: str
    metadata: str = ""
    """GLM-4's way to write a call: the tool's name here, and its arguments as the content."""
    tools: Sequence[dict[str, Any]] = ()
    """Definitions, as OpenAI writes them."""
    images: Sequence[Attachment] = ()
    calls: Sequence[Call] = ()
    """Made after the content."""
    reasoning: str = ""
    has_loss: bool = True

    @property
    def supervised(self) -> bool:
        return self.role == "assistant" and self.has_loss

    @property
    def thinks(self) -> bool:
        """Whether it has reasoning, apart or in tags."""
        thought, tag, _ = self.content.partition("</think>")
        return bool(self.reasoning.strip() or (tag and thought.replace("<think>", "").strip()))


def last_reply_start(messages: Sequence[Message]) -> int:
    """A reply may be several turns in a row: some text, then calls. With none, the number of messages."""
    roles = [message.role for message in messages]
    starts = (i for i, role in enumerate(roles) if role == "assistant" and (i == 0 or roles[i - 1] != "assistant"))
    return max(starts, default=len(roles))


@dataclass
class Tokens:
    """One sequence. Labels are aligned with the ids, not shifted, and `IGNORE_INDEX` where there is no loss."""

    input_ids: list[int] = field(default_factory=list)
    labels: list[int] = field(default_factory=list)
    images: list[PlacedImage] = field(default_factory=list)
    is_rejected: bool = False
    """It belongs to the worse side of a preference pair."""

    def add(self, ids: Sequence[int], *, supervised: bool = False) -> None:
        self.input_ids += ids
        self.labels += ids if supervised else [IGNORE_INDEX] * len(ids)

    @property
    def length(self) -> int:
        """What the decoder sees, the images' vectors included."""
        return len(self.input_ids) + sum(image.vectors - 1 for image in self.images)

    @property
    def supervised(self) -> int:
        return len(self.labels) - self.labels.count(IGNORE_INDEX)


class ChatFormat(Protocol):
    @property
    def keeps_reasoning(self) -> bool: ...

    @property
    def names_calls(self) -> bool:
        """Whether a turn's first line may be a tool's name."""

    @property
    def teaches_thinking_off(self) -> bool:
        """Whether prompts have thinking on, although a reply without reasoning is learnt with it off."""

    def encode(self, messages: Sequence[Message], limit: int = UNLIMITED) -> list[Tokens]:
        """Sequences that between them give loss to each supervised turn once, with the token that ends it.

        After a reply that ends beyond `limit` tokens, later ones may be left without.
        """

    def prompt(self, messages: Sequence[Message]) -> Tokens:
        """The ids after which the model writes its next reply."""
