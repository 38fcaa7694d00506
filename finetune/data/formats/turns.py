"""One message, as GLM-4, ChatGLM3, OpenAI or ShareGPT writes it."""

from dataclasses import dataclass, field
from difflib import get_close_matches
from functools import lru_cache
from typing import Any

from finetune.chat.messages import Call, RowError
from finetune.config.schema import ReadOptions, Role
from finetune.data.formats.columns import plain_keys, plain_name
from finetune.data.formats.tools import read_calls, read_tools
from finetune.data.formats.values import as_json, as_list, as_text, is_absent
from finetune.errors import brief, did_you_mean

_ROLES: dict[str, Role] = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "bot", "model", "function_call", "tool_call"), "assistant"),
    **dict.fromkeys(("observation", "tool", "function", "tool_response", "function_response"), "observation"),
}
_LOSS_KEYS = ("weight", "loss", "loss_weight", "train")
_KEYS = ("image", "images", "tools", "tool_calls", "function_call", "metadata", "reasoning_content", *_LOSS_KEYS)
_HARMLESS = ("id", "name", "tool_call_id")


@dataclass
class Turn:
    """A message whose images are still to be found."""

    role: Role
    content: str = ""
    metadata: str = ""
    reasoning: str = ""
    tools: list[dict[str, Any]] = field(default_factory=list)
    images: list[tuple[Any, int]] = field(default_factory=list)
    """Each with its offset in the content. None stands for the next one of the row's list."""
    calls: list[Call] = field(default_factory=list)
    ids: list[Any] = field(default_factory=list)
    """Of the calls that it makes, or of the one that it answers."""
    has_loss: bool = True

    @property
    def is_empty(self) -> bool:
        return not (self.content.strip() or self.images or self.calls)

    def add_calls(self, value: Any, place: str) -> None:
        for call_id, call in read_calls(value, place):
            self.ids.append(call_id)
            self.calls.append(call)


def has_role(entry: dict[str, Any], read_options: ReadOptions) -> bool:
    return not {"role", "from", plain_name(read_options.columns.get("role", "role"))}.isdisjoint(map(plain_name, entry))


def read_turn(entry: dict[str, Any], place: str, read_options: ReadOptions, unused: list[str]) -> list[Turn]:
    """Adds the keys that it has no use for to `unused`."""
    rest = {key: value for key, value in plain_keys(entry, place).items() if value is not None}

    def take(*keys: str) -> Any:
        values = [rest.pop(key) for key in keys if key in rest]
        return next((value for value in values if not is_absent(value)), values[0] if values else None)

    name = take(plain_name(read_options.columns.get("role", "role")), "role", "from")
    turn = Turn(_role(name, place, read_options))
    content = take(plain_name(read_options.columns.get("content", "content")), "content", "value", "text")
    turns = [turn]
    if plain_name(name) in ("function_call", "tool_call"):
        turn.add_calls(content, place)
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
        turns[0].has_loss = _has_loss(take(*_LOSS_KEYS), place)
        for key in (key for key, value in rest.items() if key not in _HARMLESS and not is_absent(value)):
            if meant := _misspelling_of(key):
                raise RowError(f"{place} has the key {brief(key)}, which would be ignored. Did you mean {meant}?")
            unused.append(key)
    return turns


def image_list(value: Any, place: str) -> list[Any]:
    if isinstance(value, str) and value.lstrip().startswith(('["', "['", "[]", "[{")):
        value = as_list(value, f"the images of {place}")
    return [image for image in (value if isinstance(value, list) else [value]) if not is_absent(image)]


@lru_cache(maxsize=256)
def _misspelling_of(key: str) -> str | None:
    return next(iter(get_close_matches(key, ("content", *_KEYS), n=1, cutoff=0.85)), None)


def _role(name: Any, place: str, read_options: ReadOptions) -> Role:
    plain = plain_name(name) if isinstance(name, str) else ""
    own = next((role for role, own_name in read_options.roles.items() if plain_name(own_name) == plain), None)
    if role := own or _ROLES.get(plain):
        return role
    raise RowError(
        f"{place} has the role {brief(name)}.{did_you_mean(plain, _ROLES)} "
        "Use system, user, assistant or tool, or name your own in data.roles."
    )


def _has_loss(value: Any, place: str) -> bool:
    spelling = str(value).strip().lower()
    if is_absent(value) or spelling in ("1", "1.0", "true"):
        return True
    if spelling in ("0", "0.0", "false"):
        return False
    raise RowError(f"{place} has the weight {brief(value)}. Use 1, or 0 to leave the turn out of the loss.")


def _read_content(turn: Turn, content: Any, place: str) -> None:
    types = (
        [part.get("type") if isinstance(part, dict) else None for part in content] if isinstance(content, list) else []
    )
    # A tool's result may be any JSON, and may have a "type" of its own.
    is_text = types and all(kind in ("text", "image_url", "input_image") for kind in types)
    if turn.role == "observation" and isinstance(content, dict | list | bool) and not is_text:
        turn.content = as_json(content, place)
        return
    if not types or None in types:
        turn.content = as_text(content, f"the content of {place}")
        return
    for part in content:
        kind = plain_name(str(part["type"]))
        keys = (kind, "text", "value", "image_url", "image", "url", "path", "content")
        value = next((part[key] for key in keys if part.get(key) is not None), None)
        if value is None and kind in ("text", "reasoning") and any(part[key] for key in part.keys() - {"type"}):
            raise RowError(f'{place} has the part {brief(part)}. Put its text under "text".')
        if kind in ("text", "input_text", "output_text", "refusal"):
            turn.content += as_text(value, f"a text part of {place}")
        elif kind in ("reasoning", "thinking"):
            turn.reasoning += as_text(value, f"the reasoning of {place}")
        elif kind in ("image", "image_url", "input_image"):
            turn.images.append((None if is_absent(value) else value, len(turn.content)))
        elif kind in ("tool_call", "tool_use"):
            turn.add_calls(value or part, place)
        else:
            raise RowError(f"{place} has a part of type {brief(kind)}. Use text, image_url, reasoning or tool_call.")
