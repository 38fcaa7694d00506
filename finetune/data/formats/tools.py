"""This module reads tool definitions and tool calls, as GLM-4, ChatGLM3, OpenAI or ShareGPT write them."""

import re
from typing import Any

from finetune.chat.messages import TEXT_TOOL, Call, RowError
from finetune.data.formats.values import as_json, as_list, as_structure, is_absent, without_table_nulls
from finetune.errors import brief

_BUILT_IN_TOOLS = ("python", "simple_browser", "cogview")
_TAGGED_CALL = re.compile(r"<(tool_call|function_call)>(.*?)</\1>", re.DOTALL)
_CALL_START = re.compile(r'(?:```(?:json)?\s*)?((?:\[\s*)?\{\s*"(?:name|arguments|parameters|type|id|function)")')
_JSON_START = re.compile(r"""\s*(?:\{|\[\s*[{"'\]])""")


def read_tools(value: Any, place: str) -> list[dict[str, Any]]:
    """Return tool definitions in OpenAI's format. ShareGPT and ChatGLM3 give only the inner function.

    ChatGLM3's list may also describe a tool in free text, which becomes a tool of the type `TEXT_TOOL`.
    """
    tools: list[dict[str, Any]] = []
    for entry in as_list(value, place):
        if isinstance(entry, str) and entry.strip() and not entry.lstrip().startswith("{"):
            tools.append({"type": TEXT_TOOL, "text": entry})
            continue
        # Text has not been through a table, so its nulls are meant.
        is_filled = not isinstance(value, str) and _has_table_nulls(entry)
        tool = without_table_nulls(entry) if is_filled else as_structure(entry, place)
        function = tool.get("function", tool) if isinstance(tool, dict) else None
        if isinstance(function, dict) and isinstance(function.get("name"), str):
            if function is tool:
                function = {key: item for key, item in tool.items() if (key, item) != ("type", "function")}
            tool = {"type": "function", "function": function}
        elif not (isinstance(tool, dict) and tool.get("type") in _BUILT_IN_TOOLS):
            raise RowError(f'{place} holds {brief(tool)}. A tool is an object with "name" and "parameters".')
        as_json(tool, place)
        tools.append(tool)
    return tools


def _has_table_nulls(value: Any) -> bool:
    """Return whether a tool has been through a table, which gives it the other tools' parameters as nulls."""
    if isinstance(value, dict):
        may_be_null = ("default", "const")
        return any(key not in may_be_null if item is None else _has_table_nulls(item) for key, item in value.items())
    return isinstance(value, list) and any(map(_has_table_nulls, value))


def read_call(entry: Any, place: str) -> Call:
    """Read one call, which is an object with a name and arguments, perhaps inside OpenAI's `function`."""
    function = (entry.get("function") or entry) if isinstance(entry, dict) else None
    if not isinstance(function, dict) or not isinstance(name := function.get("name"), str) or not name.strip():
        raise RowError(f'{place} holds {brief(entry)}. A call is an object with "name" and "arguments".')
    if "\n" in name.strip():
        raise RowError(f"{place} calls {brief(name)}. Remove the line break from the tool's name.")
    keys = ("arguments", "parameters", "input")
    given = next((function[key] for key in keys if function.get(key) is not None), None)
    arguments = {} if is_absent(given) else as_structure(given, f"the arguments in {place}")
    if not isinstance(arguments, dict):
        raise RowError(f'the arguments in {place} are {brief(arguments)}. They should be an object: {{"city": "Oslo"}}')
    # This raises if the arguments cannot be written as JSON.
    as_json(arguments, place)
    return Call(name.strip(), arguments)


def split_call_text(content: str) -> tuple[str, str, list[str]]:
    """Return the reasoning, the text and the JSON of each call in a turn. The calls may be in tags or in a fence."""
    if _JSON_START.match(content):
        return "", "", _split_lines(content)
    thought, tag, rest = content.partition("</think>")
    reasoning, text = (thought.strip().removeprefix("<think>").strip(), rest) if tag else ("", content)
    if calls := [found[2] for found in _TAGGED_CALL.finditer(text)]:
        text = _TAGGED_CALL.sub("", text)
    elif start := _CALL_START.search(text):
        text, calls = text[: start.start()], [text[start.start(1) :].rstrip().removesuffix("```")]
    else:
        text, calls = "", [text]
    return reasoning, text.strip(), [line for call in calls for line in _split_lines(call)]


def _split_lines(text: str) -> list[str]:
    """Separate parallel calls that follow each other, each on a line of its own. Other text stays in one piece."""
    lines = [line for line in text.split("\n") if line.strip()]
    return lines if all(_CALL_START.match(line) and line.rstrip().endswith("}") for line in lines) else [text]
