"""Wording the values that the schema refuses, each with the place where it was written."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from finetune.config.schema import Source
from finetune.config.settings import Setting
from finetune.errors import brief, did_you_mean


def wrong_values(error: ValidationError, settings: Mapping[str, Setting], recipe: Path) -> list[str]:
    problems = []
    # A key with several allowed types fails once for each of them.
    expected: dict[str, list[str]] = {}
    for failure in error.errors():
        key, part = ".".join(map(str, failure["loc"][:2])), failure["loc"][2:]
        setting = settings.get(f"{key}.{part[0]}", settings.get(key)) if part else settings.get(key)
        if part and setting and key.startswith("data.") and key != "data.encoding":
            problems.append(f"{setting.place_of(part)}: {_wrong_part(key, part, failure, setting)}")
        else:
            expected.setdefault(key, []).append(_expectation(failure))
    for key, wordings in expected.items():
        if setting := settings.get(key):
            problems.append(f"{setting.place}: {_wrong(key, setting.value, ' or '.join(dict.fromkeys(wordings)))}")
        else:
            problems.append(f"{recipe}: {key} is required. Add it to the recipe, or add {key}=... to the command.")
    return problems


def _expectation(failure: Mapping[str, Any]) -> str:
    if failure["type"] == "dict_type":
        return "names and values, such as {prompt: ask}"
    if failure["type"] == "string_pattern_mismatch":
        return "a plain name (a source's limit takes fewer rows)"
    wording = "a path" if failure["type"] == "path_type" else failure["msg"].split(", unable to")[0]
    return wording.removeprefix("Input should be ").removeprefix("Value error, ")


def _wrong(name: str, value: Any, wanted: str) -> str:
    hint = did_you_mean(str(value), re.findall(r"'([\w-]+)'", wanted))
    return f"{name} is {'empty' if value is None else brief(value)}. Expected: {wanted}.{hint}"


def _wrong_part(key: str, part: tuple[str | int, ...], failure: Mapping[str, Any], setting: Setting) -> str:
    """Inside a source, or inside the names of columns or roles."""
    names = [name for name in part if isinstance(name, str)]
    if failure["type"] == "extra_forbidden":
        keys = Source.model_fields
        return f"a source has no key {brief(names[0])}.{did_you_mean(names[0], keys)} Its keys are {', '.join(keys)}."
    if failure["type"] == "missing":
        return f"a source in {key} has no path. Add one."
    if names[-1:] == ["[key]"]:
        return (
            f"{'.'.join([key, *names[:-2]])} has the key {brief(names[-2])}. Its keys are {_expectation(failure)}, "
            "and your file's own name goes on the right of each."
        )
    is_bare_path = names == ["path"] and not isinstance(setting.value, dict | list)
    return _wrong(key if is_bare_path else ".".join([key, *names]), failure["input"], _expectation(failure))
