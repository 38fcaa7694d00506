"""A workbook stores a number or a date apart from its *number format*, such as `0.0%`. This module applies that format.

Names of months and days are in English unless the format asks for Chinese, and the decimal separator is a point.
"""

import calendar
import re
from datetime import date, datetime, time, timedelta
from decimal import ROUND_HALF_UP, Context, Decimal
from functools import lru_cache
from operator import eq, ge, gt, le, lt, ne

_GENERAL = ("general", "g/通用格式", "g/標準", "g/표준")
_TOKEN = re.compile(
    rf'"[^"]*"|[\\_*].|\[[^\]]*\]|{"|".join(_GENERAL)}|am/pm|a/p|上午/下午|e[+-][0#]+|y+|m+|d+|h+|s+|a{{3,4}}|\.0+(?![0#?])|.',
    re.IGNORECASE | re.DOTALL,
)
_ELAPSED = re.compile(r"\[(h+|m+|s+)\]")
_DATE_PART = re.compile(r"y+|m+|d+|h+|s+|a{3,4}|\[[hms]+\]|e|g|b", re.IGNORECASE)
_CONDITION = re.compile(r"\[(<=|>=|<>|<|>|=) *(-?\d*\.?\d+)\]")
_COMPARISONS = {"<=": le, ">=": ge, "<>": ne, "<": lt, ">": gt, "=": eq}
# A locale is a language tag, or hexadecimal digits: two for numerals, two for the calendar, four for the language.
_LOCALE = re.compile(r"\[\$[^-]*-(.+)\]")
_ENGLISH = re.compile(r"en(-.*)?|[\da-f]*09|f[48]00|x-sys(date|time)")
_CHINESE = re.compile(r"zh(-.*)?|[\da-f]*04")
_OTHER_SYSTEM = re.compile(r"\[(dbnum|natnum|~|\$[^-\]]*-([^\]]*,|(?!0*(10)?[01][\da-f]{4}\])[\da-f]{5,8}\]))", re.I)
_DIGITS = ("0", "#", "?")
_ROUNDING = Context(prec=800, rounding=ROUND_HALF_UP)
_DAY_ZERO = datetime(1899, 12, 30)

Value = float | date | time | timedelta


class UnknownFormat(Exception):
    """Signals a number format that is not implemented, such as a fraction or another calendar."""


def plain(value: Value) -> str:
    """Return a value without a format: a number to a spreadsheet's 15 digits, and a date as ISO 8601 writes it."""
    if isinstance(value, float):
        return format(Decimal(f"{value:.15g}"), "f")
    return str(value).removesuffix(" 00:00:00")


def formatted(value: Value | str, number_format: str) -> str:
    """Return a value as a cell with this format shows it, without the spaces that only align it."""
    sections, for_text = _sections(number_format)
    if isinstance(value, str):
        return value if for_text is None else "".join(value if each == "@" else _literal(each) for each in for_text)
    if len(number_format) > 255 or _OTHER_SYSTEM.search(number_format):
        raise UnknownFormat
    if not isinstance(value, int | float):
        return _date(value, sections[0]).strip()
    section, has_sign = _section_for(value, sections)
    number = abs(Decimal(plain(value)))
    text = _number(number, section).strip()
    # A number that is rounded to zero has no sign.
    is_negative = value < 0 and has_sign and text != _number(Decimal(0), section).strip()
    return f"-{text}" if is_negative else text


def is_date_format(number_format: str) -> bool:
    """Return whether a format shows a positive number as a date or a time."""
    tokens = _sections(number_format)[0][0]
    return any(map(_DATE_PART.fullmatch, tokens)) and not any(token in _DIGITS for token in tokens)


@lru_cache(maxsize=256)
def _sections(number_format: str) -> tuple[list[list[str]], list[str] | None]:
    """Return the tokens of the format's sections for numbers, and those of its section for text, if it has one."""
    sections: list[list[str]] = [[]]
    for token in _TOKEN.findall(number_format or "General"):
        if token == ";":
            sections.append([])
        else:
            sections[-1].append("@" if token.lower() in _GENERAL and len(sections) == 4 else token)
    for_text = sections.pop() if len(sections) == 4 or "@" in sections[-1] else None
    return sections or [["General"]], for_text


def _section_for(value: float, sections: list[list[str]]) -> tuple[list[str], bool]:
    """Return the section that shows a number, and whether a minus is put before it.

    Without conditions, the sections are for positive numbers, negative numbers and zero.
    """
    conditions = [next(filter(None, map(_CONDITION.fullmatch, section)), None) for section in sections]
    if not any(conditions):
        index = 1 if value < 0 and len(sections) > 1 else 2 if value == 0 and len(sections) > 2 else 0
        return sections[index], not index
    # Spreadsheets disagree on the sign under a condition, and on what a section without one is for, unless it is last.
    if value >= 0 and all(conditions[:-1]):
        for section, condition in zip(sections, conditions, strict=True):
            if not condition or _COMPARISONS[condition[1]](value, float(condition[2])):
                return section, False
    raise UnknownFormat


def _literal(token: str) -> str:
    """Return what a token prints that stands for no part of the value. Colours, locales and padding print nothing."""
    if token.startswith("[$"):
        return token[2:-1].partition("-")[0]
    return {'"': token[1:-1], "\\": token[1:], "[": "", "_": "", "*": ""}.get(token[0], token)


