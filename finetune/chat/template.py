"""Labels for a conversation that a template renders, which match what generation will do."""

from collections.abc import Collection, Sequence
from itertools import accumulate, groupby

from finetune.chat.jinja import Template, Turn
from finetune.chat.messages import IGNORE_INDEX, UNLIMITED, Message, RowError, Tokens
from finetune.chat.tokenizer import Memo, Tokenizer
from finetune.config.schema import Thinking
from finetune.errors import brief

_PARTS = {"content": "text", "metadata": "tool call", "tool_calls": "tool call", "tools": "tools"}


class TemplateFormat:
    """A reply is everything after the generation prompt, up to and including the token that ends the turn."""

    def __init__(self, tokenizer: Tokenizer, source: str, stop_ids: Sequence[int], thinking: Thinking = True) -> None:
        self._tokenizer, self._template, self._thinking = tokenizer, Template(tokenizer, source, thinking), thinking
        # GLM-4.1V also stops at </answer>. A server that knows only the usual stop tokens needs one after it.
        self._stop_ids = [token for token in stop_ids if token != tokenizer.special_tokens.get("</answer>")] or stop_ids
        self._known_to_render: set[tuple[str, str]] = set()
        self.keeps_reasoning, self.names_calls = self._template.keeps_reasoning, self._template.names_calls

    @property
    def teaches_thinking_off(self) -> bool:
        if not (self._thinking and self._template.has_switch):
            return False
        turns = [self._template.turn(Message(role, "?")) for role in ("user", "assistant")]
        on, off = (self._template.render(turns, thinks=thinks) for thinks in (self._thinking is True, False))
        return on == off and not on.startswith(self._template.render(turns[:1], thinks=True, generation_prompt=True))

    def prompt(self, messages: Sequence[Message]) -> Tokens:
        turns = [self._template.turn(message) for message in self._template.adapt(messages)]
        tokens = Tokens()
        tokens.add(self._ids(turns, {}, thinks=bool(self._thinking), generation_prompt=True))
        return tokens

    def encode(self, messages: Sequence[Message], limit: int = UNLIMITED) -> list[Tokens]:
        """One sequence if the template leaves every reply as the model wrote it. Otherwise, one for each user turn."""
        messages = self._template.adapt(messages)
        turns = [self._template.turn(message) for message in messages]
        self._check_nothing_is_dropped(turns)
        memo: Memo = {}
        replies = [index for index, message in enumerate(messages) if message.supervised]
        questions = list(accumulate(message.role == "user" for message in messages))
        rounds = [list(group) for _, group in groupby(replies, questions.__getitem__)]

        def thinks(indices: list[int]) -> bool:
            return any(messages[index].thinks for index in indices) if self._thinking == "mixed" else self._thinking

        if len(set(map(thinks, rounds))) == 1:
            whole = self._sequences(turns, replies, thinks(replies), memo, limit)
            if len(whole) == 1 or len(rounds) == 1:
                return whole
        sequences = []
        for indices in rounds:
            sequences += self._sequences(turns[: indices[-1] + 1], indices, thinks(indices), memo, limit)
            if len(sequences[-1].input_ids) > limit:
                break
        return sequences

    def _sequences(self, turns: list[Turn], replies: list[int], thinks: bool, memo: Memo, limit: int) -> list[Tokens]:
        """All the turns with loss on `replies`, after a sequence for each of those that the template rewrites there."""
        if replies[-1] == len(turns) - 1:
            shared, replies = self._ending_in_reply(turns, memo, thinks), replies[:-1]
        else:
            shared = Tokens()
            shared.add(self._ids(turns, memo, thinks=thinks))
        apart = []
        for index in replies:
            turn = self._ending_in_reply(turns[: index + 1], memo, thinks)
            goes_on = turns[index + 1]["role"] == "assistant"
            # GLM-5.1 writes an earlier reply that has no reasoning as it would with thinking off. That loses nothing.
            if not self._mark(turn, shared, goes_on) and not (
                self._template.has_switch
                and self._mark(self._ending_in_reply(turns[: index + 1], memo, False), shared, goes_on)
            ):
                apart.append(turn)
            if len(turn.input_ids) > limit:
                break
        return [*apart, shared] if shared.supervised else apart

    def _check_nothing_is_dropped(self, turns: list[Turn]) -> None:
        """A template passes over the roles and keys that it does not know. Each pair of them is tried once."""
        render = self._template.render
        for index, turn in enumerate(turns):
            role, before, after = turn["role"], turns[:index], turns[index + 1 :]
            if role in ("tool", "observation") and not turn["content"] and render(before + after) == render(turns):
                raise RowError('the chat template leaves out an empty tool result. Give it some text, such as "ok".')
            for key, wording in _PARTS.items():
                if (value := turn.get(key)) and (role, key) not in self._known_to_render:
                    changed = turn | {key: f"{value}." if isinstance(value, str) else value * 2}
                    if render([*before, changed, *after]) == render(turns):
                        raise RowError(
                            f"the model's chat template leaves out the {wording} of a turn "
                            f"({role}: {brief(value, 40)}). Remove that, or set model.chat_template to another."
                        )
                    self._known_to_render.add((role, key))

    def _ending_in_reply(self, turns: list[Turn], memo: Memo, thinks: bool) -> Tokens:
        """A conversation that ends in an assistant turn, with that turn supervised."""
        ids = self._ids(turns, memo, thinks=thinks)
        prompt = self._ids(turns[:-1], memo, thinks=thinks, generation_prompt=True)
        if ids[: len(prompt)] != prompt and self._template.has_switch:
            # GLM-4.7 writes a reply that has no reasoning after the prompt that turns thinking off.
            other = self._ids(turns[:-1], memo, thinks=False, generation_prompt=True)
            prompt = other if ids[: len(other)] == other else prompt
        if (start := _common_start(prompt, ids)) in (0, len(ids)):
            raise RowError("the model's chat template gives a reply no place after its prompt. Check the roles' order.")
        end = min((ids.index(stop, start) + 1 for stop in set(self._stop_ids).intersection(ids[start:])), default=None)
        if end is None:
            ids.append(self._closing_token(turns[-1]))
            end = len(ids)
        return Tokens(ids, [IGNORE_INDEX] * start + ids[start:end] + [IGNORE_INDEX] * (len(ids) - end))

    def _mark(self, turn: Tokens, shared: Tokens, goes_on: bool) -> bool:
        """Supervise an earlier turn inside the whole conversation, if the template left it there as it was."""
        last = next(index for index in reversed(range(len(turn.labels))) if turn.labels[index] != IGNORE_INDEX)
        start = last + 1 - turn.supervised
        # The role that follows decides which token ends the turn, and a second reply follows with no stop at all.
        endings: Collection[int] = self._tokenizer.special_tokens.values() if goes_on else self._stop_ids
        if (
            shared.input_ids[:last] != turn.input_ids[:last]
            or last >= len(shared.input_ids)
            or shared.input_ids[last] not in endings
        ):
            return False
        shared.labels[start : last + 1] = shared.input_ids[start : last + 1]
        return True

    def _closing_token(self, reply: Turn) -> int:
        """GLM templates have no end-of-turn token: the model stops by opening the next speaker's turn."""
        is_call = "metadata" in reply or "tool_calls" in reply
        next_role = self._tokenizer.special_tokens.get("<|observation|>" if is_call else "<|user|>")
        candidates = [next_role, self._tokenizer.eos, *self._stop_ids]
        return next(token for token in candidates if token is not None and token in self._stop_ids)

    def _ids(self, turns: list[Turn], memo: Memo, *, thinks: bool, generation_prompt: bool = False) -> list[int]:
        text = self._template.render(turns, thinks=thinks, generation_prompt=generation_prompt)
        return self._tokenizer.encode_pieces(self._template.pieces(text), memo)


def _common_start(first: list[int], second: list[int]) -> int:
    if second[: len(first)] == first:
        return len(first)
    return next((index for index, (a, b) in enumerate(zip(first, second, strict=False)) if a != b), len(second))
