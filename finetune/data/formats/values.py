"""These helpers parse a row's JSON, and coerce its values: a number to text, or JSON text to a list.

Each raises `RowError` for a value that will not do. `place` names the value in that message.
"""

import json
import math
import re
from typing import Any, Self

from finetune.chat.messages import RowError
from finetune.data.limits import NESTING, VALUES
from finetune.errors import brief

_SURROGATE_ESCAPE = re.compile(r"\\u[dD][89a-fA-F]")
_STRINGS = re.compile(r'"(?:[^"\\]++|\\.)*+"?')
_TOO_DEEP = f"it is nested over {NESTING} levels deep. Flatten it."
WHOLE_TABLE = 'It seems to be a whole pandas table. Write it with to_json(orient="records", lines=True).'


class _Decimal(float):
    """A float that remembers how it was written, so that `1.50` can become the text `1.50`."""

    spelling: str

    def __new__(cls, spelling: str) -> Self:
        number = super().__new__(cls, spelling)
        number.spelling = spelling
        return number


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    merged = dict(pairs)
    if len(merged) < len(pairs) and (keys := [key for key, value in pairs if merged[key] != value]):
        raise RowError(f"the key {brief(keys[0])} is given twice, with different values. Keep one.")
    return merged


# pandas writes NaN for an absent value.
_DECODER = json.JSONDecoder(
    object_pairs_hook=_without_repeats,
    parse_float=_Decimal,
    parse_constant=lambda name: None if name == "NaN" else _Decimal(name),
)


def parse_json(text: str, line: int = 0) -> Any:
    """Parse JSON text within the limits on a row. `line` is where the text begins in its file, if that is known."""
    check_characters(text)
    if len(text) > VALUES and sum(map(_STRINGS.sub("", text).count, ",[{")) > VALUES:
        raise RowError(f"it holds over {VALUES:,} values. Split it. If it holds all the rows, save only that list.")
    try:
        value = _DECODER.decode(text)
    except RecursionError as error:
        raise RowError(_TOO_DEEP) from error
    except ValueError as error:
        raise RowError(json_mistake(text, line) or "it holds a number of thousands of digits. Quote it.") from error
    if text.count("[") + text.count("{") > NESTING:
        _check_depth(value)
    if _SURROGATE_ESCAPE.search(text):
        try:
            json.dumps(value, ensure_ascii=False).encode()
        except UnicodeEncodeError as error:
            half = brief(error.object[error.start])
            raise RowError(f"it holds {half}, which is half of an emoji (a lone surrogate). Remove it.") from error
    return value


def json_mistake(text: str, line: int, *, unless_cut: bool = False) -> str | None:
    """Describe the first syntax error in JSON text, or return None if there is none.

    With `unless_cut`, the text may be the start of something longer, so ending too early is no error.
    """
    try:
        json.loads(text)
    except json.JSONDecodeError as error:
        if unless_cut and (error.pos > len(text.rstrip()) - 8 or error.msg.startswith("Unterminated")):
            return None
        where = f"line {line + error.lineno - 1}, " if line > 0 and error.lineno > 1 else ""
        near = brief(text[max(error.pos - 25, 0) : error.pos + 25], 80)
        return (
            f"not valid JSON ({error.msg.removesuffix(' at')}, at {where}column {error.colno}) near {near}. "
            'Use double quotes, write \\" and \\n inside text, and remove comments, code fences and trailing commas.'
        )
    except (ValueError, RecursionError):
        pass
    return None


def _check_depth(value: Any) -> None:
    level = [value]
    for _ in range(NESTING + 1):
        level = [item for item in level if isinstance(item, dict | list)]
        if not level:
            return
        level = [inner for item in level for inner in (item.values() if isinstance(item, dict) else item)]
    raise RowError(_TOO_DEEP)


def check_characters(text: str) -> None:
    """Refuse text that holds undecodable bytes, which the readers leave in it as lone surrogates."""
    try:
        text.encode()
    except UnicodeEncodeError as error:
        near = text[max(error.start - 15, 0) : error.start + 15].encode(errors="replace").decode()
        raise RowError(
            f"it holds bytes that are not text, near {brief(near)}. Save the file as UTF-8, or name its encoding. "
            "For example, data.encoding=gb18030 finds the bad line in a damaged Chinese file, and data.encoding=cp1252 "
            "reads Western European text."
        ) from error


def is_absent(value: Any) -> bool:
    """Return whether a value counts as missing: null, NaN, blank text, or an empty list or object."""
    if isinstance(value, str):
        return not value or value.isspace()
    return value is None or value == [] or value == {} or (isinstance(value, float) and math.isnan(value))


def as_text(value: Any, place: str) -> str:
    """Return a value as text. A number becomes the text that was written, and a missing value is empty."""
    if isinstance(value, str):
        return value
    if is_absent(value):
        return ""
    if isinstance(value, int | float):
        return getattr(value, "spelling", json.dumps(value))
    if isinstance(value, bytes):
        check_characters(text := value.decode(errors="surrogateescape"))
        return text
    is_column = isinstance(value, dict) and all(key.isdecimal() for key in value)
    raise RowError(f"{place} is {brief(value)}. {WHOLE_TABLE if is_column else 'It should be text, in quotes.'}")


def as_structure(value: Any, place: str) -> Any:
    """Parse a list or an object that came as JSON text, as it must in a table's cell. Return others as they are."""
    if not isinstance(value, str):
        return value
    if re.match(r"\s*[\[{]+'", value):
        raise RowError(
            f"{place} is {brief(value)}, in Python's notation, as to_csv writes a list. "
            'Write it as JSON, or save the table with to_json(orient="records", lines=True).'
        )
    try:
        return parse_json(value)
    except RowError as error:
        raise RowError(f"{place}: {error}") from error


def as_list(value: Any, place: str) -> list[Any]:
    """Return a value as a list, parsing JSON text first. A single object counts as a list of one."""
    value = None if is_absent(value) else as_structure(value, place)
    if is_absent(value):
        return []
    if not isinstance(value, list | dict):
        raise RowError(f"{place} is {brief(value)}. It should be a list.")
    return value if isinstance(value, list) else [value]


def without_table_nulls(value: Any) -> Any:
    """Undo what a table does to objects of different shapes: drop the nulls, and turn `3.0` back into `3`."""
    if isinstance(value, dict):
        return {key: without_table_nulls(item) for key, item in value.items() if item is not None}
    if isinstance(value, list):
        return list(map(without_table_nulls, value))
    return int(value) if isinstance(value, float) and value.is_integer() else value


def as_json(value: Any, place: str) -> str:
    """Return a value as JSON text, with non-ASCII characters left as they are."""
    try:
        return json.dumps(value, ensure_ascii=False)
    except (TypeError, ValueError, RecursionError) as error:
        raise RowError(f"{place} is {brief(value)}, which JSON cannot hold. Write it as text.") from error
