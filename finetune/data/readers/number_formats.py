"""A workbook stores a number or a date apart from its *number format*, such as `0.0%`. This module applies that format.

Names of months and days are in English, and the decimal separator is a point.
"""

import calendar
import re
from datetime import date, datetime, time, timedelta
from decimal import ROUND_HALF_UP, Context, Decimal
from functools import lru_cache

_TOKEN = re.compile(r'"[^"]*"|[\\_*].|\[[^\]]*\]|general|am/pm|e[+-]0+|y+|m+|d+|h+|s+|a{3,4}|\.0+(?![0#?])|.', re.I)
_ELAPSED = re.compile(r"\[(h+|m+|s+)\]")
_DIGITS = ("0", "#", "?")
_ROUNDING = Context(prec=800, rounding=ROUND_HALF_UP)
_DAY_ZERO = datetime(1899, 12, 30)

Value = float | date | time | timedelta


class UnknownFormat(Exception):
    """Signals a number format that is not implemented, such as a fraction or a condition."""


def plain(value: Value) -> str:
    """Return a value without a format: a number to a spreadsheet's 15 digits, and a date as ISO 8601 writes it."""
    if isinstance(value, float):
        return format(Decimal(f"{value:.15g}"), "f")
    return str(value).removesuffix(" 00:00:00")


def formatted(value: Value, number_format: str) -> str:
    """Return a value as a cell with this format shows it, without the spaces that only align it."""
    sections = _sections(number_format)
    if not isinstance(value, int | float):
        return _date(value, sections[0]).strip()
    index = 1 if value < 0 and len(sections) > 1 else 2 if value == 0 and len(sections) > 2 else 0
    text = _number(abs(Decimal(plain(value))), sections[index]).strip()
    return f"-{text}" if value < 0 and not index and re.search("[1-9]", text) else text


@lru_cache(maxsize=256)
def _sections(number_format: str) -> list[list[str]]:
    """Return the tokens of the format's sections, which are for positive numbers, negative numbers and zero."""
    if len(number_format) > 255 or re.search(r"\[([<>=]|dbnum)", number_format, re.I):
        raise UnknownFormat
    sections: list[list[str]] = [[]]
    for token in _TOKEN.findall(number_format):
        if token == ";":
            sections.append([])
        else:
            sections[-1].append(token)
    return sections


def _literal(token: str) -> str:
    """Return what a token prints that stands for no part of the value. Colours, locales and padding print nothing."""
    if token.startswith("[$"):
        return token[2:-1].partition("-")[0]
    return {'"': token[1:-1], "\\": token[1:], "[": "", "_": "", "*": ""}.get(token[0], token)


def _number(number: Decimal, section: list[str]) -> str:
    tokens = [piece for token in section for piece in (token if token[0] == "." else [token])]
    if "/" in tokens and "?" in tokens:
        raise UnknownFormat
    places = [index for index, token in enumerate(tokens) if token in _DIGITS]
    if not places:
        return "".join(f"{number:f}" if token.lower() in ("general", "@") else _literal(token) for token in tokens)
    point = tokens.index(".") if "." in tokens else len(tokens)
    whole, decimals = [index for index in places if index < point], [index for index in places if index > point]
    commas = [index for index, token in enumerate(tokens) if token == "," and index > places[0]]
    # A comma between digits groups them, and each comma after them divides by a thousand.
    thousands = sum(index > places[-1] for index in commas)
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
    if {"e", "g", "b"} & {*codes} or (isinstance(value, timedelta) and value.days < 0):
        raise UnknownFormat
    decimals = max((len(code) - 1 for code in codes if code.startswith(".0")), default=0)
    moment += timedelta(seconds=0.5 / 10**decimals)
    units = [(index, code.lstrip("[")[0]) for index, code in enumerate(codes) if re.fullmatch(r"\[?[ymdhs]+\]?", code)]
    # `m` is the minute after an hour or before a second, and otherwise the month.
    minutes = {units[n + 1][0] for n in range(len(units) - 1) if units[n][1] == "h"}
    minutes |= {units[n - 1][0] for n in range(1, len(units)) if units[n][1] == "s"}
    hour = (moment.hour % 12 or 12) if "am/pm" in codes else moment.hour
    month, weekday = calendar.month_name[moment.month], calendar.day_name[moment.weekday()]
    chinese_day = "一二三四五六日"[moment.weekday()]
    words = {"mmm": month[:3], "mmmm": month, "mmmmm": month[0], "ddd": weekday[:3], "dddd": weekday}
    words |= {"aaa": chinese_day, "aaaa": f"星期{chinese_day}", "am/pm": "AM" if moment.hour < 12 else "PM"}

    def show(index: int, code: str) -> str:
        if code in words:
            return words[code]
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
