"""This module reads a row's turns, as GLM-4, ChatGLM3, OpenAI, ShareGPT or Alpaca write them.

A function that takes `place` uses it in error messages, for example `message 3`. One that takes `unused` appends to it
the keys that it does not read, for the report.
"""

import re
from contextlib import suppress
from dataclasses import dataclass, field, replace
from difflib import get_close_matches
from functools import lru_cache
from typing import Any, Literal

from finetune.chat.messages import Call, RowError
from finetune.config.schema import ReadOptions, Role
from finetune.data.formats.columns import Fields, column_for, find_fields, normalize_keys, normalize_name
from finetune.data.formats.purposes import LabelReadOptions, RolloutReadOptions
from finetune.data.formats.tools import read_call, read_tools, split_call_text
from finetune.data.formats.unread import (
    VERDICTS,
    is_second_image,
    refuse_bad_verdict,
    refuse_boxes,
    refuse_loss_switch,
    refuse_media,
    unread_image,
)
from finetune.data.formats.values import (
    as_json,
    as_list,
    as_structure,
    as_text,
    is_absent,
    parse_json,
)
from finetune.data.limits import MESSAGES
from finetune.errors import brief, did_you_mean

_ROLES: dict[str, Role] = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "bot", "model", "function_call", "tool_call"), "assistant"),
    **dict.fromkeys(("observation", "tool", "function", "tool_response", "function_response"), "observation"),
}
_LOSS_KEYS = ("weight", "loss", "loss_weight", "loss_scale", "loss_mask", "train", "training")
_KEYS = ("image", "images", "tools", "tool_calls", "function_call", "metadata", "reasoning_content", *_LOSS_KEYS)
_HARMLESS = ("id", "name", "tool_call_id")
_IMAGE_PART_KEYS = {"type", "image", "image_url", "url", "path", "source", "data", "mimeType"}
_PYTHON_MESSAGES = re.compile(r"\[?\{'(role|from)': |\[\{'content': ")


@dataclass
class Turn:
    """Holds a message while its row is being read, before its images are resolved to files."""

    role: Role
    content: str = ""
    metadata: str = ""
    reasoning: str = ""
    tools: list[dict[str, Any]] = field(default_factory=list)
    images: list[tuple[Any, int]] = field(default_factory=list)
    """Each image comes with its offset in the content. None stands for the next image in the row's own list."""
    calls: list[Call] = field(default_factory=list)
    ids: list[Any] = field(default_factory=list)
    """The ids of the calls that the turn makes, or of the one call that it answers."""
    has_loss: bool = True

    @property
    def is_empty(self) -> bool:
        """Whether the turn has no text, no image and no tool call."""
        return not (self.content.strip() or self.images or self.calls)

    @property
    def supervised(self) -> bool:
        """Whether the turn is a reply that gets loss."""
        return self.role == "assistant" and self.has_loss

    def add_calls(self, value: Any, place: str) -> None:
        """Append the tool calls in `value`, which is one call, a list of them, or either as JSON text."""
        for entry in as_list(value, place):
            entry = as_structure(entry, place)
            self.calls.append(read_call(entry, place))
            self.ids.append(entry.get("id"))


def has_role(entry: dict[str, Any], read_options: ReadOptions) -> bool:
    """Return whether an object is a message, which it is if it has a key for its role."""
    return not {"role", "from", column_for("role", read_options)}.isdisjoint(map(normalize_name, entry))


