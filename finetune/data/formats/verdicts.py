"""This module reads the label that says whether a row's last reply is desirable, which KTO learns from."""

from typing import Any

from finetune.chat.messages import RowError
from finetune.config.schema import ReadOptions
from finetune.config.template import columns_in
from finetune.data.formats.columns import normalize_name
from finetune.data.formats.unread import VERDICTS
from finetune.data.formats.values import is_absent
from finetune.errors import brief

# A spreadsheet saves TRUE and FALSE in its user's language.
_SPELLINGS = (
    *(("true", "false"), ("t", "f"), ("yes", "no"), ("y", "n"), ("good", "bad"), ("desirable", "undesirable")),
    *(("chosen", "rejected"), ("thumbs_up", "thumbs_down"), ("👍", "👎"), ("是", "否"), ("真", "假")),
    *(("wahr", "falsch"), ("vrai", "faux"), ("verdadero", "falso")),
)
_WORDS = {word: word == good for good, bad in _SPELLINGS for word in (good, bad)}
_NUMBERS = {1.0: True, 0.0: False, -1.0: False}


def label_keys(row: dict[str, Any], read_options: ReadOptions) -> list[str]:
    """Return the columns of a row that are its label. The row's keys must be normalized."""
    named = read_options.columns.get("label", "")
    if named is None:
        return []
    if normalize_name(named) in row and named:
        return [normalize_name(named)]
    taken = {*map(normalize_name, (*read_options.named_columns.values(), *columns_in(read_options.template)))}
    return [name for name in (*VERDICTS, "标签") if name in row and name not in taken]


def read_label(labels: dict[str, Any], unused: list[str]) -> bool:
    """Return whether the reply is desirable. `labels` has the row's label columns, and `unused` its unread keys."""
    verdicts = {}
    for name, value in labels.items():
        if is_absent(value):
            continue
        if (verdict := as_verdict(value)) is None:
            raise RowError(
                f"its label {brief(name)} is {brief(value)}, which says neither that the reply is desirable nor that "
                "it is not. Write true or false, or name another column with data.columns.label."
            )
        verdicts[name] = verdict
    if not verdicts:
        elsewhere = f" If it is in one of {brief(unused, 100)}, set data.columns.label." if unused else ""
        raise RowError(f'it has no label, which KTO needs. Give it "label": true or "label": false.{elsewhere}')
    if len({*verdicts.values()}) > 1:
        raise RowError(f"its labels {brief(list(verdicts))} disagree. Set data.columns.label to one of them.")
    return all(verdicts.values())


def as_verdict(value: Any) -> bool | None:
    """Return what a label says, or None if it is no kind of true or false. A rating such as 0.5 or 4 is none."""
    # ms-swift also takes a list of one label.
    text = str(value[0] if isinstance(value, list) and len(value) == 1 else value).strip().strip("[]")
    if (word := normalize_name(text)) in _WORDS:
        return _WORDS[word]
    try:
        return _NUMBERS.get(float(text.replace(",", ".").replace("\u2212", "-")))
    except ValueError:
        return None
