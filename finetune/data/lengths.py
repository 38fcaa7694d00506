"""What happens to a conversation that is longer than `data.max_length`."""

from finetune.chat.codec import ChatCodec
from finetune.chat.images import PLACEHOLDER_IDS
from finetune.chat.messages import NO_LOSS, Tokens


def cut_to_fit(tokens: Tokens, codec: ChatCodec, max_length: int, *, whole_turns: bool) -> Tokens | None:
    """None if no supervised token is left. No cut goes through an image, and none adds a stop token."""
    if codec.length(tokens) <= max_length:
        return tokens
    end = max_length - (codec.length(tokens) - len(tokens.input_ids))
    if tokens.image and end < tokens.image_at + PLACEHOLDER_IDS:
        end = min(tokens.image_at, max_length)
    labels = tokens.labels
    while end > 0 and (labels[end - 1] == NO_LOSS or (whole_turns and labels[end] != NO_LOSS)):
        end -= 1
    image, image_at = (tokens.image, tokens.image_at) if tokens.image_at < end else (None, -1)
    return Tokens(tokens.input_ids[:end], labels[:end], image, image_at) if end else None
