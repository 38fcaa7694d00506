"""From a row's fields to its turns: a list of messages, or a prompt and its reply."""

import re
from contextlib import suppress
from dataclasses import replace
from typing import Any

from finetune.chat.messages import RowError
from finetune.config.schema import ReadOptions
from finetune.data.formats.columns import Fields, find_fields, plain_keys
from finetune.data.formats.turns import Turn, has_role, read_turn
from finetune.data.formats.values import as_list, as_structure, as_text, is_absent, parse_json
from finetune.data.limits import MESSAGES
from finetune.errors import brief

_PYTHON_MESSAGES = re.compile(r"\[?\{'(role|from)': |\[\{'content': ")


def read_turns(value: Any, read_options: ReadOptions, unused: list[str], name: str = "message") -> list[Turn]:
    """Besides messages, a list may hold `[question, answer]` or `{"input": ..., "output": ...}` for each round."""
    turns = []
    for number, entry in enumerate(as_list(value, f"the {name} list")[: MESSAGES + 1], 1):
        place = f"{name} {number}"
        if isinstance(entry, str) and entry.startswith("{"):
            entry = as_structure(entry, place)
        if isinstance(entry, list) and len(entry) == 2:
            turns += [Turn("user", as_text(entry[0], place)), Turn("assistant", as_text(entry[1], place))]
        elif isinstance(entry, dict) and has_role(entry, read_options):
            turns += read_turn(entry, place, read_options, unused)
        elif isinstance(entry, dict) and (pair := _as_round(entry, place, read_options)):
            turns += pair
        elif not is_absent(entry):
            raise RowError(
                f'{place} is {brief(entry)}. It should be ["question", "answer"], or an object with '
                '"role" and "content". For other names, set data.columns.role and data.columns.content.'
            )
    return turns


def _as_round(entry: dict[str, Any], place: str, read_options: ReadOptions) -> list[Turn]:
    try:
        fields, unused = find_fields(plain_keys(entry, place), ReadOptions())
    except RowError:
        return []
    if unused or "response" not in fields or not fields.keys() <= {"system", "prompt", "input", "response"}:
        return []
    return [Turn("system", as_text(fields.get("system"), place)), *read_pair(fields, read_options, unused)]


def read_pair(fields: Fields, read_options: ReadOptions, unused: list[str]) -> list[Turn]:
    turns = read_prompt(fields, read_options, unused)
    if is_absent(response := fields.get("response")) and read_options.needs_reply:
        raise _missing("response", fields, unused)
    return turns + read_reply(response, read_options, unused, as_text(fields.get("reasoning"), "the reasoning"))


def read_prompt(fields: Fields, read_options: ReadOptions, unused: list[str]) -> list[Turn]:
    if is_absent(fields.get("prompt")) and is_absent(fields.get("input")):
        raise _missing("prompt", fields, unused)
    turns = read_turns(fields.get("history"), read_options, unused, "history entry")
    if holds_messages(prompt := fields.get("prompt"), read_options):
        # Where the completion is given apart, it alone is what to learn.
        return [replace(turn, has_loss=False) for turn in turns + read_turns(prompt, read_options, unused)]
    texts = (as_text(prompt, "the prompt"), as_text(fields.get("input"), "the input"))
    return [*turns, Turn("user", "\n".join(text for text in texts if text.strip()))]


def read_reply(value: Any, read_options: ReadOptions, unused: list[str], reasoning: str = "") -> list[Turn]:
    if holds_messages(value, read_options):
        return read_turns(value, read_options, unused)
    return [Turn("assistant", as_text(value, "the response"), reasoning=reasoning)]


def parsed_cell(cell: Any, read_options: ReadOptions) -> Any:
    """A table holds messages as JSON text. Any other cell is returned as it is."""
    if isinstance(cell, str) and _PYTHON_MESSAGES.match(cell):
        return as_structure(cell, "a cell")
    if isinstance(cell, str) and cell.startswith(("[{", '{"')):
        with suppress(RowError):
            if holds_messages(parsed := parse_json(cell), read_options):
                return parsed
    return cell


def holds_messages(value: Any, read_options: ReadOptions) -> bool:
    first = value[0] if isinstance(value, list) and value else value
    return isinstance(first, dict) and has_role(first, read_options)


def _missing(name: str, fields: Fields, unused: list[str]) -> RowError:
    elsewhere = f" If it is in one of {brief(unused, 100)}, set data.columns.{name}." * bool(unused)
    rest = {key: value for key, value in fields.items() if not is_absent(value)}
    return RowError(f"it has no {name}, only {brief(rest)}. Fill it in, or remove the row.{elsewhere}")
