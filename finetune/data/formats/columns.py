"""This module decides which of a row's columns means what: the prompt, the response, the messages, and so on.

A *column* is a key as the user wrote it, such as `question`. A *field* is its meaning, such as `prompt`.
"""

import json
import re
import shlex
import unicodedata
from collections.abc import Collection, Container, Iterable, Mapping
from difflib import get_close_matches
from functools import lru_cache
from itertools import chain
from typing import Any

from finetune.chat.messages import RowError
from finetune.config.schema import Column, ReadOptions
from finetune.config.template import columns_in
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
_REPLIES = ("response", "reasoning", "chosen", "rejected")
CAPTIONS = ("text", "caption", "description", "label", "ground_truth", "additional_feature")
"""An image that has no response is described by the first of these columns."""
FILLED = "data.template."
"""The columns that a template adds to a row are named by this prefix and their field."""

Fields = dict[Column, Any]


@lru_cache(maxsize=1 << 16)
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
    columns = _candidates(mapped, _without_unread(present, read_options), row)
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


def find_columns(row: Mapping[str, Any], read_options: ReadOptions) -> dict[Column, list[str]]:
    """Return the names of the columns that could be each field. The row's keys must be normalized."""
    present = (name for name, value in row.items() if not is_absent(value))
    return _candidates(_mapped(row, read_options), _without_unread(present, read_options), row)


def is_known_format(names: Iterable[str], read_options: ReadOptions, *, or_text: bool = True) -> bool:
    """Return whether these column names make up a row format. With `or_text`, a document counts as one."""
    present = tuple(map(normalize_name, names))
    template = template_for(present, read_options)
    mapped = _mapped(present, read_options) | {field: FILLED + field for field in template}
    fields = _candidates(mapped, _without_unread(present, read_options), present).keys()
    rejected = {column_for("rejected", read_options), *SIDES["rejected"]}
    return (
        "messages" in fields
        or "rejected" in template
        or ("text" in template and or_text)
        or (len(present) > 1 and "file_name" in present and or_text)
        or is_captioned_image(present, read_options)
        or (len(present) > 1 and not rejected.isdisjoint(present))
        or (or_text and "text" in fields)
        or (("response" in fields or not read_options.needs_reply) and bool(fields & {"prompt", "input"}))
    )


def is_captioned_image(keys: Collection[str], read_options: ReadOptions) -> bool:
    """Return whether these normalized keys name an image and its caption, and no question or reply."""
    if all(name not in keys for name in CAPTIONS) or read_options.columns.get("images", "") is None:
        return False
    if all(name not in keys for name in (column_for("images", read_options), *_NAMES["images"])):
        return False
    if read_options.named_columns.keys() - {"images", "system", "label"} or columns_in(read_options.template):
        return False
    others = (*_NAMES["messages"], *_NAMES["prompt"], *_NAMES["input"], *_NAMES["response"])
    return {*others, *_LAST_RESORTS["response"], *SIDES["chosen"]}.isdisjoint(keys)


def known_columns(read_options: ReadOptions) -> set[str]:
    """Return the normalized names of all the columns that could be read as some field."""
    usual = chain(*_NAMES.values(), *SIDES.values(), *_LAST_RESORTS.values())
    return {*_without_unread(usual, read_options), *map(normalize_name, wanted_columns(read_options))}


def usual_names(field: Column) -> tuple[str, ...]:
    """Return the names by which a field's column is recognized without any setting."""
    return _NAMES.get(field) or SIDES[field]


def is_file_column(name: str) -> bool:
    """Return whether a column names files in the `imagefolder` layout, as `file_name` and `left_file_name` do."""
    return f"_{name}".endswith(("_file_name", "_file_names"))


def wanted_columns(read_options: ReadOptions) -> list[str]:
    """Return the columns that `data.columns` and `data.template` name, as they are written there."""
    return [*read_options.named_columns.values(), *columns_in(read_options.template)]


def column_for(field: Column, read_options: ReadOptions) -> str:
    """Return the normalized name that `data.columns` gives a field, or else the field's own name."""
    return normalize_name(read_options.columns.get(field) or field)


def template_for(keys: Container[str], read_options: ReadOptions) -> dict[Column, Any]:
    """Return the part of `data.template` that applies to a row with these normalized keys.

    A row that has none of the template's columns is read by the usual names. A row's own question is not replaced by
    a fixed one. For generation, a row need not have the columns of the reply.
    """
    if not read_options.template:
        return {}
    template: dict[Column, Any] = {field: text for field, text in read_options.template.items()}  # noqa: C416
    found = {field: [normalize_name(name) in keys for name in columns_in(text)] for field, text in template.items()}
    has_messages = any(name in keys for name in (*_NAMES["messages"], column_for("messages", read_options)))
    if has_messages and not any(found.get("prompt", ())):
        template = {field: text for field, text in template.items() if field in ("system", "images")}
    if not read_options.needs_reply:
        template = {field: text for field, text in template.items() if field not in _REPLIES or all(found[field])}
    # Double braces are probably a column in Jinja's spelling, which filling the template reports.
    is_fixed = found.get("prompt") == [] and "{{" not in str(template.get("prompt"))
    if is_fixed and any(name in keys for name in (*_NAMES["prompt"], column_for("prompt", read_options))):
        template.pop("prompt", None)
    has_column = [each for field in template for each in found[field]]
    return template if any(has_column) or not has_column else {}


