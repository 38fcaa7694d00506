"""The rows of an objective that samples its own replies: a prompt, with all that a reward may want to know of it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from finetune.chat.replies import Answer


@dataclass(frozen=True)
class PromptRow:
    """A row as rewards see it."""

    prompt: str | list[dict[str, Any]]
    """As in TRL, this is a string if the row gave its prompt as plain text, and otherwise OpenAI-style messages."""
    reference: Answer | None = None
    """The row's final reply, if it has one. It is never trained on."""
    columns: Mapping[str, Any] = field(default_factory=dict)
    """The row's other columns, under their own names and with their JSON types."""
    tools: Sequence[dict[str, Any]] = ()
    """The tools that the prompt offers, in OpenAI's format."""
    place: str = ""
    """The row's file and line, for messages."""
