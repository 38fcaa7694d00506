"""Everything that one model needs to turn conversations into inputs, and its outputs into text."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from finetune.chat.images import ImageInput
from finetune.chat.messages import IGNORE_INDEX, UNLIMITED, ChatFormat, Message, PlacedImage, RowError, Tokens
from finetune.chat.tokenizer import Tokenizer
from finetune.errors import UserError

# Tokenizers take a hundred times their input in memory, so a long document goes through them in blocks.
_BLOCK = 1 << 19


@dataclass(frozen=True)
class Processor:
    tokenizer: Tokenizer
    format: ChatFormat | None
    """None for a base model, which takes only documents."""
    stop_ids: Sequence[int]
    images: ImageInput | None = None
    context: int | None = None
    """The most tokens that the model takes."""

    def encode(self, messages: Sequence[Message], limit: int = UNLIMITED) -> list[Tokens]:
        sequences = self._format_for(messages).encode(messages, limit)
        if any(message.images for message in messages):
            images = self.prompt(messages).images
            for tokens in sequences:
                # A sequence may end before the last images.
                tokens.images = [image._replace(at=at) for image, at in zip(images, self._places(tokens), strict=False)]
        return sequences

    def prompt(self, messages: Sequence[Message]) -> Tokens:
        tokens = self._format_for(messages).prompt(messages)
        if self.images and (paths := [image.path for message in messages for image in message.images]):
            if len(places := self._places(tokens)) != len(paths):
                raise RowError("the chat template does not give each image one image token. Check model.chat_template.")
            tokens.images = [PlacedImage(p, at, self.images.vectors(p)) for p, at in zip(paths, places, strict=True)]
        return tokens

    def document(self, text: str, limit: int) -> Iterator[Tokens]:
        """Plain text in pieces of at most `limit` tokens. Only the last one teaches the end of a text."""
        prefix = self.tokenizer.prefix
        if limit <= max(len(prefix), 1):
            raise UserError(f"data.max_length is {limit}, which leaves no room for text. Raise it.")
        endings = (self.tokenizer.special_tokens.get("<|endoftext|>"), self.tokenizer.eos, *self.stop_ids)
        end = next(token for token in endings if token is not None and token in self.stop_ids)
        ids = [token for block in _blocks(text) for token in self.tokenizer.encode(block)] + [end]
        # Nothing predicts a sequence's first token. Without a prefix, that is the last of the piece before.
        room = limit - (len(prefix) or 1)
        for start in range(0 if prefix else 1, len(ids), room):
            opening, body = prefix or ids[start - 1 : start], ids[start : start + room]
            yield Tokens([*opening, *body], [IGNORE_INDEX] * len(opening) + body)

    def _places(self, tokens: Tokens) -> list[int]:
        return [index for index, token in enumerate(tokens.input_ids) if self.images and token == self.images.token]

    def _format_for(self, messages: Sequence[Message]) -> ChatFormat:
        if not self.format:
            raise UserError(
                "The model has no chat template, so it takes only plain text. "
                "Use the chat model, or set model.chat_template to a Jinja file."
            )
        count = sum(len(message.images) for message in messages)
        if count and not self.images:
            raise RowError(
                "it has an image, but this model takes only text. Remove it, or use a vision model's built-in code."
            )
        if self.images and count > self.images.most:
            raise RowError(
                f"it has {count} images, but this model takes one in a conversation. Split the row, or use GLM-4.1V."
            )
        return self.format


def _blocks(text: str) -> Iterator[str]:
    """Cut before a space, where a token would begin anyway, or else after a line."""
    start = 0
    while len(text) - start > _BLOCK:
        earliest, latest = start + _BLOCK // 2, start + _BLOCK
        stop = max(text.rfind(" ", earliest, latest), 0) or text.rfind("\n", earliest, latest) + 1 or latest
        yield text[start:stop]
        start = stop
    yield text[start:]