def describe_missing(
    names: Collection[str],
    read_options: ReadOptions,
    *,
    source: str = "the file",
    only_template: bool = False,
    is_unreadable: bool = False,
) -> str:
    """Name each column that the settings ask for and that a row with these `names` cannot do without, or return "".

    If such rows are known to be unreadable, every column that they lack counts.
    """
    keys = {normalize_name(name): name.strip() for name in names if name.strip()}
    template: Mapping[Any, Any] = read_options.template if is_unreadable else template_for(keys, read_options)
    asked = {f"data.template.{field}": columns_in(text) for field, text in template.items()}
    if not only_template:
        found = _candidates(_mapped(keys, read_options), tuple(keys), keys)
        needed = found.keys() & ({"response"} if "input" in found else {"prompt", "response"})
        for field, name in read_options.named_columns.items():
            if field not in (*template, "role", "content") and (is_unreadable or field in needed):
                asked[f"data.columns.{field}"] = [name]
    problems, lack = [], "this row lacks it" if only_template else f"no row of {source} has that column"
    for setting, wanted in asked.items():
        if read_options.needs_reply or not setting.endswith(_REPLIES):
            for name in (name for name in wanted if normalize_name(name) not in keys):
                problems.append(f"{setting} names {brief(name)}, but {lack}.{nearest_column(name, names)}")
    return f"{' '.join(problems)} The columns are {list_names(names)}." if problems else ""


def nearest_column(name: str, names: Iterable[str]) -> str:
    """Return a sentence that suggests the nearest of the `names`, with a leading space, or "" if none is near."""
    spelling = {normalize_name(each): each.strip() for each in names}
    nearest = get_close_matches(normalize_name(name), spelling, n=1)
    return f" Did you mean {brief(spelling[nearest[0]])}?" if nearest else ""


def list_names(names: Iterable[str]) -> str:
    """Return the names of a table's columns for a message."""
    return brief([name for name in names if name.strip()], 600)


def template_advice(names: Iterable[str]) -> str:
    """Return a `data.template` of these columns that can be pasted into a command, or "" if they are too few."""
    usable = [name.strip() for name in names if re.fullmatch(r"\w[\w .()/-]{0,40}", name.strip())]
    own = [name for name in usable if normalize_name(name) not in _ROW_NUMBERS and not re.search(r"(?i)[ _]id$", name)]
    system = [name for name in own if normalize_name(name) in _NAMES["system"]]
    if len(own := [name for name in own if name not in system]) < 2:
        return ""
    *asked, answer = (f"{{{name}}}" for name in own[:3])
    prompt = json.dumps("\n".join(asked), ensure_ascii=False)
    example = shlex.quote(f'data.template={{prompt: {prompt}, response: "{answer}"}}')
    unless = f" Unless {brief(system[0])} is the system prompt, add data.columns.system=null." if system else ""
    return f"Build the prompt and the reply from columns, for example with {example}.{unless} "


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
    return template_advice(present) + column_advice(present)


def _without_unread(names: Iterable[str], read_options: ReadOptions) -> tuple[str, ...]:
    """Leave out the usual names of the fields that `data.columns` sets to null, unless another field takes them."""
    if None not in read_options.columns.values():
        return tuple(names)
    unread = {name for field, column in read_options.columns.items() if not column for name in _NAMES.get(field, ())}
    unread -= {*map(normalize_name, read_options.named_columns.values())}
    return tuple(name for name in names if name not in unread)


def _mapped(keys: Container[str], read_options: ReadOptions) -> dict[Column, str]:
    """Return `data.columns` if the row has any of those columns. Otherwise the row is read by the usual names."""
    mapped = {field: normalize_name(name) for field, name in read_options.columns.items() if name and field in _NAMES}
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
            "it is a preference pair. Set train.objective to dpo, orpo or simpo, or to kto. To learn only the chosen "
            "side, where that is plain text, set data.columns.response=chosen."
        )
    if "text" in chosen and (answers := [name for name in ("label", *_LAST_RESORTS["response"]) if name in present]):
        raise RowError(
            f'"text" and "{answers[0]}" could be a pair, or a document. '
            f"Set data.columns.prompt=text data.columns.response={answers[0]}, or data.columns.text=text."
        )
