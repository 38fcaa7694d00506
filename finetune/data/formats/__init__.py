"""From a row in any known format to a conversation or a document. Each row is judged alone."""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from finetune.chat.messages import Message, RowError
from finetune.config.schema import ReadOptions
from finetune.data.formats.columns import Fields, find_fields, how_to_map, plain_keys
from finetune.data.formats.conversation import assemble
from finetune.data.formats.fields import parsed_cell, read_pair, read_turns
from finetune.data.formats.preferences import read_preference, without_shared_loss
from finetune.data.formats.tools import read_tools
from finetune.data.formats.turns import Turn, image_list
from finetune.data.formats.values import (
    as_text,
    check_characters,
    is_absent,
    parse_json,
    without_filling,
)
from finetune.data.limits import MESSAGES
from finetune.errors import brief


@dataclass(frozen=True)
class Row:
    format: str
    messages: list[Message] = field(default_factory=list)
    document: str = ""
    unused: list[str] = field(default_factory=list)
    """Keys that hold something, and play no part."""
    keys: frozenset[str] = frozenset()
    rejected: list[Message] = field(default_factory=list)
    """Of a preference pair, whose chosen side is `messages`."""


def read_row(
    value: Any, line: int, read_options: ReadOptions, find_image: Callable[[Any], Path], *, pairs: bool = False
) -> Row | None:
    """`value` is a record's: JSON text or columns. An empty row gives None. `pairs` allows preference pairs."""
    is_from_table = not isinstance(value, str)
    if not is_from_table:
        value = parse_json(value, line)
    else:
        for text in (*value, *value.values()):
            if isinstance(text, str):
                check_characters(text)
    if is_absent(value):
        return None
    if not isinstance(value, dict | list):
        raise RowError(f"the row is {brief(value)}, not an object. {how_to_map([])}")
    row = plain_keys(value, "the row") if isinstance(value, dict) else {"messages": value}
    if pairs and (pair := read_preference(row, read_options, is_from_table=is_from_table)):
        chosen, rejected = (_assembled(turns, pair.fields, find_image) for turns in (pair.chosen, pair.rejected))
        chosen, rejected = without_shared_loss(chosen, rejected)
        return Row("preference pairs", chosen, unused=pair.unused, keys=frozenset(row), rejected=rejected)
    fields, unused = find_fields(row, read_options)
    if not fields:
        return None
    if is_from_table:
        _parse_cells_of_messages(fields, read_options)
    if _has_filled_calls(fields.get("messages")):
        fields |= {key: without_filling(fields[key]) for key in ("messages", "tools") if key in fields}
    if "text" in fields:
        if image_list(fields.get("images"), "the row"):
            raise RowError(
                'it has an image and a "text", but no question. Add a "prompt", and call the text "response".'
            )
        text = as_text(fields["text"], "the text")
        return Row("text", document=text, unused=unused, keys=frozenset(row)) if text.strip() else None
    turns = (
        read_turns(fields["messages"], read_options, unused)
        if "messages" in fields
        else read_pair(fields, read_options, unused)
    )
    if not read_options.needs_reply and turns and turns[-1].role == "assistant" and turns[-1].is_empty:
        turns.pop()
    return Row(_format_name(row, fields), _assembled(turns, fields, find_image), unused=unused, keys=frozenset(row))


def _assembled(turns: list[Turn], fields: Fields, find_image: Callable[[Any], Path]) -> list[Message]:
    if len(turns) > MESSAGES:
        raise RowError(f"it has {len(turns):,} messages, over the limit of {MESSAGES:,}. Split the row.")
    system, tools = as_text(fields.get("system"), '"system"'), read_tools(fields.get("tools"), '"tools"')
    return assemble(turns, system, tools, image_list(fields.get("images"), "the row"), find_image)


def _parse_cells_of_messages(fields: Fields, read_options: ReadOptions) -> None:
    """A response that is JSON stays text unless the prompt is messages too."""
    for key in ("prompt", "response"):
        if not isinstance(fields.get(key), str) or not isinstance(
            parsed := parsed_cell(fields[key], read_options), list
        ):
            return
        fields[key] = parsed


def _has_filled_calls(messages: Any) -> bool:
    """Only a table gives the opening message a null for its calls."""
    first = messages[0] if isinstance(messages, list) and messages else None
    return isinstance(first, dict) and first.get("tool_calls", ...) is None


def _format_name(row: dict[str, Any], fields: Fields) -> str:
    if "messages" not in fields:
        return "prompt and response" if is_absent(row.get("instruction")) else "Alpaca"
    first = fields["messages"][0] if isinstance(fields["messages"], list) else None
    return "ShareGPT" if isinstance(first, dict) and first.get("from") else "messages"
