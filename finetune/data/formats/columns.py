"""This module decides which of a row's columns means what: the prompt, the response, the messages, and so on.

A *column* is a key as the user wrote it, such as `question`. A *field* is its meaning, such as `prompt`.
"""

import re
import unicodedata
from collections.abc import Container, Iterable, Mapping
from functools import lru_cache
from itertools import chain
from typing import Any

from finetune.chat.messages import RowError
from finetune.config.schema import Column, ReadOptions
from finetune.data.formats.values import WHOLE_TABLE, is_absent
from finetune.errors import brief

_NAMES: dict[Column, tuple[str, ...]] = {
    "messages": ("messages", "conversations", "conversation"),
    "prompt": ("instruction", "prompt", "question", "query", "problem", "inputs", "human", "user", "问题", "指令"),
    "input": ("input", "context", "输入"),
    "response": (
        *("output", "response", "answer", "completion", "solution", "outputs", "targets", "reply", "assistant"),
        *("gpt", "回答", "答案", "输出"),
    ),
    "system": ("system", "system_prompt"),
    "history": ("history",),
    "tools": ("tools", "functions"),
    "images": ("images", "image", "image_path", "image_url"),
    "reasoning": ("reasoning_content", "reasoning"),
    "text": ("text",),
}
SIDES: dict[Column, tuple[str, ...]] = {
    "chosen": ("chosen", "chosen_response", "response_chosen", "chosen_messages", "preferred_output"),
    "rejected": ("rejected", "rejected_response", "response_rejected", "rejected_messages", "non_preferred_output"),
}
# These names count as a prompt and a response only as a last resort, because they often mean something else.
_PAIRS = (("content", "summary"), ("source", "target"), ("src", "tgt"), ("q", "a"))
_LAST_RESORTS: dict[Column, tuple[str, ...]] = {
    "prompt": (*(prompt for prompt, _ in _PAIRS), "text"),
    "response": tuple(response for _, response in _PAIRS),
}
_CONVERSATION_PARTS: tuple[Column, ...] = ("system", "tools", "images")
# Columns that only number the rows are neither read nor reported.
_ROW_NUMBERS = ("id", "idx", "index", "column_1", "unnamed:_0", "__index_level_0__")

Fields = dict[Column, Any]


@lru_cache(maxsize=1024)
def _normalize(name: str) -> str:
    return re.sub(r"[\s-]+", "_", unicodedata.normalize("NFKC", name).strip().casefold())


def normalize_name(name: str) -> str:
    """Normalize a key or a role, so that letter case, stray spaces and full-width letters make no difference."""
    return _normalize(name[:200])


def normalize_keys(entry: Mapping[str, Any], place: str) -> dict[str, Any]:
    """Return an object with its keys normalized. Two spellings of one key must not hold different values."""
    normalized: dict[str, Any] = {}
    for key, value in entry.items():
        if is_absent(earlier := normalized.get(name := normalize_name(key))):
            normalized[name] = value
        elif not is_absent(value) and value != earlier:
            raise RowError(f"{place} has {brief(name)} twice, in different spellings. Keep one.")
    return normalized


def find_fields(row: Mapping[str, Any], read_options: ReadOptions) -> tuple[Fields, list[str]]:
    """Return the row's values by field, and the columns that hold something but are not used.

    The row's keys must be normalized. An empty row has no fields, and a row of no known format raises `RowError`.
    """
    present = tuple(name for name, value in row.items() if not is_absent(value))
    if all(name in _ROW_NUMBERS for name in present):
        return {}, []
    mapped = _mapped(row, read_options)
    columns = _candidates(mapped, present, row)
    _refuse_other_tasks(row, present, columns, mapped)
    fields = {}
    for field, (name, *others) in columns.items():
        if differing := [other for other in others if row[other] != row[name]]:
            raise RowError(
                f"both {brief(name)} and {brief(differing[0])} could be the {field}. "
                f"Set data.columns.{field} to one of them."
            )
        fields[field] = row.get(name)
    if not fields.keys() & {"messages", "prompt", "input", "response", "text"}:
        raise RowError(f"no known format has the keys {brief(list(present), 200)}. {_advice(row, present)}")
    used = {name for names in columns.values() for name in names}
    return fields, [name for name in present if name not in used and name not in _ROW_NUMBERS]


def is_known_format(names: Iterable[str], read_options: ReadOptions, *, or_text: bool = True) -> bool:
    """Return whether these column names make up a row format. With `or_text`, a document counts as one."""
    present = tuple(map(normalize_name, names))
    fields = _candidates(_mapped(present, read_options), present, present).keys()
    rejected = {column_for("rejected", read_options), *SIDES["rejected"]}
    return (
        "messages" in fields
        or (len(present) > 1 and not rejected.isdisjoint(present))
        or (or_text and "text" in fields)
        or (("response" in fields or not read_options.needs_reply) and bool(fields & {"prompt", "input"}))
    )


