"""The tokenizers of GLM-4 and of the ChatGLM models."""

import base64
import binascii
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
# tiktoken's regular expression overflows its stack on a million blanks in a row, so such a run is cut.
_MOST_BLANKS = 100_000
_BLANKS = re.compile(r"\s{64,}")
# No file lists these: the ChatGLM tokenizer numbers them on from SentencePiece's last id.
_CHATGLM_CONTROLS = (
    *("[MASK]", "[gMASK]", "[sMASK]", "sop", "eop"),
    *("<|system|>", "<|user|>", "<|assistant|>", "<|observation|>"),
)


class Glm4Tokenizer(Tokenizer):
    """GLM-4's `tokenizer.model`, which despite its name is a tiktoken list of base64 bytes and ranks."""

    def __init__(self, folder: Path) -> None:
        path = _required(folder / "tokenizer.model")
        try:
            pairs = (line.split() for line in path.read_bytes().splitlines() if line)
            ranks = {base64.b64decode(token, validate=True): int(rank) for token, rank in pairs}
        except (ValueError, binascii.Error) as error:
            raise UserError(f"{path} is not a GLM-4 vocabulary. Fetch or copy it again.") from error
        self._encoding = tiktoken.Encoding("glm4", pat_str=_GLM4_SPLIT, mergeable_ranks=ranks, special_tokens={})
        config = read_json(folder / "tokenizer_config.json")
        added = config.get("added_tokens_decoder", {})
        self.special_tokens = {token["content"]: int(index) for index, token in added.items()}
        self.eos = self.special_tokens.get(config.get("eos_token", ""))
        self.prefix = [self.special_token_id("[gMASK]"), self.special_token_id("<sop>")]
        self._size = len(ranks)

    def encode(self, text: str) -> list[int]:
        if len(text) <= _MOST_BLANKS:
            return self._encoding.encode_ordinary(text)
        runs = (range(run.start() + _MOST_BLANKS, run.end(), _MOST_BLANKS) for run in _BLANKS.finditer(text))
        cuts = [0, *chain.from_iterable(runs), len(text)]
        return [token for start, stop in pairwise(cuts) for token in self._encoding.encode_ordinary(text[start:stop])]

    def decode(self, ids: Iterable[int]) -> str:
        return self._encoding.decode([token for token in ids if token < self._size])


class ChatGlmTokenizer(Tokenizer):
    """SentencePiece. Each call adds a leading space, so where a text is cut changes its ids."""

    def __init__(self, folder: Path) -> None:
        path = _required(folder / "tokenizer.model")
        try:
            self._model = sentencepiece.SentencePieceProcessor(model_proto=path.read_bytes())
        except (RuntimeError, OSError) as error:
            raise UserError(f"{path} is not a SentencePiece model. Fetch or copy it again.") from error
        self._size = self._model.vocab_size()
        self.special_tokens = {spelling: self._size + index for index, spelling in enumerate(_CHATGLM_CONTROLS)}
        self.eos = self._model.eos_id()
        self.prefix = [self.special_tokens["[gMASK]"], self.special_tokens["sop"]]

    def encode(self, text: str) -> list[int]:
        return self._model.encode(text)

    def decode(self, ids: Iterable[int]) -> str:
        return self._model.decode([token for token in ids if token < self._size])


def _required(path: Path) -> Path:
    if not path.is_file():
        raise UserError(f"{path} is missing. Copy it from the model's repository.")
    return path