def _read_message(entry: dict[str, Any], place: str, read_options: ReadOptions, unused: list[str]) -> list[Turn]:
    """Read one message. It gives one turn, or two where ChatGLM3 writes a call and its result together."""
    rest = {key: value for key, value in normalize_keys(entry, place).items() if value is not None}

    def take(*keys: str) -> Any:
        values = [rest.pop(key) for key in keys if key in rest]
        if len(values) < 2:
            return values[0] if values else None
        return next((value for value in values if not is_absent(value)), values[0])

    name = take(column_for("role", read_options), "role", "from")
    turn = Turn(_role(name, place, read_options))
    content = take(column_for("content", read_options), "content", "value", "text")
    turns = [turn]
    if normalize_name(name) in ("function_call", "tool_call"):
        _read_call_turn(turn, content, place)
    elif turn.role == "observation" and rest.keys() & {"observation", "parameters"}:
        # ChatGLM3 writes a call and its result as one turn.
        turns.insert(0, Turn("assistant"))
        turns[0].add_calls({"name": take("name"), "arguments": take("parameters")}, place)
        _read_content(turn, take("observation"), place)
    else:
        _read_content(turn, content, place)
    if rest:
        turn.metadata = as_text(take("metadata"), f'the "metadata" of {place}').strip()
        turn.reasoning += as_text(take("reasoning_content", "reasoning", "thinking"), f"the reasoning of {place}")
        turn.tools = read_tools(take("tools"), f'the "tools" of {place}')
        turn.images[:0] = [(image, 0) for image in image_list(take("image", "images"), place)]
        turn.add_calls(take("tool_calls", "function_call"), f"the calls of {place}")
        turn.ids += [rest["tool_call_id"]] if "tool_call_id" in rest else []
        turns[0].has_loss = _take_loss(rest, place)
        unread = {key: value for key, value in rest.items() if key not in _HARMLESS and not is_absent(value)}
        _check_unread_keys(unread, turn, place, read_options)
        unused += unread
    return turns


def _check_unread_keys(unread: dict[str, Any], turn: Turn, place: str, read_options: ReadOptions) -> None:
    """Refuse a message's key that is misspelt, or that would change what is learnt if it were read."""
    for key in unread:
        if meant := _misspelling_of(key):
            raise RowError(f"{place} has the key {brief(key)}, which would be ignored. Did you mean {meant}?")
    if not turn.images and (with_image := unread_image(unread)):
        raise RowError(f'{place} has an image in {brief(with_image)}, which would be left out. Rename that to "image".')
    for key, value in unread.items() if turn.images else ():
        if is_second_image(key, value, [image for image, _ in turn.images]):
            raise RowError(
                f'{place} has another image in {brief(key)}, which would be left out. List them all under "images".'
            )
    if isinstance(read_options, LabelReadOptions) and (label := next((key for key in unread if key in VERDICTS), None)):
        raise RowError(
            f'{place} has a "{label}" of its own, but a row has one label, for its last reply. '
            "Give each labelled reply a row, with the label beside the messages."
        )
    if read_options.needs_reply or isinstance(read_options, RolloutReadOptions):
        refuse_media(unread, place)
    if read_options.needs_reply:
        refuse_boxes(unread, place)
        if turn.supervised:
            refuse_loss_switch(unread, place)
            refuse_bad_verdict(unread, turn.content, place)


def _read_call_turn(turn: Turn, content: Any, place: str) -> None:
    """Fill in a `function_call` turn, whose content is its calls, or text that ends with them."""
    calls = [content]
    if isinstance(content, str):
        turn.reasoning, turn.content, calls = split_call_text(content)
    for call in calls:
        turn.add_calls(call, place)


def image_list(value: Any, place: str) -> list[Any]:
    """Return the images in a field that holds one image, a list of them, or a list as JSON text."""
    if isinstance(value, str) and value.lstrip().startswith(('["', "['", "[]", "[{")):
        value = as_list(value, f"the images of {place}")
    return [image for image in (value if isinstance(value, list) else [value]) if not is_absent(image)]


@lru_cache(maxsize=256)
def _misspelling_of(key: str) -> str | None:
    return next(iter(get_close_matches(key, ("content", *_KEYS), n=1, cutoff=0.85)), None)


def _role(name: Any, place: str, read_options: ReadOptions) -> Role:
    plain = normalize_name(name) if isinstance(name, str) else ""
    own = next((role for role, own_name in read_options.roles.items() if normalize_name(own_name) == plain), None)
    if role := own or _ROLES.get(plain):
        return role
    raise RowError(
        f"{place} has the role {brief(name)}.{did_you_mean(plain, _ROLES)} "
        "Use system, user, assistant or tool, or map your own names, as in data.roles.user=customer."
    )


