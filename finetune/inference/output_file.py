"""This is the output file of `finetune generate`, with one JSON line for each row. A stopped job can resume it."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import IO, Any

from finetune.chat.replies import Reply
from finetune.errors import UserError
from finetune.inference.requests import Request, RequestSpool
from finetune.storage.digests import file_digest, json_digest
from finetune.storage.durable import explain_write_errors, try_lock

_OPENING = b'{"row": '
# JSON allows these characters unescaped, but some readers end a line at them.
_ESCAPE_LINE_BREAKS = {code: f"\\u{code:04x}" for code in (0x85, 0x2028, 0x2029)}


class OutputFile:
    """Appends replies to a JSON Lines file, and tells how far an earlier job got.

    Each line has a `key`, a hash of the job's settings and of its row, so resuming needs nothing beside the file.
    """

    def __init__(self, path: Path, file: IO[bytes], job: Any) -> None:
        self._path, self._file, self._job = path, file, json_digest(job)

    @classmethod
    @contextmanager
    def opened(cls, path: Path, job: Any) -> Iterator["OutputFile"]:
        """Open and lock the file for the block. `job` is a JSON value with all that decides the replies."""
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            if path.exists() and not path.is_file():
                raise UserError(f"--output: {path} is not a regular file, so a job could not resume it. Name a file.")
            file = path.open("a+b", buffering=0)
        except OSError as error:
            raise UserError(f"--output: cannot write {path}: {error.strerror}. Name another file.") from error
        with file:
            if not try_lock(file):
                raise UserError(f"--output: another job is writing {path}. Wait for it, or name another file.")
            yield cls(path, file, job)

    def resume(self, requests: RequestSpool, *, overwrite: bool) -> int:
        """Return how many rows the file already holds, and remove a last line that was cut short.

        A line from another job raises `UserError`. With `overwrite`, the file is emptied instead.
        """
        done = size = 0
        remaining = iter(requests)
        with self._path.open("rb") as stored:
            for line in () if overwrite else stored:
                if not line.endswith(b"\n") and _OPENING.startswith(line[: len(_OPENING)]):
                    break
                if (request := next(remaining, None)) is None or _key_in(line) != self._key(request):
                    raise UserError(
                        f"--output: {self._path}:{done + 1} is from another job: the input, the model or a setting "
                        "differs. Name another file, or add --overwrite."
                    )
                done, size = done + 1, size + len(line)
        self._file.truncate(size)
        return done

    def write(self, request: Request, reply: Reply | None) -> None:
        """Append the line for one request. Without a reply, the line has the row's error in its place."""
        expected = request.expected
        line: dict[str, Any] = {"row": request.number + 1, "place": request.place, "question": request.asked}
        line |= asdict(reply) if reply else {"response": None, "token_ids": [], "finish_reason": "error"}
        line |= {} if reply else {"error": request.problem or "it is empty."}
        line["reference"] = "\n".join(turn.content for turn in request.reference) if request.reference else None
        line |= {"reference_tool_calls": list(map(asdict, expected.tool_calls)), "key": self._key(request)}
        text = json.dumps(line, ensure_ascii=False).translate(_ESCAPE_LINE_BREAKS)
        # A file's name may hold surrogates, whose backslash escapes are valid JSON.
        content = memoryview(f"{text}\n".encode(errors="backslashreplace"))
        with explain_write_errors(self._path):
            while content:
                content = content[self._file.write(content) :]

    def _key(self, request: Request) -> str:
        prompt = request.prompt
        inputs = prompt and [prompt.input_ids, [file_digest(image.path) for image in prompt.images]]
        return json_digest([self._job, request.number, inputs, asdict(request.expected)])[:16]


def _key_in(line: bytes) -> Any:
    try:
        return json.loads(line)["key"]
    except (ValueError, TypeError, KeyError, RecursionError):
        return None
