"""These modules turn a row of any known format into a conversation, a preference pair or a document.

Each row is interpreted on its own, so one file may mix formats. `columns` decides which key means what, `turns` and
`preferences` read the turns, and this module checks them and makes `Message`s of them.
"""

import re
from dataclasses import dataclass, field, replace
from itertools import groupby
from typing import Any

from finetune.chat.messages import Attachment, Message, RowError
from finetune.config.schema import ReadOptions
from finetune.data.formats.columns import (
    FILLED,
    Fields,
    column_advice,
    find_fields,
    normalize_keys,
    normalize_name,
    usual_names,
)
from finetune.data.formats.grounding import fill_placeholders, has_placeholders
from finetune.data.formats.image_places import IMAGE_ROLES, FindImage, is_image_file, place_images
from finetune.data.formats.image_rows import Surroundings, with_image
from finetune.data.formats.preferences import mask_shared_turns, read_preference
from finetune.data.formats.purposes import LabelReadOptions, RolloutReadOptions
from finetune.data.formats.references import PromptColumns, prompt_keys
from finetune.data.formats.template import fill_template
from finetune.data.formats.tools import read_tools
from finetune.data.formats.turns import (
    Turn,
    image_list,
    parse_message_cell,
    read_prompt,
    read_prompt_and_response,
    read_turns,
    refuse_prose,
)
from finetune.data.formats.unread import (
    bad_verdict,
    is_other_image,
    refuse_bad_verdict,
    refuse_boxes,
    refuse_loss_switch,
    refuse_media,
    refuse_row_weight,
    unread_image,
)
from finetune.data.formats.values import as_text, check_characters, is_absent, parse_json, without_table_nulls
from finetune.data.formats.verdicts import as_verdict, label_keys, read_label
from finetune.data.limits import CONVERSATION_CHARACTERS, MESSAGES
from finetune.errors import brief


@dataclass(frozen=True)
class Row:
    """Holds one row of data: a conversation, a preference pair or a document."""

    format: str
    """The format's name in the report, such as `ShareGPT`."""
    messages: list[Message] = field(default_factory=list)
    document: str = ""
    unused: list[str] = field(default_factory=list)
    """The keys that hold something, but are not read."""
    keys: frozenset[str] = frozenset()
    """All the keys of the row, normalized."""
    rejected: list[Message] = field(default_factory=list)
    """The rejected side of a preference pair, whose chosen side is `messages`."""
    label: bool | None = None
    """Under `LabelReadOptions`, whether the last reply is desirable. A preference pair has no label."""
    has_text_prompt: bool = False
    """Whether the row gives its question as plain text, and not as messages."""
    prompt_keys: frozenset[str] = frozenset()
    """Under `RolloutReadOptions`, the keys that hold the prompt itself."""
    remarks: tuple[str, ...] = ()
    """What is doubtful about how the row was read, for the report."""


def read_row(
    value: Any,
    line: int,
    read_options: ReadOptions,
    find_image: FindImage,
    *,
    pairs: bool = False,
    surroundings: Surroundings = Surroundings(),  # noqa: B008
) -> Row | None:
    """Interpret a record's `value`, which is JSON text or a table's cells. Return None for an empty row.

    A bad row raises `RowError`. `line` is where the row starts in its file, `find_image` resolves an image to a file,
    and `pairs` allows preference pairs. The product calls this through `RowReader`.
    """
    is_from_table = not isinstance(value, str)
    if not is_from_table:
        value = parse_json(value, line)
    else:
        for text in (*value, *value.values()):
            if isinstance(text, str):
                check_characters(text)
    if is_absent(value):
        return None
    if not isinstance(value, dict | list):
        raise RowError(f"the row is {brief(value)}, not an object. {column_advice([])}")
    row = normalize_keys(value, "the row") if isinstance(value, dict) else {"messages": value}
    labels = {key: row.pop(key) for key in label_keys(row, read_options)} if _takes_labels(read_options) else {}
    row, read_options = with_image(row, read_options, surroundings, find_image)
    if filled := fill_template(row, read_options):
        # What a template has built is text, even if it looks like messages.
        row, read_options = filled
        is_from_table &= not any(FILLED + field in row for field in ("prompt", "response", "chosen", "rejected"))
    found = _read_fields(row, read_options, find_image, pairs=pairs, is_from_table=is_from_table)
    if _takes_labels(read_options):
        found = _with_label(found, labels)
    return found and _use_or_refuse(found, row, read_options, find_image)


def _takes_labels(read_options: ReadOptions) -> bool:
    # `isinstance` is slow on a pydantic model, and this runs for every row.
    return type(read_options) is LabelReadOptions


