"""Which of a row's columns means what."""

import re
import unicodedata
from collections.abc import Iterable, Mapping
from functools import lru_cache
from typing import Any

from finetune.chat.messages import RowError
from finetune.config.schema import Column, Reading
from finetune.data.rows.values import is_absent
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
# These often mean something else, so they count only where no usual name does.
_LAST_RESORTS: dict[Column, tuple[str, ...]] = {
    "response": ("summary", "target", "tgt", "a"),
    "prompt": ("content", "source", "src", "q", "text"),
}
_CONVERSATION_PARTS: tuple[Column, ...] = ("system", "tools", "images")
_ROW_NUMBERS = ("id", "idx", "index", "column_1", "unnamed:_0", "__index_level_0__")

Fields = dict[Column, Any]


@lru_cache(maxsize=1024)
def _plain_name(name: str) -> str:
    return re.sub(r"[\s-]+", "_", unicodedata.normalize("NFKC", name).strip().casefold())


def plain_name(name: str) -> str:
    """Letter case, stray spaces and full-width letters make no difference to a key or a role."""
    return _plain_name(name[:200])


def plain_keys(entry: Mapping[str, Any], place: str) -> dict[str, Any]:
    plain: dict[str, Any] = {}
    for key, value in entry.items():
        if is_absent(earlier := plain.get(name := plain_name(key))):
            plain[name] = value
        elif not is_absent(value) and value != earlier:
            raise RowError(f"{place} has {brief(name)} twice, in different spellings. Keep one.")
    return plain


def find_fields(row: Mapping[str, Any], reading: Reading) -> tuple[Fields, list[str]]:
    """The values by their meaning, and the columns that hold something but are not used. `row` has plain keys."""
    present = tuple(name for name, value in row.items() if not is_absent(value))
    if all(name in _ROW_NUMBERS for name in present):
        return {}, []
    mapped = {field: plain_name(name) for field, name in reading.columns.items() if plain_name(name) in row}
    columns = _choose({field: name for field, name in mapped.items() if field in _NAMES}, present)
    _refuse_other_tasks(row, present, is_mapped=bool(mapped))
    fields = {}
    for field, (name, *others) in columns.items():
        if differing := [other for other in others if row[other] != row[name]]:
            raise RowError(
                f"both {brief(name)} and {brief(differing[0])} could be the {field}. "
                f"Set data.columns.{field} to one of them."
            )
        fields[field] = row[name]
    if not fields.keys() & {"messages", "prompt", "input", "response", "text"}:
        lists = [name for name in present if isinstance(row[name], list) and isinstance(row[name][0], dict)]
        if lists:
            raise RowError(
                f"no format has the keys {brief(list(present), 200)}. If {brief(lists[0])} holds one conversation, "
                "set data.columns.messages to it. If it holds all the rows, save that list as the file."
            )
        raise RowError(f"no format has the keys {brief(list(present), 200)}. {how_to_map(present)}")
    used = {name for names in columns.values() for name in names}
    return fields, [name for name in present if name not in used and name not in _ROW_NUMBERS]


def names_a_format(names: Iterable[str], reading: Reading) -> bool:
    """Whether a table's line can be its header."""
    present = tuple(map(plain_name, names))
    mapped = {field: plain_name(name) for field, name in reading.columns.items() if plain_name(name) in present}
    fields = _choose(mapped, present).keys()
    return bool(fields & {"messages", "text"} or ("response" in fields and fields & {"prompt", "input"}))


def how_to_map(names: Iterable[str]) -> str:
    prompt, response, *_ = [*(name for name in names if name.isidentifier() and name not in _ROW_NUMBERS), "A", "B"]
    return (
        'A row has "messages", "prompt" and "response", or "text". For other names, set data.columns: '
        f"data.columns.prompt={prompt[:40]} data.columns.response={response[:40]}, say."
    )


def _choose(mapped: Mapping[Column, str], present: tuple[str, ...]) -> dict[Column, list[str]]:
    """A mapped column is the only candidate for its field, even where it is empty."""
    free = [name for name in present if name not in mapped.values()]
    found = {field: [name for name in free if name in names] for field, names in _NAMES.items()}
    found = {field: names for field, names in found.items() if names} | {
        field: [name] for field, name in mapped.items()
    }
    is_pair = mapped.keys() & {"prompt", "response"}
    if "text" in mapped and not is_pair and mapped["text"] in present:
        return {"text": found["text"]}
    if "messages" in found and not is_pair:
        return {field: found[field] for field in ("messages", *_CONVERSATION_PARTS) if field in found}
    for field, names in _LAST_RESORTS.items():
        asks = field == "prompt" and "response" in found and "input" not in found
        answers = field == "response" and ("text" not in found or "prompt" in found)
        if field not in found and (asks or answers) and (name := next((n for n in names if n in free), None)):
            found[field] = [name]
    if found.keys() & {"prompt", "input", "response"}:
        return {field: names for field, names in found.items() if field not in ("messages", "text")}
    return {field: found[field] for field in ("text", "images") if field in found}


def _refuse_other_tasks(row: Mapping[str, Any], present: tuple[str, ...], *, is_mapped: bool) -> None:
    """Rows that would read as something, but teach what their maker did not mean."""
    if media := next((name for name in ("video", "videos", "audio", "audios") if name in present), None):
        raise RowError(f'it has "{media}", and only text and images can be trained on. Remove the row.')
    if is_mapped:
        return
    if {"rejected", "rejected_response"} & {*present}:
        raise RowError(
            "it is a preference pair, and only supervised tuning is supported. "
            "Keep the chosen side: where that is plain text, set data.columns.response=chosen."
        )
    if row.get("kto_tag") is False or (row.get("label") is False and "text" not in present):
        raise RowError("it is marked as a bad answer, which supervised tuning would teach. Remove the row.")
    answers = [name for name in ("label", *_LAST_RESORTS["response"]) if name in present]
    if "text" in present and answers and len(_choose({}, present)) == 1:
        raise RowError(
            f'"text" and "{answers[0]}" could be a pair, or a document. '
            f"Set data.columns.prompt=text data.columns.response={answers[0]}, or data.columns.text=text."
        )