def is_known_column(name: str, read_options: ReadOptions) -> bool:
    """Return whether a column of this name could be read as some field."""
    usual = chain(*_NAMES.values(), *SIDES.values(), *_LAST_RESORTS.values())
    return normalize_name(name) in (*usual, *map(normalize_name, read_options.columns.values()))


def column_for(field: Column, read_options: ReadOptions) -> str:
    """Return the normalized name that `data.columns` gives a field, or else the field's own name."""
    return normalize_name(read_options.columns.get(field, field))


def column_advice(names: Iterable[str]) -> str:
    """Return the advice for a row of no known format, with an example made of its own column `names`."""
    own = [name[:40] for name in names if name.isidentifier() and name not in _ROW_NUMBERS]
    example = f", for example data.columns.prompt={own[0]} data.columns.response={own[1]}" if len(own) > 1 else ""
    return f'A row needs "messages", "text", or "prompt" and "response". For other names, set data.columns{example}.'


def _advice(row: Mapping[str, Any], present: tuple[str, ...]) -> str:
    if {"role", "content"} <= row.keys() or {"from", "value"} <= row.keys():
        return 'It is one message. Put the messages of each conversation into one row: {"messages": [...]}.'
    if {"columns", "data"} <= row.keys() or all(name.isdecimal() and isinstance(row[name], dict) for name in present):
        return WHOLE_TABLE
    if lists := [name for name in present if isinstance(row[name], list) and isinstance(row[name][0], dict)]:
        return (
            f"If {brief(lists[0])} holds one conversation, set data.columns.messages to it. "
            "If it holds all the rows, save that list as the file."
        )
    return column_advice(present)


def _mapped(keys: Container[str], read_options: ReadOptions) -> dict[Column, str]:
    """Return `data.columns` if the row has any of those columns. Otherwise the row is read by the usual names."""
    mapped = {field: normalize_name(name) for field, name in read_options.columns.items() if field in _NAMES}
    return mapped if any(name in keys for name in mapped.values()) else {}


def _candidates(
    mapped: Mapping[Column, str], present: tuple[str, ...], keys: Container[str]
) -> dict[Column, list[str]]:
    """Return the candidate columns for each field. `present` lists those of the row's `keys` that hold something.

    Columns from `data.columns` come first, then the usual names, then the last resorts. A last resort never stands in
    for a usual column that is there but empty.
    """
    free = [name for name in present if name not in mapped.values()]
    found = {field: own for field, names in _NAMES.items() if (own := [name for name in free if name in names])}
    found |= {field: [name] for field, name in mapped.items()}
    maps_only_a_pair = mapped.keys() & _LAST_RESORTS.keys() and not mapped.keys() & {"messages", "text"}
    is_pair = maps_only_a_pair or any(mapped.get(field) in present for field in _LAST_RESORTS)
    if not is_pair and mapped.get("text") in present:
        return {"text": found["text"]}
    if not is_pair and "messages" in found:
        return {field: found[field] for field in ("messages", *_CONVERSATION_PARTS) if field in found}
    if not found.keys() & {"prompt", "input", "response"} and (pairs := [p for p in _PAIRS if {*p} <= {*free}]):
        found |= {"prompt": [pairs[0][0]], "response": [pairs[0][1]]}
    usual = {field: next((name for name in _NAMES[field] if name in keys), None) for field in _LAST_RESORTS}
    if "prompt" not in found and usual["prompt"] and found.get("input") == ["context"]:
        found["prompt"] = [usual["prompt"]]
        del found["input"]
    if "response" not in found and not usual["response"] and found.keys() & {"prompt", "input"}:
        found |= _last_resort("response", free)
    if not found.keys() & {"prompt", "input"} and not usual["prompt"] and ("response" in found or usual["response"]):
        found |= _last_resort("prompt", free)
    if found.keys() & {"prompt", "input", "response"}:
        return {field: names for field, names in found.items() if field not in ("messages", "text")}
    return {field: found[field] for field in ("text", "images") if field in found}


def _last_resort(field: Column, free: list[str]) -> dict[Column, list[str]]:
    return next(({field: [name]} for name in _LAST_RESORTS[field] if name in free), {})


def _refuse_other_tasks(
    row: Mapping[str, Any], present: tuple[str, ...], chosen: Container[Column], mapped: Mapping[Column, str]
) -> None:
    """Refuse a row that could be read, but would then teach something that its author did not mean."""
    if media := next((name for name in ("video", "videos", "audio", "audios") if name in present), None):
        raise RowError(f'it has "{media}", and only text and images can be trained on. Remove the row.')
    if mapped.keys() & {"response", "messages", "text"}:
        return
    if {*SIDES["rejected"]} & {*present}:
        raise RowError(
            "it is a preference pair. Set train.objective to dpo, orpo or simpo. To learn only the chosen side, "
            "where that is plain text, set data.columns.response=chosen."
        )
    if "text" in chosen and (answers := [name for name in ("label", *_LAST_RESORTS["response"]) if name in present]):
        raise RowError(
            f'"text" and "{answers[0]}" could be a pair, or a document. '
            f"Set data.columns.prompt=text data.columns.response={answers[0]}, or data.columns.text=text."
        )