def _with_label(row: Row | None, labels: dict[str, Any]) -> Row | None:
    """Give a row the verdict in its label columns. The sides of a pair need none."""
    given = [key for key, value in labels.items() if not is_absent(value)]
    if not (row or given):
        return None
    if not row or row.document:
        raise RowError(
            'it is no question with a reply, which KTO needs. Give it a "prompt", a "completion" and a "label", or '
            "name those columns with data.columns.prompt, data.columns.response and data.columns.label."
        )
    row = replace(row, keys=row.keys | {*labels})
    if row.rejected:
        return replace(row, unused=[*row.unused, *given])
    return replace(row, label=read_label(labels, row.unused))


def _read_fields(
    row: dict[str, Any], read_options: ReadOptions, find_image: FindImage, *, pairs: bool, is_from_table: bool
) -> Row | None:
    """Read the fields of a row whose keys are normalized, in whichever format they are."""
    if pairs and (pair := read_preference(row, read_options, is_from_table=is_from_table)):
        chosen, rejected = (
            _to_messages(turns, pair.fields, read_options, find_image) for turns in (pair.chosen, pair.rejected)
        )
        chosen, rejected = mask_shared_turns(chosen, rejected)
        found = Row("preference pairs", chosen, unused=pair.unused, keys=frozenset(row), rejected=rejected)
        if isinstance(read_options, RolloutReadOptions):
            keys, is_text = prompt_keys(row, read_options), _has_text_prompt(pair.fields)
            return replace(found, rejected=[], has_text_prompt=is_text, prompt_keys=keys)
        return found
    if not read_options.needs_reply and isinstance(read_options, RolloutReadOptions):
        return _read_prompt_fields(row, read_options, find_image, is_from_table=is_from_table)
    fields, unused = _find_parsed_fields(row, read_options, is_from_table=is_from_table)
    if not fields:
        return None
    if "text" in fields:
        return _read_document(row, fields, unused)
    if "messages" in fields:
        turns = read_turns(fields["messages"], read_options, unused)
    else:
        turns = read_prompt_and_response(fields, read_options, unused)
    if not read_options.needs_reply and turns and turns[-1].role == "assistant" and turns[-1].is_empty:
        turns.pop()
    if "messages" in fields and _is_only_replies(turns, fields):
        text = "\n".join(turn.content for turn in turns if turn.role == "assistant")
        return Row("assistant turns alone, as a document", document=text, unused=unused, keys=frozenset(row))
    return Row(
        _format_name(row, fields),
        _to_messages(turns, fields, read_options, find_image),
        unused=unused,
        keys=frozenset(row),
    )


def _read_prompt_fields(
    row: dict[str, Any], read_options: ReadOptions, find_image: FindImage, *, is_from_table: bool
) -> Row | None:
    """Read a row as a prompt. Its messages end in its reference, if it has one, and so do those of a document."""
    columns, remarks = PromptColumns.of(row, read_options), list[str]()
    read_options = columns.read_options
    fields, unused = _find_parsed_fields(columns.row, read_options, is_from_table=is_from_table)
    if not fields:
        return None
    unused = [key for key in (*unused, *(key for key in row if key not in columns.row)) if key != columns.reference]
    if "text" in fields:
        found, turns = _read_document(row, fields, unused), []
    elif "messages" in fields:
        turns = read_turns(fields["messages"], read_options, unused)
        found = Row(_format_name(row, fields), unused=unused, keys=frozenset(row))
    else:
        turns = read_prompt(fields, read_options, unused)
        found = Row("prompt" if is_absent(row.get("instruction")) else "Alpaca", unused=unused, keys=frozenset(row))
    return found and replace(
        found,
        messages=_to_messages(columns.with_reference(turns, fields, remarks), fields, read_options, find_image),
        has_text_prompt=_has_text_prompt(fields),
        prompt_keys=prompt_keys(columns.row, read_options),
        remarks=tuple(remarks),
    )


def _has_text_prompt(fields: Fields) -> bool:
    return "messages" not in fields and not isinstance(fields.get("prompt"), list | dict)


def _find_parsed_fields(
    row: dict[str, Any], read_options: ReadOptions, *, is_from_table: bool
) -> tuple[Fields, list[str]]:
    """Return what `find_fields` does, with all that a table has done to the messages undone."""
    fields, unused = find_fields(row, read_options)
    if is_from_table:
        _parse_cells_of_messages(fields, read_options)
    if _has_filled_calls(fields.get("messages")):
        fields |= {key: without_table_nulls(fields[key]) for key in ("messages", "tools") if key in fields}
    return fields, unused


def _read_document(row: dict[str, Any], fields: Fields, unused: list[str]) -> Row | None:
    if image_list(fields.get("images"), "the row"):
        raise RowError(
            'it has an image and a "text", but no question. Add a "prompt", and rename "text" to "response".'
        )
    text = as_text(fields["text"], "the text")
    return Row("text", document=text, unused=unused, keys=frozenset(row)) if text.strip() else None


