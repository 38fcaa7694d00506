"""What happens to a conversation that is longer than `data.max_length`."""

from finetune.chat.messages import NO_LOSS, Tokens


def cut_to_fit(tokens: Tokens, max_length: int, *, whole_turns: bool) -> Tokens | None:
    """None if no supervised token is left. A cut ends on one, so never inside an image, and adds no stop token."""
    if tokens.length <= max_length:
        return tokens
    end = max_length
    for image in tokens.images:
        if image.at < end:
            end = max(end - (image.vectors - 1), image.at)
    labels = tokens.labels
    while end > 0 and (labels[end - 1] == NO_LOSS or (whole_turns and labels[end] != NO_LOSS)):
        end -= 1
    images = [image for image in tokens.images if image.at < end]
    return Tokens(tokens.input_ids[:end], labels[:end], images) if end else None
