"""The tokenizer of the families that run on transformers."""

import secrets
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from tokenizers import AddedToken

from finetune.chat.tokenizer import Piece, Tokenizer
from finetune.errors import UserError

_REPLY_TAGS = "<think></think><answer></answer>"


class HFTokenizer(Tokenizer):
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
        self.special_tokens = {token.content: index for index, token in special.items()}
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