def _number(number: Decimal, section: list[str]) -> str:
    tokens = [piece for token in section for piece in (token if token[0] == "." else [token])]
    places = [index for index, token in enumerate(tokens) if token in _DIGITS]
    if places and "/" in tokens[places[0] :] and re.search(r"/ *[\d#?]", "".join(tokens)):
        raise UnknownFormat
    if not places:
        return "".join(f"{number:f}" if token.lower() in _GENERAL else _literal(token) for token in tokens)
    point = tokens.index(".") if "." in tokens else len(tokens)
    whole, decimals = [index for index in places if index < point], [index for index in places if index > point]
    commas = [index for index, token in enumerate(tokens) if token == "," and index > places[0]]
    commas = [index for index in commas if tokens[index - 1] in (*_DIGITS, ",")]
    # A comma between digits groups them, and each comma after them, or before the point, divides by a thousand.
    thousands = sum(index > places[-1] or max(whole, default=point) < index < point for index in commas)
    number = number.scaleb(2 * tokens.count("%") - 3 * thousands)
    shown = ["" if index in commas else _literal(token) for index, token in enumerate(tokens)]
    for index, token in enumerate(tokens):
        if token[:2].lower() in ("e+", "e-"):
            if len(whole) != 1:
                raise UnknownFormat
            power = Context(len(decimals) + 1, ROUND_HALF_UP).plus(number).adjusted() if number else 0
            sign = "-" if power < 0 else token[1].strip("-")
            number, shown[index] = number.scaleb(-power), f"{token[0]}{sign}{abs(power):0{len(token) - 2}}"
    before, _, after = f"{_ROUNDING.quantize(number, Decimal(1).scaleb(-len(decimals))):f}".partition(".")
    before = before.lstrip("0").zfill(sum(tokens[index] == "0" for index in whole))
    after = after.rstrip("0").ljust(sum(tokens[index] == "0" for index in decimals), "0")
    digits = [digit + "," * (len(commas) > thousands and n > 0 and n % 3 == 0) for n, digit in enumerate(before[::-1])]
    for position, index in enumerate(reversed(whole)):
        # The first placeholder takes all the digits that are left.
        shown[index] = "".join(reversed(digits[position : None if index == whole[0] else position + 1]))
    for position, index in enumerate(decimals):
        shown[index] = after[position : position + 1]
    if not whole:
        shown[point] = f"{before}."
    return "".join(shown)


def _date(value: date | time | timedelta, tokens: list[str]) -> str:
    if isinstance(value, timedelta):
        moment = _DAY_ZERO + value
    elif isinstance(value, time):
        moment = datetime.combine(_DAY_ZERO, value)
    else:
        moment = value if isinstance(value, datetime) else datetime.combine(value, time())
    codes = [token.lower() for token in tokens]
    if not any(map(_DATE_PART.fullmatch, codes)):
        return plain(value)
    if {"e", "g", "b"} & {*codes} or (isinstance(value, timedelta) and value.days < 0):
        raise UnknownFormat
    decimals = max((len(code) - 1 for code in codes if code.startswith(".0")), default=0)
    moment += timedelta(seconds=0.5 / 10**decimals)
    units = [(index, code.lstrip("[")[0]) for index, code in enumerate(codes) if re.fullmatch(r"\[?[ymdhs]+\]?", code)]
    # `m` is the minute after an hour or before a second, and otherwise the month.
    minutes = {units[n + 1][0] for n in range(len(units) - 1) if units[n][1] == "h"}
    minutes |= {units[n - 1][0] for n in range(1, len(units)) if units[n][1] == "s"}
    hour = (moment.hour % 12 or 12) if {"am/pm", "a/p", "上午/下午"} & {*codes} else moment.hour
    words = _words(moment, codes)

    def show(index: int, code: str) -> str:
        if code in words:
            return words[code]
        if code == "a/p":
            return tokens[index][0 if moment.hour < 12 else 2]
        if _ELAPSED.fullmatch(code):
            count = (moment - _DAY_ZERO) // timedelta(seconds={"h": 3600, "m": 60, "s": 1}[code[1]])
            return str(count).zfill(len(code) - 2)
        if code.startswith(".0"):
            return f".{moment.microsecond:06}"[: len(code)]
        if code[0] == "y":
            return f"{moment.year:04}"[0 if len(code) > 2 else 2 :]
        numbers = {"m": moment.minute if index in minutes else moment.month, "d": moment.day, "h": hour}
        number = (numbers | {"s": moment.second}).get(code[0])
        return _literal(tokens[index]) if number is None else str(number).zfill(len(code))

    return "".join(show(index, code) for index, code in enumerate(codes))


def _words(moment: datetime, codes: list[str]) -> dict[str, str]:
    """Return what the codes for names print, in the language that the format asks for."""
    locale = next((found[1] for found in map(_LOCALE.fullmatch, codes) if found), "en")
    month, weekday = calendar.month_name[moment.month], calendar.day_name[moment.weekday()]
    day, is_morning = "一二三四五六日"[moment.weekday()], moment.hour < 12
    chinese = {"aaa": day, "aaaa": f"星期{day}", "上午/下午": "上午" if is_morning else "下午"}
    english = {"mmm": month[:3], "mmmm": month, "mmmmm": month[0], "ddd": weekday[:3], "dddd": weekday}
    english["am/pm"] = "AM" if is_morning else "PM"
    if _ENGLISH.fullmatch(locale):
        return english | chinese
    words = chinese | {"dddd": chinese["aaaa"], "am/pm": chinese["上午/下午"]} if _CHINESE.fullmatch(locale) else {}
    if any(code not in words and (code in english or code in chinese) for code in codes):
        raise UnknownFormat
    return words
