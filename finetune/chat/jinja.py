"""Rendering a model's Jinja chat template into text and control tokens, with users' text kept as text."""

import re
import secrets
from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise
from pathlib import Path
from typing import Any

import jinja2

from finetune.chat.messages import Message, RowError
from finetune.chat.tokenizer import Piece, Tokenizer
from finetune.chat.tool_calls import as_calls, as_named_turns
from finetune.config.schema import Thinking
from finetune.errors import UserError
from finetune.storage.text import read_json, read_text

# Put inside any control token's spelling in users' text while it passes through the template.
_BREAK = secrets.token_hex(8)
# In a reply these are structure: templates look for them there.
_REPLY_TAGS = re.compile(f"<{_BREAK}(?=/?(?:think|answer)>)")
_BOX_TAGS = re.compile(rf"<{_BREAK}(?=\|(?:begin|end)_of_box\|>)")
# At the end of a question, this is how GLM-4.5 is told not to think.
_NO_THINK = re.compile(rf"/{_BREAK}nothink\Z")

Turn = dict[str, Any]
"""A message as templates take it."""


def find_template(folder: Path, override: Path | None) -> str | None:
    if override:
        return read_text(override)
    if (folder / "chat_template.jinja").is_file():
        return read_text(folder / "chat_template.jinja")
    template = read_json(folder / "tokenizer_config.json", optional=True).get("chat_template")
    template = template or read_json(folder / "chat_template.json", optional=True).get("chat_template")
    if isinstance(template, list):
        return next((entry["template"] for entry in template if entry["name"] == "default"), None)
    return template


class Template:
    def __init__(self, tokenizer: Tokenizer, source: str, thinking: Thinking) -> None:
        from transformers.utils.chat_template_utils import render_jinja_template

        self._render_jinja = render_jinja_template
        self._tokenizer, self._source = tokenizer, source
        self.has_switch = "enable_thinking" in source
        # GLM-4.1V's template knows nothing of reasoning. The model writes it into the reply, in tags.
        self._answers_in_tags = "<answer>" in tokenizer.special_tokens and "reasoning_content" not in source
        self._never_thinks = thinking is False
        self.keeps_reasoning = bool(thinking) and ("reasoning_content" in source or self._answers_in_tags)
        self._takes_calls = "tool_calls" in source
        self.names_calls = "metadata" in source and not self._takes_calls
        # GLM-4-9B's template reads tools from a message, and later ones from an argument.
        self._tools_on_message = bool(re.search(r"""\.tools\b|[\[(]['"]tools['"]""", source))
        spellings = "|".join(map(re.escape, sorted(tokenizer.special_tokens, key=len, reverse=True))) or "(?!)"
        self._control = re.compile(f"({spellings})")

    def adapt(self, messages: Sequence[Message]) -> list[Message]:
        """With reasoning and tool calls in the form that this template reads."""
        messages = [self._with_reasoning(each) if each.role == "assistant" else each for each in messages]
        return as_calls(messages) if self._takes_calls else as_named_turns(messages, "json")

    def _with_reasoning(self, reply: Message) -> Message:
        splits = "</think>" in self._source
        if splits and reply.content.count("</think>") > 1 and not reply.reasoning:
            raise RowError("a reply has </think> twice, and the template would lose the text between. Remove one.")
        if (
            self._never_thinks
            and (splits or reply.content.lstrip().startswith("<think>"))
            and "</think>" in reply.content
        ):
            return replace(reply, content=reply.content.rpartition("</think>")[2].lstrip("\n"), reasoning="")
        if not reply.reasoning:
            return reply
        if not self.keeps_reasoning:
            return replace(reply, reasoning="")
        if self._answers_in_tags:
            answer = reply.content if "<answer>" in reply.content else f"<answer>{reply.content}</answer>"
            return replace(reply, content=f"<think>{reply.reasoning}</think>{answer}", reasoning="")
        return reply

    def turn(self, message: Message) -> Turn:
        role = "tool" if self._takes_calls and message.role == "observation" else message.role
        content = self._protect(message.content)
        extras = {
            "metadata": message.metadata,
            "tools": list(message.tools),
            "tool_calls": [{"type": "function", "function": vars(call)} for call in message.calls],
            "reasoning_content": message.reasoning,
        }
        # Templates print a null as "None", and test only whether a key is defined.
        turn = {key: self._protect(value) for key, value in extras.items() if value}
        if "reasoning_content" in turn:
            turn["reasoning_content"] = _BOX_TAGS.sub("<", turn["reasoning_content"])
        if role == "assistant":
            content = _BOX_TAGS.sub("<", _REPLY_TAGS.sub("<", content))
        elif role == "user":
            content = _NO_THINK.sub("/nothink", content)
        return turn | {"role": role, "content": self._parts(message) if message.images else content}

    def _parts(self, message: Message) -> list[dict[str, str]]:
        parts = []
        for start, stop in pairwise([0, *(image.offset for image in message.images), len(message.content)]):
            text = _NO_THINK.sub("/nothink", self._protect(message.content[start:stop]))
            parts += [{"type": "text", "text": text}] * bool(text) + [{"type": "image"}]
        return parts[:-1]

    def render(self, turns: list[Turn], *, thinks: bool = True, generation_prompt: bool = False) -> str:
        tools = [] if self._tools_on_message else [tool for turn in turns for tool in turn.get("tools", ())]
        if tools:
            turns = [turn for turn in turns if turn["content"] or "tools" not in turn]
        try:
            rendered, _ = self._render_jinja(
                [turns],
                tools=tools or None,
                chat_template=self._source,
                add_generation_prompt=generation_prompt,
                # Thinking is on by default, and a server that leaves it on passes nothing.
                **self._tokenizer.template_variables() | ({} if thinks else {"enable_thinking": False}),
            )
        except jinja2.TemplateSyntaxError as error:
            raise UserError(f"The chat template is not valid Jinja, at its line {error.lineno}: {error}") from error
        except (jinja2.TemplateError, TypeError, ValueError, LookupError, AttributeError, RecursionError) as error:
            raise RowError(f"the model's chat template rejects this conversation: {error}") from error
        return rendered[0]

    def pieces(self, rendered: str) -> list[Piece]:
        # Splitting on a pattern with one group puts the control tokens at the odd places.
        parts = self._control.split(rendered)
        special_tokens = self._tokenizer.special_tokens
        return [
            special_tokens[part] if index % 2 else part.replace(_BREAK, "") for index, part in enumerate(parts) if part
        ]

    def _protect(self, value: Any) -> Any:
        if isinstance(value, str):
            return self._control.sub(lambda found: found[0][0] + _BREAK + self._protect(found[0][1:]), value)
        if isinstance(value, dict):
            return {self._protect(key): self._protect(item) for key, item in value.items()}
        return [self._protect(item) for item in value] if isinstance(value, list | tuple) else value
