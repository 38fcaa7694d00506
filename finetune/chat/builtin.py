"""The chat formats that the 2023-24 models define in Python code, not in a template."""

import json
from collections.abc import Sequence
from dataclasses import dataclass

from finetune.chat.messages import Message, RowError, Tokens
from finetune.chat.tokenizers import Tokenizer


@dataclass(frozen=True)
class RoleFormat:
    """ChatGLM3 and GLM-4V: a role token opens each message, and the next role token ends it."""

    tokenizer: Tokenizer
    prefix: Sequence[int]
    image_ids: Sequence[int] = ()
    takes_tools: bool = False

    def encode(self, messages: Sequence[Message]) -> list[Tokens]:
        tokens = self._render(messages)
        if messages[-1].role == "assistant":
            tokens.add([self._role("observation" if messages[-1].metadata else "user")], supervised=True)
        return [tokens]

    def prompt(self, messages: Sequence[Message]) -> Tokens:
        tokens = self._render(messages)
        tokens.add([self._role("assistant")])
        return tokens

    def _role(self, role: str) -> int:
        return self.tokenizer.control(f"<|{role}|>")

    def _render(self, messages: Sequence[Message]) -> Tokens:
        tokens = Tokens()
        tokens.add(self.prefix)
        replying = False
        for message in messages:
            tokens.add([self._role(message.role)], supervised=replying)
            replying = message.role == "assistant"
            # The header and the content are encoded in separate calls, as the model's own code does.
            tokens.add(self.tokenizer.encode(f"{message.metadata}\n"), supervised=replying)
            if message.image:
                tokens.image, tokens.image_at = message.image, len(tokens.input_ids)
                tokens.add(self.image_ids)
            tokens.add(self.tokenizer.encode(self._content(message)), supervised=replying)
        return tokens

    def _content(self, message: Message) -> str:
        if not message.tools:
            return message.content
        if not self.takes_tools:
            raise RowError('this model has no format for tools. Remove "tools", or describe them in the text.')
        return f"{message.content}\n{json.dumps(list(message.tools), indent=4, ensure_ascii=False)}"


@dataclass(frozen=True)
class RoundsFormat:
    """ChatGLM2: earlier rounds are plain text with no stop token, so each reply is a sequence of its own."""

    tokenizer: Tokenizer
    prefix: Sequence[int]
    stop: int
    question: str = "[Round {number}]\n\n问：{text}\n\n答："

    def encode(self, messages: Sequence[Message]) -> list[Tokens]:
        sequences = []
        for index, message in enumerate(messages):
            if message.role == "assistant":
                tokens = self.prompt(messages[:index])
                tokens.add([*self.tokenizer.encode(message.content), self.stop], supervised=True)
                sequences.append(tokens)
        return sequences

    def prompt(self, messages: Sequence[Message]) -> Tokens:
        roles = [message.role for message in messages]
        if roles != ["user", "assistant"] * (len(roles) // 2) + ["user"] or any(m.tools for m in messages):
            raise RowError(
                "this model takes user and assistant turns in alternation, with no system turn and no tools, "
                f"but a reply follows: {', '.join(roles)}. Move any system text into the first user turn."
            )
        text = "".join(
            self.question.format(number=index // 2 + 1, text=message.content)
            if message.role == "user"
            else f"{message.content}\n\n"
            for index, message in enumerate(messages)
        )
        tokens = Tokens()
        tokens.add([*self.prefix, *self.tokenizer.encode(text)])
        return tokens
