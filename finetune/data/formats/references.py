"""This module tells a row's prompt from its reference, for an objective that samples its own replies.

Such rows are written for reward functions. They often have several columns that could be the question or the answer,
and the answer may be any JSON value. Supervised tuning refuses both, because it would have to guess what to teach.
"""

from contextlib import suppress
from dataclasses import dataclass
from itertools import groupby
from typing import Any

from finetune.chat.messages import RowError
from finetune.config.schema import ReadOptions
from finetune.data.formats.columns import Fields, find_columns, normalize_name, usual_names
from finetune.data.formats.turns import Turn, holds_messages, image_list, parse_message_cell, read_turns
from finetune.data.formats.values import as_json, as_text, is_absent
from finetune.errors import brief

# Beside a worked `solution`, `answer` is the short one that a reply can be checked against.
_REFERENCES = ("answer", *(name for name in usual_names("response") if name != "answer"))
_LONGEST_PATH = 4096


@dataclass(frozen=True)
class PromptColumns:
    """Holds a row in which one column is left for the prompt, and at most one for the reference."""

    row: dict[str, Any]
    read_options: ReadOptions
    reference: str | None
    """The name of the reference's column."""
    is_chosen: bool
    """Whether the recipe names that column. It then replaces the reply that ends a row's messages."""
    rivals: list[str]
    """The other columns that could have been the reference."""

    @classmethod
    def of(cls, row: dict[str, Any], read_options: ReadOptions) -> "PromptColumns":
        """Choose among the columns of a row whose keys are normalized. As in TRL, `prompt` wins over `question`."""
        named = {field: normalize_name(name) for field, name in read_options.named_columns.items()}
        free = [name for name, value in row.items() if name not in named.values() and not is_absent(value)]
        is_chosen = named.get("response") in row
        usual = [name for name in _REFERENCES if name in free and read_options.columns.get("response", "") is not None]
        reference = named["response"] if is_chosen else next(iter(usual), None)
        # Beside a `text`, a `label` would raise the question of which one is to be learnt.
        aside = {"label", *usual} - {reference}
        if "prompt" in free:
            aside |= {*usual_names("prompt")} - {"prompt"}
            with suppress(RowError):
                if holds_messages(parse_message_cell(row["prompt"], read_options), read_options):
                    aside |= {*usual_names("messages")}
        kept = {name: value for name, value in row.items() if name not in aside or name not in free}
        columns = {field: name for field, name in read_options.columns.items() if field != "response"}
        without_response = read_options.model_copy(update={"columns": columns})
        if is_chosen and (named.get("text") in row or "messages" in find_columns(kept, without_response)):
            # Otherwise a named response would have the row read as a prompt and a response.
            read_options = without_response
        rivals = [] if is_chosen else [name for name in usual[1:] if row[name] != row[usual[0]]]
        return cls(kept, read_options, reference, is_chosen, rivals)

    def with_reference(self, turns: list[Turn], fields: Fields, remarks: list[str]) -> list[Turn]:
        """Return the turns of the prompt, and after them those of the reference, if the row has one."""
        value = self.row[self.reference] if self.reference else fields.get("response")
        asked = len(turns)
        while asked and turns[asked - 1].role == "assistant":
            asked -= 1
        has_reply = not all(turn.is_empty for turn in turns[asked:])
        if has_reply and "messages" not in fields and not is_absent(value):
            raise RowError("its prompt ends in an assistant turn, but a sampled reply starts afresh. Remove that turn.")
        if has_reply and not self.is_chosen:
            return turns
        if self.rivals:
            remarks.append(
                f"the reference is {brief(self.reference)}, and not {brief(self.rivals[0])} "
                "(to choose, set data.columns.response)"
            )
        return turns[:asked] + _read_reference(value, fields.get("reasoning"), self.read_options)


def _read_reference(value: Any, reasoning: Any, read_options: ReadOptions) -> list[Turn]:
    """Read a reference. A list or an object that is no assistant's message becomes its JSON text."""
    if is_absent(value):
        return []
    # An answer may have the key `role` or `from` by chance.
    with suppress(RowError):
        if holds_messages(parsed := parse_message_cell(value, read_options), read_options):
            turns = read_turns(parsed, read_options, [])
            replies = [list(run) for role, run in groupby(turns, lambda turn: turn.role) if role == "assistant"]
            # A completion may go on after a tool's result, where a sampled reply stops. A whole conversation has its
            # reference at the end.
            if replies and not any(turn.is_empty for run in replies for turn in run):
                return replies[0 if turns[0].role == "assistant" else -1]
    return [Turn("assistant", _text_of(value, "the reference"), reasoning=_text_of(reasoning, "the reasoning"))]


def _text_of(value: Any, place: str) -> str:
    return as_json(value, place) if value and isinstance(value, list | dict) else as_text(value, place)


def prompt_keys(row: dict[str, Any], read_options: ReadOptions) -> frozenset[str]:
    """Return the columns that are the prompt itself, which rewards do not get a second time."""
    columns = find_columns(row, read_options)
    keys = [name for field in ("messages", "prompt", "text") for name in columns.get(field, ())]
    return frozenset([*keys, *(name for name in columns.get("images", ()) if _embeds_images(row.get(name)))])


def _embeds_images(value: Any) -> bool:
    """Return whether a column holds images themselves, and not their names."""
    images = image_list(value, "the row")
    return any(not isinstance(each, str) or each.startswith("data:") or len(each) > _LONGEST_PATH for each in images)
