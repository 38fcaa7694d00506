"""From a row in any known format to a conversation or a document. Each row is judged alone."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from finetune.chat.messages import Message, RowError
from finetune.config.schema import Reading
from finetune.data.limits import MESSAGES
from finetune.data.rows.columns import Fields, find_fields, how_to_map, plain_keys
from finetune.data.rows.conversation import assemble
from finetune.data.rows.tools import read_tools
from finetune.data.rows.turns import Turn, has_role, image_list, read_turn
from finetune.data.rows.values import (
    as_list,
    as_structure,
    as_text,
    check_characters,
    is_absent,
    parse_json,
    without_filling,
)
from finetune.errors import brief


@dataclass(frozen=True)
class Row:
    format: str
    messages: list[Message] = field(default_factory=list)
    document: str = ""
    unused: list[str] = field(default_factory=list)
    """Keys that hold something, and play no part."""
    keys: frozenset[str] = frozenset()


def read_row(value: Any, line: int, reading: Reading, find_image: Callable[[Any], Path]) -> Row | None:
    """`value` is a record's: JSON text or columns. An empty row gives None."""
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
    fields, unused = find_fields(row, reading)
    if not fields:
        return None
    if is_from_table:
        _parse_cells_of_messages(fields, reading)
    if _has_filled_calls(fields.get("messages")):
        fields |= {key: without_filling(fields[key]) for key in ("messages", "tools") if key in fields}
    images = image_list(fields.get("images"), "the row")
    if "text" in fields:
        if images:
            raise RowError(
                'it has an image and a "text", but no question. Add a "prompt", and call the text "response".'
            )
        text = as_text(fields["text"], "the text")
        return Row("text", document=text, unused=unused, keys=frozenset(row)) if text.strip() else None
    if "messages" in fields:
        turns = _read_turns(fields["messages"], reading, unused)
    else:
        turns = _read_pair(fields, reading, unused)
    if (
        not reading.needs_reply
        and turns
        and turns[-1].role == "assistant"
        and not (turns[-1].content or turns[-1].calls)
    ):
        turns.pop()
    if len(turns) > MESSAGES:
        raise RowError(f"it has {len(turns):,} messages, over the limit of {MESSAGES:,}. Split the row.")
    system, tools = as_text(fields.get("system"), '"system"'), read_tools(fields.get("tools"), '"tools"')
    messages = assemble(turns, system, tools, images, find_image)
    return Row(_format_name(row, fields), messages, unused=unused, keys=frozenset(row))


def _parse_cells_of_messages(fields: Fields, reading: Reading) -> None:
    for key in ("prompt", "response"):
        cell, parsed = fields.get(key), None
        if isinstance(cell, str) and cell.startswith("[{"):
            with suppress(RowError):
                parsed = parse_json(cell)
        if not _holds_messages(parsed, reading):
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


def _read_turns(value: Any, reading: Reading, unused: list[str], name: str = "message") -> list[Turn]:
    """Besides messages, a list may hold `[question, answer]` or `{"input": ..., "output": ...}` for each round."""
    turns = []
    for number, entry in enumerate(as_list(value, f"the {name} list")[: MESSAGES + 1], 1):
        place = f"{name} {number}"
        if isinstance(entry, str) and entry.startswith("{"):
            entry = as_structure(entry, place)
        if isinstance(entry, list) and len(entry) == 2:
            turns += [Turn("user", as_text(entry[0], place)), Turn("assistant", as_text(entry[1], place))]
        elif isinstance(entry, dict) and has_role(entry, reading):
            turns += read_turn(entry, place, reading, unused)
        elif isinstance(entry, dict) and (pair := _as_round(entry, place, reading)):
            turns += pair
        elif not is_absent(entry):
            raise RowError(
                f'{place} is {brief(entry)}. It should be ["question", "answer"], or an object with '
                '"role" and "content". For other names, set data.columns.role and data.columns.content.'
            )
    return turns


def _as_round(entry: dict[str, Any], place: str, reading: Reading) -> list[Turn]:
    try:
        fields, unused = find_fields(plain_keys(entry, place), Reading())
    except RowError:
        return []
    if unused or "response" not in fields or not fields.keys() <= {"system", "prompt", "input", "response"}:
        return []
    return [Turn("system", as_text(fields.get("system"), place)), *_read_pair(fields, reading, unused)]


def _read_pair(fields: Fields, reading: Reading, unused: list[str]) -> list[Turn]:
    if is_absent(fields.get("prompt")) and is_absent(fields.get("input")):
        raise _missing("prompt", fields, unused)
    if is_absent(response := fields.get("response")) and reading.needs_reply:
        raise _missing("response", fields, unused)
    turns = _read_turns(fields.get("history"), reading, unused, "history entry")
    if _holds_messages(prompt := fields.get("prompt"), reading):
        # Where the completion is given apart, it alone is what to learn.
        turns += _read_turns(prompt, reading, unused)
        for turn in turns:
            turn.has_loss = False
    else:
        texts = (as_text(prompt, "the prompt"), as_text(fields.get("input"), "the input"))
        turns.append(Turn("user", "\n".join(text for text in texts if text.strip())))
    if _holds_messages(response, reading):
        return turns + _read_turns(response, reading, unused)
    reasoning = as_text(fields.get("reasoning"), "the reasoning")
    return [*turns, Turn("assistant", as_text(response, "the response"), reasoning=reasoning)]


def _holds_messages(value: Any, reading: Reading) -> bool:
    first = value[0] if isinstance(value, list) and value else value
    return isinstance(first, dict) and has_role(first, reading)


def _missing(name: str, fields: Fields, unused: list[str]) -> RowError:
    elsewhere = f" If it is in one of {brief(unused, 100)}, set data.columns.{name}." * bool(unused)
    rest = {key: value for key, value in fields.items() if not is_absent(value)}
    return RowError(f"it has no {name}, only {brief(rest)}. Fill it in, or remove the row.{elsewhere}")