def _take_loss(entry: dict[str, Any], place: str) -> bool:
    """Remove the keys that say whether a turn gets loss, and return False if any of them masks it."""
    verdicts = [_has_loss(entry.pop(key), place) for key in _LOSS_KEYS if key in entry]
    # torchtune says it the other way round.
    if not is_absent(masked := entry.pop("masked", None)):
        verdicts.append(not _has_loss(masked, place))
    return all(verdicts)


def _has_loss(value: Any, place: str) -> bool:
    """Read a turn's `weight` or `loss`. False means that the turn is masked out of the loss."""
    spelling = str(value).strip().lower()
    if is_absent(value) or spelling in ("1", "1.0", "true"):
        return True
    if spelling in ("0", "0.0", "false"):
        return False
    raise RowError(f"{place} has the weight {brief(value)}. Use 1, or 0 to leave the turn out of the loss.")


def _read_content(turn: Turn, content: Any, place: str) -> None:
    """Fill in a turn from its content, which is text, a list of typed parts, or a tool's result as JSON."""
    if isinstance(content, str):
        turn.content = content
        return
    parts = content if isinstance(content, list) else []
    types = [part.get("type") if isinstance(part, dict) else None for part in parts]
    # A tool's result may be any JSON, and may have a "type" of its own.
    is_text = types and all(
        kind in ("text", "image_url", "input_image") or (kind == "image" and _is_image_part(part))
        for kind, part in zip(types, parts, strict=True)
    )
    if turn.role == "observation" and isinstance(content, dict | list | bool) and not is_text:
        turn.content = as_json(content, place)
        return
    if not types or None in types:
        turn.content = as_text(content, f"the content of {place}")
        return
    for part in content:
        kind = normalize_name(str(part["type"]))
        keys = (kind, "text", "value", "image_url", "image", "url", "path", "content")
        value = next((part[key] for key in keys if part.get(key) is not None), None)
        if value is None and kind in ("text", "reasoning") and any(part[key] for key in part.keys() - {"type"}):
            raise RowError(f'{place} has the part {brief(part)}. Put its text under "text".')
        if len(part) > 2 and turn.role == "assistant" and not _take_loss(dict(part), place):
            raise RowError(f'{place} masks one of its parts. Make that part a turn of its own, with "weight": 0.')
        if kind in ("text", "input_text", "output_text", "refusal"):
            turn.content += as_text(value, f"a text part of {place}")
        elif kind in ("reasoning", "thinking"):
            turn.reasoning += as_text(value, f"the reasoning of {place}")
        elif kind in ("image", "image_url", "input_image"):
            turn.images.append((_embedded_image(part) if is_absent(value) else value, len(turn.content)))
        elif kind in ("tool_call", "tool_use"):
            turn.add_calls(value or part, place)
        else:
            raise RowError(f"{place} has a part of type {brief(kind)}. Use text, image_url, reasoning or tool_call.")


def _is_image_part(part: dict[str, Any]) -> bool:
    """Return whether a part of type `image` has only an image, unlike a search result with a title, say."""
    return {key for key, value in part.items() if value is not None} <= _IMAGE_PART_KEYS


def _embedded_image(part: dict[str, Any]) -> Any:
    """Return the image in a part as Anthropic or MCP write it, or None if the part only marks an image's place."""
    source = part["source"] if isinstance(part.get("source"), dict) else part
    return f"data:image;base64,{source['data']}" if source.get("data") else source.get("url") or None


def read_turns(value: Any, read_options: ReadOptions, unused: list[str], name: str = "message") -> list[Turn]:
    """Read a list of messages. A round may also be `[question, answer]` or `{"input": ..., "output": ...}`."""
    turns = []
    for number, entry in enumerate(as_list(value, f"the {name} list")[: MESSAGES + 1], 1):
        place = f"{name} {number}"
        if isinstance(entry, str) and entry.startswith("{"):
            entry = as_structure(entry, place)
        if isinstance(entry, list) and len(entry) == 2:
            turns += [Turn("user", as_text(entry[0], place)), Turn("assistant", as_text(entry[1], place))]
        elif isinstance(entry, dict) and has_role(entry, read_options):
            turns += _read_message(entry, place, read_options, unused)
        elif isinstance(entry, dict) and (pair := _as_round(entry, place, read_options)):
            turns += pair
        elif not is_absent(entry):
            raise RowError(
                f'{place} is {brief(entry)}. It should be ["question", "answer"], or an object with '
                '"role" and "content". For other names, set data.columns.role and data.columns.content.'
            )
    return turns


