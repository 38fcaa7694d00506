"""What happens to a conversation that is longer than `data.max_length`."""

from finetune.chat.codec import ChatCodec
from finetune.chat.messages import NO_LOSS, Tokens


def whole_turns_that_fit(tokens: Tokens, codec: ChatCodec, max_length: int) -> Tokens | None:
    """Cut after the last reply that fits with its stop token, so never inside a reply or an image."""
    if codec.length(tokens) <= max_length:
        return tokens
    labels = [*tokens.labels, NO_LOSS]
    image_tokens = codec.length(tokens) - len(tokens.input_ids)
    for end in range(min(len(tokens.labels), max_length), 0, -1):
        has_image = 0 <= tokens.image_at < end
        if labels[end - 1] != NO_LOSS and labels[end] == NO_LOSS and end + has_image * image_tokens <= max_length:
            image, image_at = (tokens.image, tokens.image_at) if has_image else (None, -1)
            return Tokens(tokens.input_ids[:end], labels[:end], image, image_at)
    return None
