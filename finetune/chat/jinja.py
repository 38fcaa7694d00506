"""Rendering a model's Jinja chat template into text and control tokens, with users' text kept as text."""

import re
import secrets
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jinja2

from finetune.chat.calls import as_calls, as_named_turns
from finetune.chat.messages import Message, RowError
from finetune.chat.tokenizers import Piece, Tokenizer
from finetune.errors import UserError
from finetune.storage.text import read_json, read_text

# Put inside any control token's spelling in users' text while it passes through the template.
_BREAK = secrets.token_hex(8)
# In a reply these are structure: templates look for them there.
_REPLY_TAGS = re.compile(f"<{_BREAK}(?=/?(?:think|answer)>|\\|(?:begin|end)_of_box\\|>)")

Turn = dict[str, Any]
"""A message as templates take it."""


def find_template(folder: Path) -> str | None:
    if (folder / "chat_template.jinja").is_file():
        return read_text(folder / "chat_template.jinja")
    template = read_json(folder / "tokenizer_config.json", optional=True).get("chat_template")
    if isinstance(template, list):
        return next((entry["template"] for entry in template if entry["name"] == "default"), None)
    return template


class Template:
    def __init__(self, tokenizer: Tokenizer, source: str) -> None:
        from transformers.utils.chat_template_utils import render_jinja_template

        self._render_jinja = render_jinja_template
        self._tokenizer, self._source = tokenizer, source
        self.keeps_reasoning = "reasoning_content" in source
        self._takes_calls = "tool_calls" in source
        # GLM-4-9B's template reads tools from a message, and later ones from an argument.
        self._tools_on_message = bool(re.search(r"""\.tools\b|[\[(]['"]tools['"]""", source))
        spellings = "|".join(map(re.escape, sorted(tokenizer.controls, key=len, reverse=True))) or "(?!)"
        self._control = re.compile(f"({spellings})")

    def adapt(self, messages: Sequence[Message]) -> list[Message]:
        """With tool calls in the form that this template reads."""
        return as_calls(messages) if self._takes_calls else as_named_turns(messages, "json")

    def turn(self, message: Message) -> Turn:
        role = "tool" if self._takes_calls and message.role == "observation" else message.role
        content = self._protect(message.content)
        extras = {
            "metadata": message.metadata,
            "tools": list(message.tools),
            "tool_calls": [{"type": "function", "function": vars(call)} for call in message.calls],
            "reasoning_content": self.keeps_reasoning and message.reasoning,
        }
        # Templates print a null as "None", and test only whether a key is defined.
        turn = {key: self._protect(value) for key, value in extras.items() if value}
        return turn | {"role": role, "content": _REPLY_TAGS.sub("<", content) if role == "assistant" else content}

    def render(self, turns: list[Turn], *, generation_prompt: bool = False) -> str:
        tools = [] if self._tools_on_message else [tool for turn in turns for tool in turn.get("tools", ())]
        if tools:
            turns = [turn for turn in turns if turn["content"] or "tools" not in turn]
        try:
            rendered, _ = self._render_jinja(
                [turns],
                tools=tools or None,
                chat_template=self._source,
                add_generation_prompt=generation_prompt,
                **self._tokenizer.template_variables(),
            )
        except jinja2.TemplateSyntaxError as error:
            raise UserError(f"The chat template is not valid Jinja, at its line {error.lineno}: {error}") from error
        except (jinja2.TemplateError, TypeError, ValueError, LookupError, AttributeError, RecursionError) as error:
            raise RowError(f"the model's chat template rejects this conversation: {error}") from error
        return rendered[0]

    def pieces(self, turns: list[Turn], *, generation_prompt: bool = False) -> list[Piece]:
        # Splitting on a pattern with one group puts the control tokens at the odd places.
        parts = self._control.split(self.render(turns, generation_prompt=generation_prompt))
        controls = self._tokenizer.controls
        return [controls[part] if index % 2 else part.replace(_BREAK, "") for index, part in enumerate(parts) if part]

    def _protect(self, value: Any) -> Any:
        if isinstance(value, str):
            return self._control.sub(lambda found: found[0][0] + _BREAK + self._protect(found[0][1:]), value)
        if isinstance(value, dict):
            return {self._protect(key): self._protect(item) for key, item in value.items()}
        return [self._protect(item) for item in value] if isinstance(value, list | tuple) else value
