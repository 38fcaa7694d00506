"""The part of vLLM's HTTP API that rollouts use. Each call is one attempt, which `vllm_server.py` may repeat."""

import json
import os
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager, suppress
from http import HTTPStatus
from http.client import HTTPConnection, HTTPException, HTTPResponse, HTTPSConnection
from pathlib import Path
from typing import Annotated, Any, NamedTuple, TypeVar
from urllib.parse import urlsplit

from pydantic import BaseModel, Field, ValidationError

from finetune.errors import UserError, brief

_API_KEY = "VLLM_API_KEY"
_NOT_VLLM = "Check that rollout.server is the URL of a current release of vLLM."
_READ_ITS_LOG = "Read the server's log."
_STREAMING = {
    "stream": True,
    # An event for every token would cost both sides more time than it is worth.
    "stream_interval": 32,
    "logprobs": 0,
    "return_token_ids": True,
    # With this the server needs no tokenizer, and so none of the Python files of the older GLMs.
    "return_tokens_as_token_ids": True,
}
_QUOTED_CHARACTERS = 400

Body = TypeVar("Body", bound=BaseModel)


class RequestFailed(Exception):
    """One attempt has failed. `cause` is a clause whose subject is the server, and `fix` is a sentence."""

    def __init__(self, cause: str, fix: str, status: int | None = None) -> None:
        super().__init__(cause, fix, status)
        self.cause, self.fix, self.status = cause, fix, status


class Sampled(NamedTuple):
    """One reply. Its ids include the stop id, and each has its log-probability as the server gave it."""

    ids: list[int]
    log_probs: list[float]


class ModelCard(BaseModel):
    """A base model or an adapter that the server has loaded."""

    id: str
    root: str = ""
    """The hub id or the folder that it was loaded from."""
    parent: str | None = None
    """For an adapter, the id of its base model."""
    max_model_len: int | None = None


class _ModelList(BaseModel):
    data: list[ModelCard]


class _LogProbs(BaseModel):
    token_logprobs: list[Annotated[float, Field(allow_inf_nan=False)]]


class _Choice(BaseModel):
    index: int
    token_ids: list[int]
    logprobs: _LogProbs


class _Event(BaseModel):
    choices: list[_Choice]


