"""Turns messages and images into token ids, labels and pixels, and a model's output back into a reply.

Start at `processor.py`. The loss mask of a conversation is built in `template.py`. Tokenizers, image preprocessing and
the chat formats that have no template belong to a family, and live in `models/chatglm/` and `models/hf/`.
"""
