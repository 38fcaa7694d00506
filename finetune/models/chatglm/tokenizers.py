"""The tokenizers of GLM-4 and of the ChatGLM models."""

import base64
import re
from collections.abc import Iterable
from itertools import chain, pairwise
from pathlib import Path

import sentencepiece
import tiktoken

from finetune.chat.tokenizer import Tokenizer
from finetune.errors import UserError
from finetune.storage.text import read_json

_GLM4_SPLIT = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)
# tiktoken's regular expression overflows its stack on a million whitespace characters in a row, so such a run is cut.
_MAX_WHITESPACE = 100_000
_WHITESPACE = re.compile(r"\s{64,}")
# No file lists these. The ChatGLM tokenizer gives them the ids that follow SentencePiece's vocabulary, in this order.
_CHATGLM_SPECIALS = (
    *("[MASK]", "[gMASK]", "[sMASK]", "sop", "eop"),
    *("<|system|>", "<|user|>", "<|assistant|>", "<|observation|>"),
)


class Glm4Tokenizer(Tokenizer):
    """The tokenizer of GLM-4. Despite its name, its `tokenizer.model` is a tiktoken list of base64 bytes and ranks."""

    def __init__(self, folder: Path) -> None:
        path = _required(folder / "tokenizer.model")
        try:
            pairs = (line.split() for line in path.read_bytes().splitlines() if line)
            ranks = {base64.b64decode(token, validate=True): int(rank) for token, rank in pairs}
        except ValueError as error:
            raise UserError(f"{path} is not a GLM-4 vocabulary. Download or copy it again.") from error
        self._encoding = tiktoken.Encoding("glm4", pat_str=_GLM4_SPLIT, mergeable_ranks=ranks, special_tokens={})
        config = read_json(folder / "tokenizer_config.json")
        added = config.get("added_tokens_decoder", {})
        self.special_tokens = {token["content"]: int(index) for index, token in added.items()}
        self.eos = self.special_tokens.get(config.get("eos_token", ""))
        self.prefix = [self.special_token_id("[gMASK]"), self.special_token_id("<sop>")]
        self._vocab_size = len(ranks)

    def encode(self, text: str) -> list[int]:
        """Return the ids of plain text, in which no spelling becomes a special token."""
        if len(text) <= _MAX_WHITESPACE:
            return self._encoding.encode_ordinary(text)
        runs = (range(run.start() + _MAX_WHITESPACE, run.end(), _MAX_WHITESPACE) for run in _WHITESPACE.finditer(text))
        cuts = [0, *chain.from_iterable(runs), len(text)]
        return [token for start, stop in pairwise(cuts) for token in self._encoding.encode_ordinary(text[start:stop])]

    def decode(self, ids: Iterable[int]) -> str:
        """Return the text of `ids`, leaving out special tokens and the ids that only pad the vocabulary."""
        return self._encoding.decode([token for token in ids if token < self._vocab_size])


class ChatGlmTokenizer(Tokenizer):
    """The SentencePiece tokenizer of ChatGLM2, ChatGLM3 and CodeGeeX2.

    Each call to `encode` adds a leading space, so the ids of a text depend on where it is cut.
    """

    def __init__(self, folder: Path) -> None:
        path = _required(folder / "tokenizer.model")
        try:
            self._model = sentencepiece.SentencePieceProcessor(model_proto=path.read_bytes())
        except (RuntimeError, OSError) as error:
            raise UserError(f"{path} is not a SentencePiece model. Download or copy it again.") from error
        self._vocab_size = self._model.vocab_size()
        self.special_tokens = {name: self._vocab_size + index for index, name in enumerate(_CHATGLM_SPECIALS)}
        self.eos = self._model.eos_id()
        self.prefix = [self.special_tokens["[gMASK]"], self.special_tokens["sop"]]

    def encode(self, text: str) -> list[int]:
        """Return the ids of plain text, in which no spelling becomes a special token."""
        return self._model.encode(text)

    def decode(self, ids: Iterable[int]) -> str:
        """Return the text of `ids`, leaving out special tokens and the ids that only pad the vocabulary."""
        return self._model.decode([token for token in ids if token < self._vocab_size])


def _required(path: Path) -> Path:
    if not path.is_file():
        raise UserError(f"{path} is missing. Copy it from the model's repository.")
    return path