class VllmApi:
    """A client for one server. Threads may share it.

    `http.client` uses no proxy and follows no redirect, so the prompts and the API key go to this server alone.
    """

    def __init__(self, url: str, timeout: float) -> None:
        """`url` may end in `/v1`. A request fails once the server has been silent for `timeout` seconds."""
        self._https, self._host, self._port, self._prefix = _parse_url(url)
        self.timeout = timeout
        self._key = os.environ.get(_API_KEY, "").strip()
        if not (self._key.isascii() and self._key.isprintable()):
            raise UserError(f"{_API_KEY} has a character that an HTTP header cannot hold. Set it to the server's key.")

    def models(self) -> list[ModelCard]:
        """List the base model, under each of its names, and the loaded adapters."""
        with self._request("models") as response:
            return self._parse(_ModelList, response.read()).data

    def load_adapter(self, folder: Path) -> None:
        """Have the server read an adapter from its own file system, and serve it under the folder's name."""
        try:
            with self._request("load_lora_adapter", {"lora_name": folder.name, "lora_path": str(folder)}):
                pass
        except RequestFailed as failure:
            if failure.status is None:
                raise
            raise _explain_refused_adapter(failure, folder) from failure

    def unload_adapter(self, name: str) -> None:
        """Have the server forget an adapter."""
        with self._request("unload_lora_adapter", {"lora_name": name}):
            pass

    def complete(self, request: Mapping[str, Any]) -> list[Sampled]:
        """Return the `n` replies to a completion request.

        They are streamed, so that the timeout measures silence, and a long reply is not mistaken for a stalled server.
        """
        replies = {index: Sampled([], []) for index in range(request["n"])}
        with self._request("completions", {**request, **_STREAMING}) as response:
            for data in (line.removeprefix(b"data:").strip() for line in response if line.startswith(b"data:")):
                if data == b"[DONE]":
                    return list(replies.values())
                for choice in self._parse(_Event, data).choices:
                    if choice.index not in replies or len(choice.token_ids) != len(choice.logprobs.token_logprobs):
                        raise self._unexpected(data)
                    replies[choice.index].ids.extend(choice.token_ids)
                    replies[choice.index].log_probs.extend(choice.logprobs.token_logprobs)
        raise RequestFailed("broke off its answer", _READ_ITS_LOG)

    @contextmanager
    def _request(self, route: str, body: Mapping[str, Any] | None = None) -> Iterator[HTTPResponse]:
        """Yield a successful response. A network error, also while the block reads it, becomes a `RequestFailed`."""
        headers = {"Content-Type": "application/json"} | ({"Authorization": f"Bearer {self._key}"} if self._key else {})
        connect, path = HTTPSConnection if self._https else HTTPConnection, f"{self._prefix}/v1/{route}"
        try:
            with closing(connect(self._host, self._port, timeout=self.timeout)) as connection:
                connection.request("POST" if body else "GET", path, json.dumps(body) if body else None, headers)
                with connection.getresponse() as response:
                    if response.status != HTTPStatus.OK:
                        raise self._refusal(path, response)
                    yield response
        except TimeoutError as error:
            fix = "If it is only busy, raise rollout.server_timeout."
            raise RequestFailed(f"was silent for {self.timeout:g} seconds", fix) from error
        except (OSError, HTTPException) as error:
            fix = "Check rollout.server, and that the server has finished starting."
            raise RequestFailed(f"does not answer ({self._quote(str(error).encode())})", fix) from error

    def _refusal(self, path: str, response: HTTPResponse) -> RequestFailed:
        fixes: dict[int, str] = {
            HTTPStatus.UNAUTHORIZED: f"Set {_API_KEY} to the server's key.",
            HTTPStatus.NOT_FOUND: _NOT_VLLM,
        }
        cause = f"answered {path} with status {response.status} ({self._quote(response.read())})"
        return RequestFailed(cause, fixes.get(response.status, _READ_ITS_LOG), response.status)

    def _parse(self, kind: type[Body], data: bytes) -> Body:
        try:
            return kind.model_validate_json(data)
        except ValidationError:
            raise self._unexpected(data) from None

    def _unexpected(self, data: bytes) -> RequestFailed:
        return RequestFailed(f"gave an unusable answer ({self._quote(data)})", f"{_READ_ITS_LOG} {_NOT_VLLM}")

    def _quote(self, data: bytes) -> str:
        """Return vLLM's error message in a response, or else its start. A gateway may repeat the key, which is cut."""
        text = data.decode(errors="replace")
        with suppress(ValueError, LookupError, TypeError):
            text = str(json.loads(text)["error"]["message"])
        return " ".join((text.replace(self._key, "...") if self._key else text).split())[:_QUOTED_CHARACTERS]


def _parse_url(url: str) -> tuple[bool, str, int, str]:
    """Return whether a URL uses TLS, its host, its port, and its path without `/v1`."""
    if "@" in url:
        raise UserError(f"rollout.server has a user name or a password. Remove that, and put the key in {_API_KEY}.")
    with suppress(ValueError):
        parts = urlsplit(url)
        if parts.scheme in ("http", "https") and parts.hostname and parts.path.isascii() and not parts.query:
            https, host = parts.scheme == "https", parts.hostname.encode("idna").decode()
            return https, host, parts.port or (443 if https else 80), parts.path.rstrip("/").removesuffix("/v1")
    raise UserError(f"rollout.server is {brief(url)}, but it should be a URL such as http://127.0.0.1:8000.")


def _explain_refused_adapter(failure: RequestFailed, folder: Path) -> RequestFailed:
    """Tell apart the reasons for which vLLM does not load an adapter. Its status codes alone do not."""
    if "No adapter found" in failure.cause or "Permission denied" in failure.cause:
        fix = "Put output.dir on storage that the server may read, under the same path."
        return RequestFailed(f"cannot read the adapter in {folder}", fix)
    if failure.status == HTTPStatus.NOT_FOUND:
        return RequestFailed("does not load adapters while it runs", "Set VLLM_ALLOW_RUNTIME_LORA_UPDATING=1 for it.")
    fix = "It needs --enable-lora, a --max-lora-rank of at least lora.rank, and LoRA for each layer in lora.targets."
    return RequestFailed(failure.cause, f"{failure.fix} {fix}")