def _parse_cells_of_messages(fields: Fields, read_options: ReadOptions) -> None:
    """Parse a prompt and a response whose cells hold messages. After a plain prompt, a JSON response stays text."""
    for key in ("prompt", "response"):
        cell = fields.get(key)
        if not isinstance(cell, str) or not isinstance(parsed := parse_message_cell(cell, read_options), list):
            return
        fields[key] = parsed


def _has_filled_calls(messages: Any) -> bool:
    """Return whether the messages have been through a table, which gives the first one `"tool_calls": null`."""
    first = messages[0] if isinstance(messages, list) and messages else None
    return isinstance(first, dict) and first.get("tool_calls", ...) is None


def _format_name(row: dict[str, Any], fields: Fields) -> str:
    if "messages" not in fields:
        return "prompt and response" if is_absent(row.get("instruction")) else "Alpaca"
    first = fields["messages"][0] if isinstance(fields["messages"], list) else None
    return "ShareGPT" if isinstance(first, dict) and first.get("from") else "messages"


def _to_messages(turns: list[Turn], fields: Fields, read_options: ReadOptions, find_image: FindImage) -> list[Message]:
    """Check the turns, add the row's own system text, tools and images to them, and return the messages."""
    if len(turns) > MESSAGES:
        raise RowError(f"it has {len(turns):,} messages, over the limit of {MESSAGES:,}. Split the row.")
    refuse_prose(fields, "tools")
    system, tools = as_text(fields.get("system"), '"system"'), read_tools(fields.get("tools"), '"tools"')
    reads_tags = read_options.columns.get("images", "") is not None
    place_images(turns, image_list(fields.get("images"), "the row"), find_image, reads_tags=reads_tags)
    for number, turn in enumerate(turns, 1):
        _check_turn(turn, f"message {number}", turns[number - 2] if number > 1 else None)
    turns = _results_in_order_of_calls(_with_system(turns, system, tools))
    size = sum(len(turn.content) + len(turn.reasoning) for turn in turns)
    size += sum(len(str((turn.tools, turn.calls))) for turn in turns if turn.tools or turn.calls)
    if size > CONVERSATION_CHARACTERS:
        raise RowError(f"its text is over the limit of {CONVERSATION_CHARACTERS:,} characters. Split the row.")
    messages = []
    for t in turns:
        images = [Attachment(find_image(image), offset) for image, offset in t.images]
        messages.append(Message(t.role, t.content, t.metadata, t.tools, images, t.calls, t.reasoning, t.has_loss))
    return messages


def _is_only_replies(turns: list[Turn], fields: Fields) -> bool:
    """Return whether a row is only an assistant's plain text, which is how ms-swift writes a document."""
    if turns and turns[-1].role != "assistant":
        return False
    said = [turn for turn in turns if turn.role != "system" or turn.content.strip() or turn.tools]
    if not said or any(turn.role != "assistant" or turn.is_empty or not turn.has_loss for turn in said):
        return False
    beside = (fields.get("system"), fields.get("tools"), image_list(fields.get("images"), "the row"))
    extras = (turn.images or turn.calls or turn.tools or turn.metadata or turn.reasoning for turn in said)
    return all(is_absent(value) or value == "[]" for value in beside) and not any(extras)


def _use_or_refuse(row: Row, values: dict[str, Any], read_options: ReadOptions, find_image: FindImage) -> Row:
    """Fill the row's placeholders from its `objects`, and refuse any other unread key that changes what is learnt."""
    has_images = any(message.images for message in row.messages)
    if not (row.unused or has_images):
        return row
    unread = {key: values[key] for key in row.unused if key in values}
    replies = [message for message in row.messages if message.role == "assistant"]
    if has_placeholders(row.messages if "objects" in unread else replies if has_images else []):
        objects, is_whole = unread.pop("objects", None), read_options.needs_reply
        messages = fill_placeholders(row.messages, objects, is_whole=is_whole)
        rejected = row.rejected and fill_placeholders(row.rejected, objects, is_whole=False)
        row = replace(row, messages=messages, rejected=rejected, unused=[key for key in row.unused if key != "objects"])
    _refuse_unread_images(row, unread, values, read_options, find_image)
    if read_options.needs_reply:
        # Beside a document or a pair, a label is the text's class or the better side, and no verdict on a reply.
        if row.format != "text" and not row.rejected and row.label is None:
            _refuse_bad_reply(replies[-1].content if replies else "", unread, read_options)
        refuse_row_weight(unread)
        refuse_loss_switch(unread)
        refuse_media(unread)
        if has_images:
            refuse_boxes(unread)
    elif isinstance(read_options, RolloutReadOptions):
        refuse_media(unread)
        if read_options.has_rewards:
            return replace(row, unused=[key for key in row.unused if key not in values])
        refuse_row_weight(unread)
        refuse_loss_switch(unread)
    return row


