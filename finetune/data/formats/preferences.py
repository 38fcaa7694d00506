"""This module reads a preference pair, in any of its usual formats, as two conversations with a shared start."""

import copy
import re
from dataclasses import dataclass, replace
from itertools import takewhile
from typing import Any

from finetune.chat.messages import Message, RowError, last_reply_start
from finetune.config.schema import PromptReadOptions, ReadOptions
from finetune.data.formats.columns import SIDES, Fields, column_for, find_fields, is_known_format
from finetune.data.formats.purposes import RolloutReadOptions
from finetune.data.formats.turns import Turn, parse_message_cell, read_prompt, read_reply, read_turns
from finetune.data.formats.values import is_absent

# HH-RLHF writes a conversation as one text, with these labels.
_SPEAKER = re.compile(r"(?:\A\s*|\n\n)(Human|Assistant): ?")


@dataclass(frozen=True)
class Preference:
    """Holds both sides of a pair as whole conversations, with the row's other fields and its unused keys."""

    chosen: list[Turn]
    rejected: list[Turn]
    fields: Fields
    unused: list[str]


def read_preference(row: dict[str, Any], read_options: ReadOptions, *, is_from_table: bool) -> Preference | None:
    """Return the pair in a row whose keys are normalized, or None if the row is not a pair."""
    rest = {key: value for key, value in row.items() if not is_absent(value)}
    chosen, rejected = (_take(rest, side, read_options) for side in SIDES)
    if chosen is rejected is None and _is_two_texts(rest.get("output")):
        # Outside Alpaca's format, a list may be the answer that a reward checks.
        if isinstance(read_options, RolloutReadOptions) and "instruction" not in rest:
            return None
        chosen, rejected = rest.pop("output")
    if rejected is None and (chosen is None or is_known_format(rest, read_options)):
        return None
    if is_from_table:
        chosen, rejected = parse_message_cell(chosen, read_options), parse_message_cell(rejected, read_options)
    start, fields, unused = _read_start(rest, read_options, is_from_table)
    chosen = fields.get("response") if chosen is None else chosen
    sides = [_read_side(value, read_options, unused) for value in (chosen, rejected)]
    # ms-swift has the chosen reply where a supervised row has its reply.
    asked = len(start) - len(list(takewhile(lambda turn: turn.role == "assistant", reversed(start))))
    sides[0] = sides[0] or start[asked:]
    for name, turns in zip(SIDES, sides, strict=True):
        if not turns:
            raise RowError(f"it has no {name} reply. Fill it in, set data.columns.{name}, or remove the row.")
    if all(side[0].role == "assistant" for side in sides):
        if not start:
            raise RowError('it has two replies, but no question. Add a "prompt", or set data.columns.prompt.')
        if start[asked:] and _contents(start[asked:]) not in map(_contents, sides):
            raise RowError("its prompt ends in an assistant turn. Put that text at the start of both replies.")
    openings = (start[:asked] if side[0].role == "assistant" else _missing_start(start, side, unused) for side in sides)
    chosen, rejected = (copy.deepcopy(opening) + side for opening, side in zip(openings, sides, strict=True))
    return Preference(chosen, rejected, fields, unused)


def _read_start(
    row: dict[str, Any], read_options: ReadOptions, is_from_table: bool
) -> tuple[list[Turn], Fields, list[str]]:
    """Read what a row has besides its two sides, and return its turns, its fields and its unused keys."""
    if isinstance(inner := row.get("input"), dict) and "messages" in inner:
        # OpenAI nests the messages and the tools under "input".
        row = {key: value for key, value in (row | inner).items() if key != "input"}
    asking = PromptReadOptions(**dict(read_options))
    has_prompt = is_known_format(row, asking, or_text=False)
    # Without a prompt, a made-up one lets the system text, the tools and the images be found.
    fields, unused = find_fields(row if has_prompt else row | {"messages": [None]}, asking)
    if row.get("rejected_images", fields.get("images")) != fields.get("images"):
        raise RowError('its sides have different images, and a pair shares its question. Remove "rejected_images".')
    unused += ["reasoning"] * ("reasoning" in fields)
    if "messages" in fields:
        return read_turns(fields["messages"], read_options, unused), fields, unused
    if transcript := _read_transcript(fields.get("prompt")):
        return [turn for turn in transcript if not turn.is_empty], fields, unused
    if is_from_table:
        fields["prompt"] = parse_message_cell(fields.get("prompt"), read_options)
    return read_prompt(fields, read_options, unused), fields, unused


def _missing_start(start: list[Turn], conversation: list[Turn], unused: list[str]) -> list[Turn]:
    """Return the turns of the prompt that a side lacks, where the side is a whole conversation.

    Such a prompt mostly repeats the side's own question, but it may also be what comes before it.
    """
    said = _contents(conversation)
    before = list(takewhile(lambda turn: _contents([turn])[0] not in said, start))
    if before and before[-1].role == "user":
        unused.append("prompt")
        return []
    return before


def _contents(turns: list[Turn]) -> list[tuple[str, str]]:
    return [(turn.role, turn.content.strip()) for turn in turns]


def _take(row: dict[str, Any], side: Any, read_options: ReadOptions) -> Any:
    return next((row.pop(name) for name in (column_for(side, read_options), *SIDES[side]) if name in row), None)


def _is_two_texts(value: Any) -> bool:
    return isinstance(value, list) and len(value) == 2 and all(isinstance(each, str) for each in value)


def _read_side(value: Any, read_options: ReadOptions, unused: list[str]) -> list[Turn]:
    """Read the chosen or the rejected side, which is a reply or a whole conversation."""
    return [] if value is None else _read_transcript(value) or read_reply(value, read_options, unused)


def _read_transcript(value: Any) -> list[Turn]:
    """Read text of the form `Human: ... Assistant: ...`. Return no turns for anything else."""
    if not (isinstance(value, str) and value.lstrip().startswith("Human:") and "\n\nAssistant:" in value):
        return []
    _, *pieces = _SPEAKER.split(value)
    spoken = zip(pieces[::2], pieces[1::2], strict=True)
    return [Turn("user" if who == "Human" else "assistant", text) for who, text in spoken]


def mask_shared_turns(*sides: list[Message]) -> list[list[Message]]:
    """Mask the turns that both sides share out of the loss, because they say nothing about which side is better.

    The last reply of each side keeps its loss, even if the two are equal.
    """
    equal = takewhile(lambda pair: replace(pair[0], has_loss=pair[1].has_loss) == pair[1], zip(*sides, strict=False))
    shared = min(len(list(equal)), *map(last_reply_start, sides))
    if not shared or any(side[shared].role != "assistant" for side in sides if shared < len(side)):
        raise RowError(
            'its sides do not answer the same question. Give both the same turns up to a reply, or add a "prompt".'
        )
    return [[replace(message, has_loss=False) for message in side[:shared]] + side[shared:] for side in sides]
