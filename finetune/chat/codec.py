"""Everything that one model needs to turn conversations into inputs, and its outputs into text."""

from collections.abc import Sequence
from dataclasses import dataclass

from finetune.chat.images import ImageInput
from finetune.chat.messages import ChatFormat, Message, RowError, Tokens
from finetune.chat.tokenizers import Tokenizer


@dataclass(frozen=True)
class ChatCodec:
    tokenizer: Tokenizer
    format: ChatFormat
    stop_ids: Sequence[int]
    images: ImageInput | None = None

    def encode(self, messages: Sequence[Message]) -> list[Tokens]:
        self._check_images(messages)
        return self.format.encode(messages)

    def prompt(self, messages: Sequence[Message]) -> Tokens:
        self._check_images(messages)
        return self.format.prompt(messages)

    def length(self, tokens: Tokens) -> int:
        """The length that the decoder sees, an image's vectors included."""
        return len(tokens.input_ids) + (self.images.added_tokens if self.images and tokens.image else 0)

    def _check_images(self, messages: Sequence[Message]) -> None:
        count = sum(message.image is not None for message in messages)
        if count and not self.images:
            raise RowError("it has an image, but this model takes only text. Use a vision model, or remove the image.")
        if count > 1:
            raise RowError(f"it has {count} images, but this model takes one in a conversation. Split the row.")
