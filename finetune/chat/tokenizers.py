"""Three kinds of tokenizer files behind one interface, in which text never turns into a control token."""

import base64
import binascii
import re
import secrets
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from itertools import chain, pairwise
from pathlib import Path
from typing import Any

import sentencepiece
import tiktoken
from tokenizers import AddedToken

from finetune.errors import UserError
from finetune.storage.text import read_json

Piece = str | int
"""Plain text, or the id of a control token."""
Memo = dict[tuple[Piece, ...], list[int]]
"""Ids by the pieces that they came from. A conversation is rendered once for each reply, but tokenized once."""

_GLM4_SPLIT = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)
# tiktoken's regular expression overflows its stack on a million blanks in a row, so such a run is cut.
_MOST_BLANKS = 100_000
_BLANKS = re.compile(r"\s{64,}")
_REPLY_TAGS = "<think></think><answer></answer>"
# No file lists these: the ChatGLM tokenizer numbers them on from SentencePiece's last id.
_CHATGLM_CONTROLS = (
    *("[MASK]", "[gMASK]", "[sMASK]", "sop", "eop"),
    *("<|system|>", "<|user|>", "<|assistant|>", "<|observation|>"),
)


class Tokenizer(ABC):
    controls: dict[str, int]
    """Control tokens by their spelling."""
    eos: int | None
    prefix: list[int]
    """What opens a sequence of plain text."""

    @abstractmethod
    def encode(self, text: str) -> list[int]:
        """The ids of plain text, whatever it spells."""

    @abstractmethod
    def decode(self, ids: Iterable[int]) -> str:
        """The text of `ids`, without control tokens or the padding beyond the vocabulary."""

    def encode_pieces(self, pieces: Sequence[Piece], memo: Memo) -> list[int]:
        ids = []
        for index, piece in enumerate(pieces):
            if isinstance(piece, int):
                ids.append(piece)
                continue
            if (key := self._surroundings(pieces, index)) not in memo:
                memo[key] = self._encode_among(key)
            ids += memo[key]
        return ids

    def _surroundings(self, pieces: Sequence[Piece], index: int) -> tuple[Piece, ...]:
        """A text, with any neighbours on which its ids depend."""
        return (pieces[index],)

    def _encode_among(self, pieces: tuple[Piece, ...]) -> list[int]:
        return self.encode(str(pieces[0]))

    def control(self, spelling: str) -> int:
        if spelling not in self.controls:
            raise UserError(f"The tokenizer has no {spelling} token. Check model.path, and model.family if it is set.")
        return self.controls[spelling]

    def template_variables(self) -> dict[str, Any]:
        """What a chat template may use besides the messages: `bos_token` and the like."""
        return {}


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
        self.controls = {token["content"]: int(index) for index, token in added.items()}
        self.eos = self.controls.get(config.get("eos_token", ""))
        self.prefix = [self.control("[gMASK]"), self.control("<sop>")]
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
        self.controls = {spelling: self._size + index for index, spelling in enumerate(_CHATGLM_CONTROLS)}
        self.eos = self._model.eos_id()
        self.prefix = [self.controls["[gMASK]"], self.controls["sop"]]

    def encode(self, text: str) -> list[int]:
        return self._model.encode(text)

    def decode(self, ids: Iterable[int]) -> str:
        return self._model.decode([token for token in ids if token < self._size])


class NativeTokenizer(Tokenizer):
    """Whatever transformers loads without remote code."""

    def __init__(self, folder: Path, template: str = "") -> None:
        from transformers import AutoTokenizer

        try:
            if not any((folder / name).exists() for name in ("tokenizer.json", "tokenizer.model", "vocab.json")):
                raise OSError("it has no tokenizer.json")
            loaded = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
            self._backend = loaded.backend_tokenizer
        except (OSError, ValueError, AttributeError, KeyError) as error:
            raise UserError(f"Cannot load the tokenizer in {folder}: {error}") from error
        self.eos = loaded.eos_token_id
        self._variables = dict(loaded.special_tokens_map)
        added = self._backend.get_added_tokens_decoder()
        special = {index: token for index, token in added.items() if _is_control(token, template)}
        self.controls = {token.content: index for index, token in special.items()}
        self._backend.add_special_tokens(
            [_like(token, token.content) for token in special.values() if not token.special]
        )
        # A control token's real spelling now encodes as text, and a secret alias stands for the token. Unlike
        # encoding piece by piece, that keeps the tokenizer's own handling of the spaces around it.
        secret = secrets.token_hex(8)
        self._aliases = {index: f"<{secret}:{index}>" for index in special}
        self._backend.add_tokens([_like(token, self._aliases[index]) for index, token in special.items()])
        self._backend.encode_special_tokens = True
        self._backend.no_truncation()
        self._backend.no_padding()
        self._real_ids = {self._backend.token_to_id(alias): index for index, alias in self._aliases.items()}
        self._strip_left = {index for index, token in special.items() if token.lstrip}
        probe = self._backend.encode("a")
        self.prefix = probe.ids[: probe.special_tokens_mask.index(0)] if 0 in probe.special_tokens_mask else []

    def encode(self, text: str) -> list[int]:
        return self._backend.encode(text, add_special_tokens=False).ids

    def _surroundings(self, pieces: Sequence[Piece], index: int) -> tuple[Piece, ...]:
        """A control token may swallow the spaces beside it, and a text's first word may get one."""
        # The end of a sequence is like a token that swallows nothing, which saves encoding each reply twice.
        after = [piece for piece in pieces[index + 1 : index + 2] if piece in self._strip_left]
        return (*pieces[max(index - 1, 0) : index + 1], *after)

    def _encode_among(self, pieces: tuple[Piece, ...]) -> list[int]:
        ids = self.encode("".join(piece if isinstance(piece, str) else self._aliases[piece] for piece in pieces))
        return [token for token in ids if token not in self._real_ids]

    def decode(self, ids: Iterable[int]) -> str:
        return self._backend.decode(
            [token for token in ids if token not in self._real_ids and token not in self._aliases]
        )

    def template_variables(self) -> dict[str, Any]:
        return self._variables


def _is_control(token: AddedToken, template: str) -> bool:
    """GLM-4.5 does not mark `<|image|>` or `<tool_call>` as special, although they are structure."""
    is_tag = token.content.startswith("<") and token.content.endswith(">")
    return token.special or (is_tag and (token.content.startswith("<|") or token.content in template + _REPLY_TAGS))


def _like(token: AddedToken, spelling: str) -> AddedToken:
    return AddedToken(spelling, lstrip=token.lstrip, rstrip=token.rstrip, normalized=token.normalized)


def _required(path: Path) -> Path:
    if not path.is_file():
        raise UserError(f"{path} is missing. Copy it from the model's repository.")
    return path