def _refuse_bad_reply(reply: str, unread: dict[str, Any], read_options: ReadOptions) -> None:
    """Refuse a row that says that its reply is bad, in the column that the recipe names or in a usual one."""
    label = normalize_name(read_options.named_columns.get("label", ""))
    if label in unread and as_verdict(unread[label]) is False:
        raise bad_verdict(label, unread[label])
    reply_column = normalize_name(read_options.named_columns.get("response", ""))
    is_named = bool(reply_column) and reply_column not in usual_names("response")
    # A class is no sentence, unless a template has made one of it.
    is_sentence = FILLED not in reply_column and reply.rstrip().endswith(tuple(".!?。！？"))
    refuse_bad_verdict(unread, reply, may_be_class=is_named and not is_sentence)


def _refuse_unread_images(
    row: Row, unread: dict[str, Any], values: dict[str, Any], read_options: ReadOptions, find_image: FindImage
) -> None:
    """Refuse an image in a column that is not read, unless `data.columns.images` has decided against that column."""
    usual, named = usual_names("images"), read_options.columns.get("images", "")
    # A column with a usual name would be read anyway, so naming it, or another in its place, is a choice between them.
    if named is None or normalize_name(named) in usual:
        return
    used = {image.path for message in (*row.messages, *row.rejected) for image in message.images}
    for key, value in unread.items():
        if (named and key in usual) or not unread_image({key: value}, lambda name: is_image_file(name, find_image)):
            continue
        if not (used or named):
            raise RowError(
                f"it has an image in {brief(key)}, which would be left out. "
                "Set data.columns.images to that column, or to null to go on without the image."
            )
        if any(is_other_image(key, image, used, find_image) for image in image_list(value, "the row")):
            own = named or next((name for name in usual if not is_absent(values.get(name))), "")
            both = f', or set \'data.template.images=["{{{own}}}", "{{{key}}}"]\''
            raise RowError(
                f"it has another image in {brief(key)}, which would be left out. To use it, list all of the row's "
                f"images in one column{both if own in values and FILLED not in own else ''}. To go on without it, "
                f"remove that column{f', or set data.columns.images={own}' if own in usual else ''}."
            )


def _check_turn(turn: Turn, place: str, before: Turn | None) -> None:
    """Raise `RowError` if a turn is empty, holds what its role cannot, or does not fit after the turn `before`."""
    for what, value, roles, owner in (
        ("an image", turn.images, IMAGE_ROLES, "a user"),
        ("tools", turn.tools, ["system", "user"], "the system"),
        ("a tool call", turn.calls, ["assistant"], "an assistant"),
        ("reasoning", turn.reasoning, ["assistant"], "an assistant"),
    ):
        if value and turn.role not in roles:
            raise RowError(f'{place} has {what}, but its role is "{turn.role}". Move that to {owner} turn.')
    if turn.role in ("user", "assistant") and turn.is_empty:
        what = "question" if turn.role == "user" else "reply"
        raise RowError(f"{place} is an empty {what}. Fill it in, or remove the row.")
    if turn.role == "observation" and (not before or before.role not in ("assistant", "observation")):
        raise RowError(f"{place} is a tool's result, but no call comes before it. Add the call.")
    if turn.metadata and not re.fullmatch(r"[^\d\s]\S*", turn.metadata):
        raise RowError(
            f'the "metadata" of {place} is {brief(turn.metadata)}, but GLM reads a tool\'s name there. Remove it.'
        )


def _with_system(turns: list[Turn], system: str, tools: list[dict[str, Any]]) -> list[Turn]:
    """Open the conversation with one system turn that has both the system text and the tools, if there are any."""
    turns = [turn for turn in turns if turn.role != "system" or turn.content.strip() or turn.tools]
    first = turns.pop(0) if turns and turns[0].role == "system" else Turn("system")
    if not first.content and turns and turns[0].role == "system" and not turns[0].tools:
        first.content = turns.pop(0).content
    for key, beside, inside in (("system", system, first.content), ("tools", tools, first.tools)):
        if beside and inside and beside != inside:
            raise RowError(f'"{key}" is given beside the messages, and differently inside them. Keep one.')
    first.content, first.tools = first.content or system, first.tools or tools
    return [first, *turns] if first.content or first.tools else turns


def _results_in_order_of_calls(turns: list[Turn]) -> list[Turn]:
    """Sort tool results by their calls. OpenAI pairs them by an id, but the models' formats have only the order."""
    ordered: list[Turn] = []
    for role, group in groupby(turns, lambda turn: turn.role):
        run = list(group)
        if role == "observation" and all(turn.ids and turn.ids[0] in ordered[-1].ids for turn in run):
            run.sort(key=lambda turn: ordered[-1].ids.index(turn.ids[0]))
        ordered += run
    return ordered
