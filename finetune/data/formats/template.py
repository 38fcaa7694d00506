"""This module builds a row's prompt, response and other fields from its columns, as `data.template` says."""

import re
from typing import Any

from finetune.chat.messages import RowError
from finetune.config.schema import ReadOptions
from finetune.config.template import columns_in, fill
from finetune.data.formats.columns import FILLED, describe_missing, normalize_name, template_for, usual_names
from finetune.data.formats.turns import image_list
from finetune.data.formats.values import as_json, as_text, is_absent

# Jinja writes a column so.
_DOUBLED = re.compile(r"\{\{ *([^{}]+?) *\}\}")


def fill_template(row: dict[str, Any], read_options: ReadOptions) -> tuple[dict[str, Any], ReadOptions] | None:
    """Return the row with a new column for each field of the template, and the options that read those columns.

    The row's keys must be normalized. Return None if the template does not apply to this row.
    """
    if not (template := template_for(row, read_options)):
        return None
    if problem := describe_missing(list(row), read_options, only_template=True):
        raise RowError(problem)
    used = {normalize_name(name) for name in columns_in(template)}
    used -= {*map(normalize_name, read_options.named_columns.values()), *usual_names("images")}
    filled = {name: value for name, value in row.items() if name not in used}
    columns = dict(read_options.columns)
    if not all(map(is_absent, row.values())):
        for field, text in template.items():
            filled[FILLED + field] = (_fill_images if field == "images" else _fill_field)(text, row)
    columns |= {field: FILLED + field for field in template}
    if columns_in(template.get("prompt")):
        # The template is the whole question, so a column that is called `context` is not appended to it.
        columns.setdefault("input", None)
    return filled, read_options.model_copy(update={"columns": columns})


def _fill_field(template: Any, row: dict[str, Any]) -> str:
    """Fill one field. It is empty if all its cells are, so that the words around them are not taught as an answer."""
    cells = {name: _cell_text(row[normalize_name(name)], name) for name in columns_in(template)}
    if not cells and (doubled := [name for name in _DOUBLED.findall(str(template)) if normalize_name(name) in row]):
        raise RowError(f"data.template has double braces, which name no column. Write {{{doubled[0]}}}.")
    return "" if cells and all(map(is_absent, cells.values())) else fill(template, cells.__getitem__)


def _fill_images(template: Any, row: dict[str, Any]) -> Any:
    """Fill a list of images item by item. A column on its own is taken as it is, because it may hold bytes."""
    if (items := image_list(template, "data.template")) != [template]:
        return [image for item in items for image in image_list(_fill_images(item, row), "the row")]
    if len(names := columns_in(template)) == 1 and template == f"{{{names[0]}}}":
        return row[normalize_name(names[0])]
    return _fill_field(template, row)


def _cell_text(value: Any, name: str) -> str:
    place = f'the column "{name}"'
    return as_json(value, place) if isinstance(value, list | dict) else as_text(value, place)


def as_taught(question: str, read_options: ReadOptions) -> str:
    """Put a typed question into the prompt's template, if that has exactly one column to take it."""
    template = read_options.template.get("prompt")
    return fill(template, lambda _name: question) if question.strip() and len(columns_in(template)) == 1 else question
