"""From turns as they were written to a conversation that makes sense."""

import re
from collections.abc import Callable
from itertools import accumulate, groupby
from pathlib import Path
from typing import Any

from finetune.chat.messages import Attachment, Message, RowError
from finetune.data.formats.turns import Turn
from finetune.data.limits import CONVERSATION_CHARACTERS
from finetune.errors import brief

# LLaVA's data puts a line break between the marker and the text.
_MARKER = re.compile(r"\n<image>\Z|<image>\n?")


def assemble(
    turns: list[Turn], system: str, tools: list[dict[str, Any]], images: list[Any], find: Callable[[Any], Path]
) -> list[Message]:
    """`system`, `tools` and `images` are the row's own, beside its turns."""
    _place_images(turns, images)
    for number, turn in enumerate(turns, 1):
        _check(turn, f"message {number}", turns[number - 2] if number > 1 else None)
    turns = _results_in_order_of_calls(_with_system(turns, system, tools))
    size = sum(len(turn.content) + len(turn.reasoning) for turn in turns)
    if size + sum(len(str((turn.tools, turn.calls))) for turn in turns if turn.tools or turn.calls) > (
        CONVERSATION_CHARACTERS
    ):
        raise RowError(f"its text is over the limit of {CONVERSATION_CHARACTERS:,} characters. Split the row.")
    messages = []
    for t in turns:
        found = [Attachment(find(image), offset) for image, offset in t.images]
        messages.append(Message(t.role, t.content, t.metadata, t.tools, found, t.calls, t.reasoning, t.has_loss))
    return messages


def _place_images(turns: list[Turn], listed: list[Any]) -> None:
    """In a row without images, `<image>` is ordinary text."""
    if not listed and not any(turn.images for turn in turns):
        return
    questions = [turn for turn in turns if turn.role == "user"]
    for turn in questions:
        *before, _ = texts = _MARKER.split(turn.content)
        if before and len(turn.images) in ((0, len(before)) if listed else (len(before),)):
            own = [image for image, _ in turn.images] or [None] * len(before)
            turn.content, turn.images = "".join(texts), list(zip(own, accumulate(map(len, before)), strict=True))
    places = sum(image is None for turn in turns for image, _ in turn.images)
    if not places and questions:
        # The list may only repeat what the turns hold.
        own = [image for turn in turns for image, _ in turn.images]
        questions[0].images[:0] = [(image, 0) for image in listed if listed != own]
    elif places != len(listed):
        raise RowError(f"it has {places} <image> markers, and {len(listed)} images in its list. Make them agree.")
    else:
        remaining = iter(listed)
        for turn in turns:
            turn.images = [(next(remaining) if image is None else image, offset) for image, offset in turn.images]


def _check(turn: Turn, place: str, before: Turn | None) -> None:
    misplaced = {
        "an image": turn.images and turn.role != "user",
        "tools": turn.tools and turn.role not in ("system", "user"),
        "a tool call": turn.calls and turn.role != "assistant",
        "reasoning": turn.reasoning and turn.role != "assistant",
    }
    for what, is_misplaced in misplaced.items():
        if is_misplaced:
            owner = {"an image": "a user", "tools": "the system"}.get(what, "an assistant")
            raise RowError(f'{place} has {what}, but its role is "{turn.role}". Move that to {owner} turn.')
    if turn.role in ("user", "assistant") and turn.is_empty:
        raise RowError(
            f"{place} is an empty {'question' if turn.role == 'user' else 'reply'}. Fill it in, or remove the row."
        )
    if turn.role == "observation" and (not before or before.role not in ("assistant", "observation")):
        raise RowError(f"{place} is a tool's result, but no call comes before it. Add the call.")
    if turn.metadata and not re.fullmatch(r"[^\d\s]\S*", turn.metadata):
        raise RowError(
            f'the "metadata" of {place} is {brief(turn.metadata)}, but GLM reads a tool\'s name there. Remove it.'
        )


def _with_system(turns: list[Turn], system: str, tools: list[dict[str, Any]]) -> list[Turn]:
    """Tools go on the opening system turn, even where they had one of their own."""
    turns = [turn for turn in turns if turn.role != "system" or turn.content.strip() or turn.tools]
    first = turns.pop(0) if turns and turns[0].role == "system" else Turn("system")
    if not first.content and turns and turns[0].role == "system" and not turns[0].tools:
        first.content = turns.pop(0).content
    for key, beside, inside in (("system", system, first.content), ("tools", tools, first.tools)):
        if beside and inside and beside != inside:
            raise RowError(f'"{key}" is given beside the messages, and differently inside them. Keep one.')
    first.content, first.tools = first.content or system, first.tools or tools
    return [first, *turns] if first.content or first.tools else turns


def _results_in_order_of_calls(turns: list[Turn]) -> list[Turn]:
    """OpenAI pairs a result with its call by an id. The models' formats have only the order."""
    ordered: list[Turn] = []
    for role, group in groupby(turns, lambda turn: turn.role):
        run = list(group)
        if role == "observation" and all(turn.ids and turn.ids[0] in ordered[-1].ids for turn in run):
            run.sort(key=lambda turn: ordered[-1].ids.index(turn.ids[0]))
        ordered += run
    return ordered
