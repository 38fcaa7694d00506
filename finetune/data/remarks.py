"""This module finds what is allowed in a row, but may not be what the user meant. Each remark becomes a note."""

import re
import unicodedata
from collections.abc import Iterator, Sequence
from functools import lru_cache
from itertools import pairwise

from finetune.chat.messages import Message
from finetune.chat.processor import Processor
from finetune.chat.tokenizer import Tokenizer
from finetune.data.formats import Row
from finetune.data.formats.image_places import TAGGED_PATH
from finetune.data.formats.unread import IMAGE_NAME

# Each alternative captures the tool's name in one way of writing a call: a named turn, Python, JSON, ReAct and tags.
_CALL = re.compile(
    r"^[ \t`]*([\w.-]+)[ \t:]*(?:\r?\n\s*)?(?:\{|```)"
    r"|^[ \t`\[]*([\w.-]+)\("
    r"""|["'](?:name|tool|tool_name|function|action)["']\s*:\s*["']([^"'\n]+)["']"""
    r"|^(?:Action|✿FUNCTION✿): *([\w.-]+)"
    r"|<(?:tool_call>\s*|function=|invoke name=\")([\w.-]+)",
    re.MULTILINE,
)
# A chat that was rendered for another model is no better than one rendered for this one.
_OTHER_CONTROL_TOKENS = r"<\|\w+\|>|<\uff5c\w+\uff5c>|\[gMASK\]|\[/?INST\]|<(?:start|end)_of_turn>"
# In a reply these are meant as they are, or have a remark of their own.
_REPLY_TAGS = re.compile(r"</?(?:think|answer|tool_call|arg_key|arg_value)>|<\|(?:begin|end)_of_box\|>")
_CONTROL_CHARACTER = re.compile(r"[\x00-\x08\x0b\x0c\x0e-\x1f\x7f]")


def remarks(row: Row, processor: Processor) -> Iterator[str]:
    """Yield a sentence for each doubtful thing in the row. A sentence has nothing of the row, so rows are counted."""
    messages = [*row.messages, *row.rejected]
    # One text is searched much faster than many, and a line break joins nothing into a tag or an accented letter.
    text = "\n".join([row.document, *(message.content for message in messages)])
    if processor.format and not processor.format.keeps_reasoning and any(each.reasoning for each in messages):
        yield "reasoning is left out, because thinking is off or the chat format has no place for it"
    special_tokens = processor.tokenizer.special_tokens
    replies = [message.content for message in messages if message.role == "assistant"]
    if "</think>" in special_tokens and any("</think>" in reply and "<think>" not in reply for reply in replies):
        yield "a reply has </think> but no <think>, so the text before it counts as reasoning"
    if "<tool_call>" in special_tokens and any("<tool_call>" in reply for reply in replies):
        yield 'a reply spells <tool_call>, which stays text (a call goes into "tool_calls")'
    elif _has_call_as_text(messages):
        yield (
            "a reply looks like a call to one of the row's tools, but is learnt as plain text "
            '(put the call into "tool_calls", or the tool\'s name into "metadata")'
        )
    pairs = pairwise(row.messages)
    if any(b.role == "observation" and a.role == "assistant" and not (a.calls or a.metadata) for a, b in pairs):
        yield "a tool's result follows a reply that is plain text, not a call in the model's format"
    if "<" in text or "[" in text:
        yield from _remarks_on_tags(row.document, messages, processor)
    if not unicodedata.is_normalized("NFC", text):
        yield "the text is not in Unicode's usual form (separate accents, say), and is kept so"
    if "\xa0" in text:
        yield "the text has no-break spaces, which are kept"
    if _CONTROL_CHARACTER.search(text):
        yield "the text has control characters (a NUL or a terminal's colour codes, say), which are kept"


def _remarks_on_tags(document: str, messages: Sequence[Message], processor: Processor) -> Iterator[str]:
    """Yield the remarks on text that spells a control token, or that has an image's name in tags."""
    texts = [document, *(_REPLY_TAGS.sub("", m.content) if m.role == "assistant" else m.content for m in messages)]
    if any(map(_control_tokens(processor.tokenizer).search, texts)):
        yield (
            "the text spells a control token, such as <|user|>, which stays text and is learnt as ordinary characters "
            '(if it is a chat that is already rendered, give its turns as "messages")'
        )
    if any(IMAGE_NAME.search(tag["path"].strip()) for text in texts for tag in TAGGED_PATH.finditer(text)):
        yield (
            "an image's name in tags, such as <img>, stays text, because there is no such file or it is not in a "
            "question or a tool's result (fix the path, or set data.image_folder)"
        )


@lru_cache(maxsize=4)
def _control_tokens(tokenizer: Tokenizer) -> re.Pattern[str]:
    """Return a pattern for the spellings of control tokens, but not for those that are words, such as `sop`."""
    own = [re.escape(spelling) for spelling in tokenizer.special_tokens if spelling.startswith(("<", "["))]
    return re.compile("|".join([_OTHER_CONTROL_TOKENS, *own]))


def _has_call_as_text(messages: Sequence[Message]) -> bool:
    """Return whether the text of a reply has the shape of a call to a tool that the conversation declares."""
    tools = [tool for message in messages for tool in message.tools]
    if not tools:
        return False
    names = {str(tool["function"]["name"]) if tool["type"] == "function" else tool["type"] for tool in tools}
    texts = (m.content.rpartition("</think>")[2] for m in messages if m.role == "assistant" and not m.metadata)
    return any(not names.isdisjoint(found.groups()) for text in texts for found in _CALL.finditer(text))
