"""The three ways in which models write a tool call, and the conversions between them.

| Models | A call |
|---|---|
| ChatGLM3 | An assistant turn with the name as metadata, and `tool_call(city='Oslo')` in a Python block |
| GLM-4 | The same, with `{"city": "Oslo"}` |
| Later ones | An entry in the turn's `tool_calls`, which the template spells |
"""

import ast
import json
import re
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Literal

from finetune.chat.messages import Call, Message, RowError
from finetune.errors import brief

Spelling = Literal["json", "python"]
_PYTHON_BLOCK = re.compile(r"```python\s*(tool_call\(.*\))\s*```", re.DOTALL)
# Python's parser takes a hundred times its input in memory.
_LONGEST_PYTHON = 1 << 20


def as_named_turns(messages: Sequence[Message], spelling: Spelling) -> list[Message]:
    """Each call as an assistant turn of its own. One that is already spelt that way stays as it was written."""
    turns = []
    for message in messages:
        if message.role == "assistant" and message.metadata:
            arguments = (_from_python if spelling == "json" else _from_json)(message.content)
            turns.append(message if arguments is None else replace(message, content=_spell(arguments, spelling)))
        elif message.content.strip() or not message.calls:
            turns.append(replace(message, calls=()) if message.calls else message)
        turns += [
            Message("assistant", _spell(call.arguments, spelling), call.name, has_loss=message.has_loss)
            for call in message.calls
        ]
    return turns


def as_calls(messages: Sequence[Message]) -> list[Message]:
    """Each named turn as a call, on the assistant turn before it if there is one."""
    turns: list[Message] = []
    for message in messages:
        if message.role == "assistant" and message.metadata:
            if (arguments := read_arguments(message.content)) is None:
                raise RowError(
                    f"the call to {brief(message.metadata)} holds {brief(message.content)}, "
                    "but this model takes named arguments. Write them as a JSON object."
                )
            message = replace(
                message, content="", metadata="", calls=(Call(message.metadata, arguments), *message.calls)
            )
        goes_on = turns and turns[-1].role == "assistant" and turns[-1].has_loss == message.has_loss
        if goes_on and message.calls and not (message.content or message.reasoning):
            turns[-1] = replace(turns[-1], calls=(*turns[-1].calls, *message.calls))
        else:
            turns.append(message)
    return turns


def read_arguments(text: str) -> dict[str, Any] | None:
    """Of a named turn, in either spelling."""
    arguments = _from_json(text)
    return _from_python(text) if arguments is None else arguments


def _spell(arguments: dict[str, Any], spelling: Spelling) -> str:
    if spelling == "json":
        return json.dumps(arguments, ensure_ascii=False)
    return f"```python\ntool_call({', '.join(f'{name}={value!r}' for name, value in arguments.items())})\n```"


def _from_json(text: str) -> dict[str, Any] | None:
    try:
        return _checked(json.loads(text))
    except (ValueError, RecursionError):
        return None


def _from_python(text: str) -> dict[str, Any] | None:
    """Parsed, never run."""
    if len(text) > _LONGEST_PYTHON or not (block := _PYTHON_BLOCK.fullmatch(text.strip())):
        return None
    try:
        call = ast.parse(block[1], mode="eval").body
        if not isinstance(call, ast.Call) or call.args or not all(keyword.arg for keyword in call.keywords):
            return None
        return _checked({keyword.arg: ast.literal_eval(keyword.value) for keyword in call.keywords})
    except (SyntaxError, ValueError, TypeError, RecursionError, MemoryError):
        return None


def _checked(arguments: Any) -> dict[str, Any] | None:
    """Raises unless the arguments are plain JSON, with no half of a surrogate pair."""
    json.dumps(arguments, ensure_ascii=False, allow_nan=False).encode()
    return arguments if isinstance(arguments, dict) else None
