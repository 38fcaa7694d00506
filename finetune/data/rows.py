"""Reading `messages` JSON Lines into conversations."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any, get_args

from finetune.chat.messages import Message, Role, RowError
from finetune.errors import brief, did_you_mean
from finetune.storage.text import detect_encoding

_KEYS = ("role", "content", "image", "tools", "metadata")
_EXAMPLE = '{"messages": [{"role": "user", "content": "..."}, {"role": "assistant", "content": "..."}]}'


def read_lines(path: Path) -> Iterator[tuple[int, str]]:
    """Each line that is not blank, with its number. Undecodable bytes survive, for `parse_row` to name."""
    encoding = detect_encoding(path)
    with path.open(encoding=encoding, errors="surrogateescape" if "utf-8" in encoding else "replace") as file:
        yield from ((number, line) for number, line in enumerate(file, 1) if line.strip())


def parse_row(line: str, folder: Path) -> list[Message]:
    try:
        row = json.loads(line)
        json.dumps(row, ensure_ascii=False).encode()
    except UnicodeEncodeError as error:
        raise RowError("it holds bytes or escapes that are not text. Save the file as UTF-8.") from error
    except (ValueError, RecursionError) as error:
        cause = f"{error.msg}, column {error.colno}" if isinstance(error, json.JSONDecodeError) else "too large"
        raise RowError(
            f"not valid JSON ({cause}): {brief(line.strip())}. Each line is one object: {_EXAMPLE}"
        ) from error
    turns = row.get("messages") if isinstance(row, dict) else None
    if not isinstance(turns, list):
        raise RowError(f'no "messages" list in {brief(row)}. Each line is one object: {_EXAMPLE}')
    if unread := [key for key in ("image", "images", "tools", "system") if row.get(key)]:
        raise RowError(f'"{unread[0]}" is beside "messages". Move it into a message.')
    messages = [_message(turn, f"message {number}", folder) for number, turn in enumerate(turns, 1)]
    roles = [message.role for message in messages]
    if "assistant" not in roles:
        raise RowError("it has no assistant turn, so nothing to learn. Add the reply, or remove the row.")
    if "user" not in roles[: roles.index("assistant")]:
        raise RowError("an assistant turn comes before any user turn. Add the question.")
    return messages


def _message(turn: Any, place: str, folder: Path) -> Message:
    if not isinstance(turn, dict):
        raise RowError(f'{place} is {brief(turn)}. It should be an object with "role" and "content".')
    for key, value in turn.items():
        if key not in (*_KEYS, "id", "name") and value not in (None, "", []):
            raise RowError(
                f"{place} has the key {brief(key)}, which would be ignored.{did_you_mean(key, _KEYS)} "
                f"A message has {', '.join(_KEYS)}."
            )
    role: Any = turn.get("role")
    content = turn.get("content")
    if role not in get_args(Role):
        roles = get_args(Role)
        raise RowError(f"{place} has the role {brief(role)}. Use {', '.join(roles)}.{did_you_mean(str(role), roles)}")
    tools, metadata, image = turn.get("tools") or [], turn.get("metadata") or "", turn.get("image") or ""
    if content is None and (tools or image):
        content = ""
    for key, value in {"content": content, "metadata": metadata, "image": image}.items():
        if not isinstance(value, str):
            raise RowError(f'{place} has {brief(value)} as its "{key}". It should be text, in quotes.')
    if not isinstance(tools, list) or not all(isinstance(tool, dict) for tool in tools):
        raise RowError(f'{place} has {brief(tools)} as its "tools". It should be a list of objects.')
    if role == "assistant" and not str(content).strip():
        raise RowError(f"{place} is an empty reply. Fill it in, or remove the row.")
    if image and role != "user":
        raise RowError(f'{place} has an image, but its role is "{role}". Move the image to a user turn.')
    return Message(role, str(content), metadata, tools, _find_image(image, folder) if image else None)


def _find_image(name: str, folder: Path) -> Path:
    """Beside the data file first, then in the working directory."""
    for candidate in (folder / name, Path(name), folder / name.replace("\\", "/")):
        try:
            if candidate.is_file():
                return candidate.absolute()
        except OSError:
            break
    raise RowError(f"there is no image {brief(name, 200)} in {folder.absolute()} or the working directory.")
