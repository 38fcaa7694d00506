"""Tool definitions and calls, from each format's spelling into one."""

from typing import Any

from finetune.chat.messages import Call, RowError
from finetune.data.formats.values import as_json, as_list, as_structure, is_absent, without_filling
from finetune.errors import brief

_BUILT_IN = ("python", "simple_browser", "cogview")


def read_tools(value: Any, place: str) -> list[dict[str, Any]]:
    """As OpenAI writes them. ShareGPT and ChatGLM3 give the bare function."""
    tools = []
    for entry in as_list(value, place):
        # Text has not been through a table, so its nulls are meant.
        is_filled = not isinstance(value, str) and _was_filled(entry)
        tool = without_filling(entry) if is_filled else as_structure(entry, place)
        function = tool.get("function", tool) if isinstance(tool, dict) else None
        if isinstance(function, dict) and isinstance(function.get("name"), str):
            if function is tool:
                function = {key: item for key, item in tool.items() if (key, item) != ("type", "function")}
            tool = {"type": "function", "function": function}
        elif not (isinstance(tool, dict) and tool.get("type") in _BUILT_IN):
            raise RowError(f'{place} holds {brief(tool)}. A tool is an object with "name" and "parameters".')
        as_json(tool, place)
        tools.append(tool)
    return tools


def _was_filled(value: Any) -> bool:
    """A file that was once a table gives every tool the parameters of all the others, as nulls."""
    if isinstance(value, dict):
        return any(
            key not in ("default", "const") if item is None else _was_filled(item) for key, item in value.items()
        )
    return isinstance(value, list) and any(map(_was_filled, value))


def read_calls(value: Any, place: str) -> list[tuple[Any, Call]]:
    """Each call, with the id by which a result may name it."""
    calls = []
    for entry in as_list(value, place):
        entry = as_structure(entry, place)
        function = (entry.get("function") or entry) if isinstance(entry, dict) else None
        if not isinstance(function, dict) or not isinstance(name := function.get("name"), str) or not name.strip():
            raise RowError(f'{place} holds {brief(entry)}. A call is an object with "name" and "arguments".')
        if "\n" in name.strip():
            raise RowError(f"{place} calls {brief(name)}. A tool's name is one line.")
        given: Any = next(
            (function[key] for key in ("arguments", "parameters", "input") if function.get(key) is not None), {}
        )
        arguments = {} if is_absent(given) else as_structure(given, f"the arguments in {place}")
        if not isinstance(arguments, dict):
            raise RowError(f"the arguments in {place} are {brief(arguments)}. They should be an object.")
        as_json(arguments, place)
        calls.append((entry.get("id"), Call(name.strip(), arguments)))
    return calls
