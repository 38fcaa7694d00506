"""Conversations through a model's own Jinja template, with labels that match what generation will do."""

import re
import secrets
from collections.abc import Collection, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import jinja2

from finetune.chat.messages import NO_LOSS, Message, RowError, Tokens
from finetune.chat.tokenizers import Piece, Tokenizer
from finetune.errors import UserError
from finetune.storage.text import read_json, read_text

# Put inside any control token's spelling in users' text while it passes through the template.
_BREAK = secrets.token_hex(8)


def find_template(folder: Path) -> str | None:
    if (folder / "chat_template.jinja").is_file():
        return read_text(folder / "chat_template.jinja")
    template = read_json(folder / "tokenizer_config.json", optional=True).get("chat_template")
    if isinstance(template, list):
        return next((entry["template"] for entry in template if entry["name"] == "default"), None)
    return template


class TemplateFormat:
    """A reply is everything after the generation prompt, up to and including the first stop token."""

    def __init__(
        self, tokenizer: Tokenizer, template: str, stop_ids: Collection[int], *, tools_on_message: bool
    ) -> None:
        if not stop_ids:
            raise UserError("The model names no stop token. Set eos_token_id in its generation_config.json.")
        self._tokenizer = tokenizer
        self._template = template
        self._stop_ids = stop_ids
        self._known_to_render: set[tuple[str, str]] = set()
        self._tools_on_message = tools_on_message
        spellings = "|".join(map(re.escape, sorted(tokenizer.controls, key=len, reverse=True))) or "(?!)"
        self._control = re.compile(f"({spellings})")
        self._control_start = re.compile(f"(?={spellings})(.)", re.DOTALL)

    def prompt(self, messages: Sequence[Message]) -> Tokens:
        tokens = Tokens()
        tokens.add(self._ids(messages, generation_prompt=True))
        return tokens

    def encode(self, messages: Sequence[Message]) -> list[Tokens]:
        self._check_nothing_is_dropped(messages)
        whole = self._ids(messages)
        turns = [index for index, message in enumerate(messages) if message.role == "assistant"]
        if turns[-1] == len(messages) - 1:
            shared = self._ending_in_reply(messages, whole)
            turns.pop()
        else:
            shared = Tokens(whole, [NO_LOSS] * len(whole))
        apart = []
        for index in turns:
            turn = self._ending_in_reply(messages[: index + 1])
            if not self._mark(turn, shared, goes_on=messages[index + 1].role == "assistant"):
                apart.append(turn)
        return [*apart, shared] if any(label != NO_LOSS for label in shared.labels) else apart

    def _check_nothing_is_dropped(self, messages: Sequence[Message]) -> None:
        """A template passes over the roles and keys that it does not know. Each pair of them is tried once."""
        for index, message in enumerate(messages):
            for key in ("content", "metadata", "tools"):
                if (value := getattr(message, key)) and (message.role, key) not in self._known_to_render:
                    changed: Any = {key: () if key == "tools" else f"{value}."}
                    other = [*messages[:index], replace(message, **changed), *messages[index + 1 :]]
                    if self._render(other, False) == self._render(messages, False):
                        raise RowError(
                            f'the chat template leaves out the "{key}" of message {index + 1} ({message.role}). '
                            "Remove it, or set model.chat_template to a template that renders it."
                        )
                    self._known_to_render.add((message.role, key))

    def _ending_in_reply(self, messages: Sequence[Message], ids: list[int] | None = None) -> Tokens:
        """A conversation that ends in an assistant turn, with that turn supervised."""
        ids = list(ids or self._ids(messages))
        prompt = self._ids(messages[:-1], generation_prompt=True)
        pairs = enumerate(zip(prompt, ids, strict=False))
        start = next((index for index, (a, b) in pairs if a != b), min(len(prompt), len(ids)))
        if start == len(ids):
            raise RowError("the model's chat template leaves a reply out. Check the order of the roles.")
        end = next((index + 1 for index in range(start, len(ids)) if ids[index] in self._stop_ids), None)
        if end is None:
            ids.append(self._closing_token(messages[-1]))
            end = len(ids)
        return Tokens(ids, [NO_LOSS] * start + ids[start:end] + [NO_LOSS] * (len(ids) - end))

    def _mark(self, turn: Tokens, shared: Tokens, *, goes_on: bool) -> bool:
        """Supervise an earlier turn inside the whole conversation, if the template left it there as it was."""
        supervised = [index for index, label in enumerate(turn.labels) if label != NO_LOSS]
        start, last = supervised[0], supervised[-1]
        # The role that follows decides which token ends the turn, and a second reply follows with no stop at all.
        endings = self._tokenizer.controls.values() if goes_on else self._stop_ids
        if (
            shared.input_ids[:last] != turn.input_ids[:last]
            or last >= len(shared.input_ids)
            or shared.input_ids[last] not in endings
        ):
            return False
        shared.labels[start : last + 1] = shared.input_ids[start : last + 1]
        return True

    def _closing_token(self, reply: Message) -> int:
        """GLM templates have no end-of-turn token: the model stops by opening the next speaker's turn."""
        next_role = self._tokenizer.controls.get("<|observation|>" if reply.metadata else "<|user|>")
        candidates = [next_role, self._tokenizer.eos, *self._stop_ids]
        return next(token for token in candidates if token is not None and token in self._stop_ids)

    def _ids(self, messages: Sequence[Message], *, generation_prompt: bool = False) -> list[int]:
        # Splitting on a pattern with one group puts the control tokens at the odd places.
        parts = self._control.split(self._render(messages, generation_prompt))
        pieces: list[Piece] = [
            self._tokenizer.controls[part] if index % 2 else part.replace(_BREAK, "")
            for index, part in enumerate(parts)
            if part
        ]
        return self._tokenizer.encode_pieces(pieces)

    def _render(self, messages: Sequence[Message], generation_prompt: bool) -> str:
        from transformers.utils.chat_template_utils import render_jinja_template

        turns = []
        for message in messages:
            # Templates print a null as "None", and test only whether a key is defined.
            extras = {"metadata": message.metadata, "tools": self._tools_on_message and list(message.tools)}
            turn = {"role": message.role, "content": message.content}
            turns.append(self._protect(turn | {key: value for key, value in extras.items() if value}))
        tools = [] if self._tools_on_message else [tool for message in messages for tool in message.tools]
        try:
            rendered, _ = render_jinja_template(
                [turns],
                tools=self._protect(tools) or None,
                chat_template=self._template,
                add_generation_prompt=generation_prompt,
                **self._tokenizer.template_variables(),
            )
        except jinja2.TemplateSyntaxError as error:
            raise UserError(f"The chat template is not valid Jinja, at its line {error.lineno}: {error}") from error
        except (jinja2.TemplateError, TypeError) as error:
            raise RowError(f"the model's chat template rejects this conversation: {error}") from error
        return rendered[0]

    def _protect(self, value: Any) -> Any:
        if isinstance(value, str):
            return self._control_start.sub(rf"\g<1>{_BREAK}", value)
        if isinstance(value, dict):
            return {self._protect(key): self._protect(item) for key, item in value.items()}
        return [self._protect(item) for item in value] if isinstance(value, list) else value
