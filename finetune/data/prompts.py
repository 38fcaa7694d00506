"""The rows of an objective that samples its own replies: a prompt, with all that a reward may want to know of it."""

import base64
import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from itertools import pairwise
from typing import Any

from finetune.chat.messages import Call, Message, RowError, Tokens
from finetune.chat.processor import Processor
from finetune.chat.replies import Answer
from finetune.chat.tool_calls import read_arguments
from finetune.data.formats import Row
from finetune.data.formats.columns import normalize_name
from finetune.data.formats.values import parse_json
from finetune.data.readers import Record


@dataclass(frozen=True)
class PromptRow:
    """A row as rewards see it."""

    prompt: str | list[dict[str, Any]]
    """As in TRL, this is a string if the row gave its prompt as plain text, and otherwise OpenAI-style messages."""
    reference: Answer | None = None
    """The row's final reply, if it has one. It is never trained on."""
    columns: Mapping[str, Any] = field(default_factory=dict)
    """The row's other columns, under their own names and with their JSON types."""
    tools: Sequence[dict[str, Any]] = ()
    """The tools that the prompt offers, in OpenAI's format."""
    place: str = ""
    """The row's file and line, for messages."""

    @classmethod
    def of(cls, row: Row, record: Record) -> "PromptRow":
        """Return what rewards get of a row, which was read from `record`."""
        asked, reply = split_reply(row.messages)
        is_text = row.has_text_prompt and sum(message.role != "system" for message in asked) == 1
        prompt = row.document or (asked[-1].content if is_text else list(map(_as_openai, asked)))
        columns = {
            name: value for name, value in _stored(record).items() if normalize_name(name) not in row.prompt_keys
        }
        tools = [tool for message in asked for tool in message.tools]
        return cls(prompt, Answer.of(reply) if reply else None, columns, tools)

    def to_json(self) -> str:
        """Return the text that the token cache stores."""
        return _dumps([self.prompt, self.reference and asdict(self.reference), self.columns, self.tools])

    @classmethod
    def from_json(cls, text: str, names: Iterable[str], place: str) -> "PromptRow":
        """Read what `to_json` wrote. Each of the column `names` that the row lacks becomes None, as in TRL."""
        prompt, reply, columns, tools = json.loads(text)
        reference = reply and Answer(**reply | {"tool_calls": [Call(**call) for call in reply["tool_calls"]]})
        return cls(prompt, reference, dict.fromkeys(names) | columns, tools, place)

    def digested(self) -> str:
        """Return all that a reward sees and the prompt's tokens do not show. Checkpoints store a hash of it."""
        columns = sorted((name, value) for name, value in self.columns.items() if value is not None)
        return _dumps([isinstance(self.prompt, str), self.reference and asdict(self.reference), columns])


def split_reply(messages: Sequence[Message]) -> tuple[Sequence[Message], Sequence[Message]]:
    """Return the messages before the assistant turns that end a conversation, and those turns."""
    end = len(messages)
    while end and messages[end - 1].role == "assistant":
        end -= 1
    return messages[:end], messages[end:]


def prompt_tokens(row: Row, processor: Processor) -> Tokens:
    """Return the tokens after which the model replies to a row. A document is continued as it is."""
    if row.document:
        return Tokens.masked([*processor.tokenizer.prefix, *processor.tokenizer.encode(row.document)])
    asked, _ = split_reply(row.messages)
    if not any(message.role == "user" for message in asked):
        raise RowError("it has no user turn, so nothing to reply to. Add the question, or remove the row.")
    return processor.prompt(asked)


def _stored(record: Record) -> Mapping[str, Any]:
    """Return a record's values as its file has them. A table's cell is text, or None if it is empty."""
    if record.stored is not None:
        return record.stored
    if isinstance(record.value, str):
        return row if isinstance(row := parse_json(record.value), dict) else {}
    return {name: cell or None for name, cell in record.value.items()}


def _dumps(value: Any) -> str:
    """Write JSON. It has no bytes, which a Parquet column may hold, so those become Base64."""
    return json.dumps(value, default=lambda odd: base64.b64encode(odd).decode() if isinstance(odd, bytes) else str(odd))


def _as_openai(message: Message) -> dict[str, Any]:
    """Write a message as TRL and OpenAI do. An image is a part of the content, with the path of its file."""
    content: Any = message.content
    calls = list(message.calls)
    if message.metadata and (arguments := read_arguments(content)) is not None:
        content, calls = "", [Call(message.metadata, arguments), *calls]
    if message.images:
        bounds = pairwise([0, *(image.offset for image in message.images), len(content)])
        texts = [[{"type": "text", "text": content[start:stop]}] if start < stop else [] for start, stop in bounds]
        content = texts[0]
        for image, text in zip(message.images, texts[1:], strict=True):
            content += [{"type": "image", "image": str(image.path)}, *text]
    extras = {
        "tool_calls": [{"type": "function", "function": asdict(call)} for call in calls],
        "reasoning_content": message.reasoning,
    }
    role = "tool" if message.role == "observation" else message.role
    return {"role": role, "content": content} | {key: value for key, value in extras.items() if value}
