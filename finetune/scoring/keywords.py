"""Turns a row and its replies into the keyword arguments of a reward function, as TRL's `GRPOTrainer` passes them.

The values are plain data, so that a worker can read them without importing the rest of this package.
"""

import json
import os
import zlib
from collections.abc import Iterable, Sequence
from types import SimpleNamespace
from typing import Any

from finetune.chat.messages import Call
from finetune.chat.replies import Reply
from finetune.data.prompts import PromptRow


def group_keywords(
    row: PromptRow, replies: Sequence[Reply], columns: Iterable[str], opens_reasoning: bool
) -> dict[str, list[Any]]:
    """Return the keywords that have a value for each reply. Any of `columns` that the row lacks is None."""
    opening = "<think>" if opens_reasoning else ""
    messages = [_message(opening + reply.response, reply.tool_calls) for reply in replies]
    values = dict.fromkeys(columns) | row_values(row)
    return {name: [value] * len(replies) for name, value in values.items()} | {
        "completions": [each["content"] if isinstance(row.prompt, str) else [each] for each in messages],
        "completion_ids": [list(reply.token_ids) for reply in replies],
        "completion_tool_calls": [_tool_calls(reply.tool_calls) for reply in replies],
        "finish_reasons": [reply.finish_reason for reply in replies],
    }


def row_values(row: PromptRow) -> dict[str, Any]:
    """Return the keywords whose value is the same for all the replies to a row."""
    reference = row.reference
    return {
        "reference": reference and reference.content,
        "tools": list(row.tools) or None,
        **row.columns,
        "prompts": row.prompt,
        "reference_message": reference and _message(reference.content, reference.tool_calls),
    }


def trainer_state(step: int, total_steps: int) -> SimpleNamespace:
    """Return a stand-in for transformers' `TrainerState`, with the fields that rewards read."""
    return SimpleNamespace(
        global_step=step,
        max_steps=total_steps,
        is_world_process_zero=os.environ.get("RANK", "0") == "0",
        is_local_process_zero=os.environ.get("LOCAL_RANK", "0") == "0",
        epoch=None,
        log_history=[],
    )


def continues_reasoning(replies: Sequence[Reply]) -> bool:
    """Tell from the replies to a prompt whether it ended in `<think>`: each of them then begins with its reasoning."""
    return any(reply.response.strip() for reply in replies) and all(
        reply.reasoning == reply.response.partition("</think>")[0].strip() for reply in replies
    )


def group_seed(seed: int, step: int, row: PromptRow) -> int:
    """Return the 32-bit seed of the calls on a row. It leaves out paths, which a resumed run may spell differently."""
    contents = [row.prompt] if isinstance(row.prompt, str) else [message.get("content") for message in row.prompt]
    texts = [[part.get("text") for part in each] if isinstance(each, list) else each for each in contents]
    columns = {name: value for name, value in row.columns.items() if name not in ("image", "images")}
    return zlib.crc32(json.dumps([seed, step, texts, columns], default=str).encode())


def _message(content: str, calls: Sequence[Call]) -> dict[str, Any]:
    message: dict[str, Any] = {"role": "assistant", "content": content}
    if calls:
        message["tool_calls"] = _tool_calls(calls)
    return message


def _tool_calls(calls: Sequence[Call]) -> list[dict[str, Any]]:
    return [{"type": "function", "function": {"name": call.name, "arguments": call.arguments}} for call in calls]
