"""Telling a text file's encoding from its bytes."""

import codecs
import re
from typing import IO

_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
    (codecs.BOM_UTF8, "utf-8-sig"),
)
_BLOCK = 1 << 20
_SAMPLE = 1 << 16
_NOT_ASCII = re.compile(r"[^\x00-\x7f]")
_HANZI = re.compile("[\u4e00-\u9fff]")
_ARCHAIC = re.compile("[\u03d8-\u03f3\u0460-\u0489]")
_KANA = re.compile("[\u3041-\u30fa]")
_SPACED_HANZI = re.compile("[\u4e00-\u9fff] [\u4e00-\u9fff]")
_LEAST_COMMON_SHARE = 0.7


def detect_encoding(file: IO[bytes]) -> str:
    """Go by the byte-order mark; without one, try UTF-16, UTF-8 and GB18030 (Chinese Windows' default).

    A file that is none of them passes for damaged UTF-8, whose reader names the lines.
    """
    block = file.read(_BLOCK)
    if marked := next((encoding for mark, encoding in _MARKS if block.startswith(mark)), None):
        return marked
    if wide := _utf16(block[:_SAMPLE]):
        return wide
    while block and block.isascii():
        block = file.read(_BLOCK)
    start = _NOT_ASCII.search(block.decode("latin-1"))
    sample = (block[start.start() :] + file.read(_SAMPLE))[:_SAMPLE] if start else b""
    text = codecs.getincrementaldecoder("utf-8")("replace").decode(sample, final=len(sample) < _SAMPLE)
    return "utf-8" if _is_utf8(text) or not _is_chinese(sample) else "gb18030"


def _is_utf8(text: str) -> bool:
    """About one in six pairs of GB18030 bytes happens to be valid UTF-8, mostly as Greek, Cyrillic or Hebrew."""
    characters = _NOT_ASCII.findall(text)
    doubtful = text.count("\ufffd") + len(_ARCHAIC.findall(text))
    convincing = sum(not "\u0180" <= character < "\u0800" and character != "\ufffd" for character in characters)
    return doubtful <= max(convincing, len(characters) / 10)


def _utf16(head: bytes) -> str | None:
    """Its spaces, digits and line ends have a zero byte, always on the same side."""
    even, odd = head[::2].count(0), head[1::2].count(0)
    for encoding, zeros, others in (("utf-16-le", odd, even), ("utf-16-be", even, odd)):
        # A stray NUL in another encoding leaves line ends that do not pair up.
        line_ends = head.decode(encoding, "replace").count("\n")
        if zeros > others and (zeros > len(head) / 8 or 0 < head.count(b"\n") <= 4 * line_ends):
            return encoding
    return None


def _is_chinese(sample: bytes) -> bool:
    """Most two-byte encodings also decode as GB18030, but to rare characters."""
    text = codecs.getincrementaldecoder("gb18030")("replace").decode(sample, final=len(sample) < _SAMPLE)
    characters = _NOT_ASCII.findall(text)
    # Korean's EUC-KR lands on common ones, but only on the first 60% of them, and with spaces between its words.
    leads = [character.encode("gb18030")[0] for character in _HANZI.findall(text)]
    if leads and max(leads) <= 0xC8 and (len(leads) > 20 or _SPACED_HANZI.search(text)):
        return False
    # So do the kana of Japanese's EUC-JP, while its kanji turn into other characters.
    if 3 * len(_KANA.findall(text)) > len(characters):
        return False
    return sum(map(_is_common, characters)) >= _LEAST_COMMON_SHARE * len(characters)


def _is_common(character: str) -> bool:
    """A symbol, or on the first level of GB 2312 or of Big5. Other encodings hardly ever form four-byte codes."""
    code = character.encode("gb18030")
    if len(code) == 4:
        return character != "\ufffd"
    is_first_level = code[1] >= 0xA1 and (0xA1 <= code[0] <= 0xA9 or 0xB0 <= code[0] <= 0xD7)
    return is_first_level or b"\xa4\x40" <= character.encode("big5", "ignore") <= b"\xc6\x7e"
