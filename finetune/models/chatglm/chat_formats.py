"""The chat formats that the 2023-24 models define in Python code, not in a template."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import pairwise

from finetune.chat.messages import UNLIMITED, Message, RowError, Tokens
from finetune.chat.tokenizer import Tokenizer
from finetune.chat.tool_calls import as_named_turns

# What ChatGLM3 was trained to see ahead of its tools.
_TOOLS_PREAMBLE = "Answer the following questions as best as you can. You have access to the following tools:"


@dataclass(frozen=True)
class RoleFormat:
    """ChatGLM3 and GLM-4V: a role token opens each message, and the next role token ends it."""

    tokenizer: Tokenizer
    image_ids: Sequence[int] = ()
    names_calls: bool = False
    keeps_reasoning = teaches_thinking_off = False

    def encode(self, messages: Sequence[Message], limit: int = UNLIMITED) -> list[Tokens]:
        # No reply may learn to end in <|system|>, at which nothing stops. So a sequence ends with such a reply.
        ends = [end for end, (a, b) in enumerate(pairwise(messages), 1) if a.supervised and b.role == "system"]
        sequences = []
        for start, end in pairwise([0, *ends, len(messages)]):
            context = [replace(message, has_loss=False) for message in messages[:start]]
            sequences.append(self._closed([*context, *messages[start:end]]))
            if len(sequences[-1].input_ids) > limit:
                break
        return [tokens for tokens in sequences if tokens.supervised]

    def _closed(self, messages: Sequence[Message]) -> Tokens:
        tokens, last = self._render(messages), messages[-1]
        if last.role == "assistant":
            tokens.add([self._role("observation" if last.metadata or last.calls else "user")], supervised=last.has_loss)
        return tokens

    def prompt(self, messages: Sequence[Message]) -> Tokens:
        tokens = self._render(messages)
        tokens.add([self._role("assistant")])
        return tokens

    def _role(self, role: str) -> int:
        return self.tokenizer.special_token_id(f"<|{role}|>")

    def _render(self, messages: Sequence[Message]) -> Tokens:
        if not self.names_calls and any(message.tools or message.calls or message.metadata for message in messages):
            raise RowError("this model has no format for tools. Remove them, or describe them in the text.")
        tokens = Tokens()
        tokens.add(self.tokenizer.prefix)
        replying = False
        for message in as_named_turns(messages, "python"):
            tokens.add([self._role(message.role)], supervised=replying)
            replying = message.supervised
            # The header and the content are encoded in separate calls, as the model's own code does.
            tokens.add(self.tokenizer.encode(f"{message.metadata}\n"), supervised=replying)
            if message.images:
                tokens.add(self.image_ids)
            tokens.add(self.tokenizer.encode(self._content(message)), supervised=replying)
        return tokens

    def _content(self, message: Message) -> str:
        if message.images:
            # The image goes first, and the words on both sides of its place must not run together.
            before, after = message.content[: message.images[0].offset], message.content[message.images[0].offset :]
            return before + "\n" * bool(before[-1:].strip() and after[:1].strip()) + after
        if not message.tools:
            return message.content
        functions = [tool.get("function", tool) for tool in message.tools]
        return f"{message.content or _TOOLS_PREAMBLE}\n{json.dumps(functions, indent=4, ensure_ascii=False)}"


@dataclass(frozen=True)
class RoundsFormat:
    """ChatGLM2: earlier rounds are plain text with no stop token, so each reply is a sequence of its own."""

    tokenizer: Tokenizer
    stop: int
    question: str = "[Round {number}]\n\n问：{text}\n\n答："
    keeps_reasoning = names_calls = teaches_thinking_off = False

    def encode(self, messages: Sequence[Message], limit: int = UNLIMITED) -> list[Tokens]:
        if any(message.calls or message.metadata for message in messages):
            raise RowError("it calls a tool, and this model has no format for that. Use ChatGLM3 or a later model.")
        sequences = []
        for index, message in enumerate(messages):
            if message.supervised:
                tokens = self.prompt(messages[:index])
                tokens.add([*self.tokenizer.encode(message.content), self.stop], supervised=True)
                sequences.append(tokens)
                if len(tokens.input_ids) > limit:
                    break
        return sequences

    def prompt(self, messages: Sequence[Message]) -> Tokens:
        roles = [message.role for message in messages]
        if roles != ["user", "assistant"] * (len(roles) // 2) + ["user"] or any(m.tools for m in messages):
            raise RowError(
                "this model takes user and assistant turns in alternation, with no system turn and no tools, "
                f"but a reply follows: {', '.join(roles[-8:])}. Move any system text into the first user turn."
            )
        text = "".join(
            self.question.format(number=index // 2 + 1, text=message.content)
            if message.role == "user"
            else f"{message.content}\n\n"
            for index, message in enumerate(messages)
        )
        tokens = Tokens()
        tokens.add([*self.tokenizer.prefix, *self.tokenizer.encode(text)])
        return tokens