def _as_round(entry: dict[str, Any], place: str, read_options: ReadOptions) -> list[Turn]:
    """Read an entry such as `{"input": ..., "output": ...}`. Return no turns if it has another shape."""
    try:
        fields, unused = find_fields(normalize_keys(entry, place), ReadOptions())
    except RowError:
        return []
    if unused or "response" not in fields or not fields.keys() <= {"system", "prompt", "input", "response"}:
        return []
    return [
        Turn("system", as_text(fields.get("system"), place)),
        *read_prompt_and_response(fields, read_options, unused),
    ]


def read_prompt_and_response(fields: Fields, read_options: ReadOptions, unused: list[str]) -> list[Turn]:
    """Read a row that has a prompt and a response in separate fields, as Alpaca does."""
    turns = read_prompt(fields, read_options, unused)
    if is_absent(response := fields.get("response")) and read_options.needs_reply:
        raise _missing("response", fields, unused)
    return turns + read_reply(response, read_options, unused, as_text(fields.get("reasoning"), "the reasoning"))


def read_prompt(fields: Fields, read_options: ReadOptions, unused: list[str]) -> list[Turn]:
    """Read a row's history and prompt. A line break joins the `prompt` and the `input`."""
    if is_absent(fields.get("prompt")) and is_absent(fields.get("input")):
        raise _missing("prompt", fields, unused)
    refuse_prose(fields, "history")
    turns = read_turns(fields.get("history"), read_options, unused, "history entry")
    if holds_messages(prompt := fields.get("prompt"), read_options):
        # The response is given apart, so it alone gets loss: assistant turns inside the prompt are masked.
        return [replace(turn, has_loss=False) for turn in turns + read_turns(prompt, read_options, unused)]
    texts = (as_text(prompt, "the prompt"), as_text(fields.get("input"), "the input"))
    return [*turns, Turn("user", "\n".join(text for text in texts if text.strip()))]


def refuse_prose(fields: Fields, name: Literal["history", "tools"]) -> None:
    """Refuse plain words in a field that takes a list. A table's column may have that name by chance."""
    if (
        isinstance(text := fields.get(name), str)
        and text.strip()[:1].isalnum()
        and text.strip() not in ("null", "None")
    ):
        raise RowError(
            f'its "{name}" is {brief(text)}, which is not valid JSON. Write it as a list. '
            f"If that column means something else, set data.columns.{name}=null."
        )


def read_reply(value: Any, read_options: ReadOptions, unused: list[str], reasoning: str = "") -> list[Turn]:
    """Read a response, which is text or a list of messages."""
    if holds_messages(value, read_options):
        return read_turns(value, read_options, unused)
    return [Turn("assistant", as_text(value, "the response"), reasoning=reasoning)]


def parse_message_cell(cell: Any, read_options: ReadOptions) -> Any:
    """Parse a table's cell if it holds messages as JSON text. Return any other cell as it is."""
    if isinstance(cell, str) and _PYTHON_MESSAGES.match(cell):
        return as_structure(cell, "a cell")
    if isinstance(cell, str) and cell.startswith(("[{", '{"')):
        with suppress(RowError):
            if holds_messages(parsed := parse_json(cell), read_options):
                return parsed
    return cell


def holds_messages(value: Any, read_options: ReadOptions) -> bool:
    """Return whether a value is a message, or a list that starts with one."""
    first = value[0] if isinstance(value, list) and value else value
    return isinstance(first, dict) and has_role(first, read_options)


def _missing(name: str, fields: Fields, unused: list[str]) -> RowError:
    elsewhere = f" If it is in one of {brief(unused, 100)}, set data.columns.{name}." if unused else ""
    rest = {key: value for key, value in fields.items() if not is_absent(value)}
    return RowError(f"it has no {name}, only {brief(rest)}. Fill it in, or remove the row.{elsewhere}")
