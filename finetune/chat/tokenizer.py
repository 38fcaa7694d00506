"""Three kinds of tokenizer files behind one interface, in which text never turns into a control token."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from typing import Any

from finetune.errors import UserError

Piece = str | int
"""Plain text, or the id of a control token."""
Memo = dict[tuple[Piece, ...], list[int]]
"""Ids by the pieces that they came from. A conversation is rendered once for each reply, but tokenized once."""


class Tokenizer(ABC):
    special_tokens: dict[str, int]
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

    def special_token_id(self, spelling: str) -> int:
        if spelling not in self.special_tokens:
            raise UserError(f"The tokenizer has no {spelling} token. Check model.path, and model.family if it is set.")
        return self.special_tokens[spelling]

    def template_variables(self) -> dict[str, Any]:
        """What a chat template may use besides the messages: `bos_token` and the like."""
        return {}
