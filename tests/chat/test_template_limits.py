"""Templates that raise or never end, and the work of labelling a long conversation."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from finetune.chat import jinja, template
from finetune.chat.messages import Call, Message
from finetune.chat.template import TemplateFormat
from finetune.models.hf.tokenizer import HFTokenizer
from tests.chat.test_published_templates import TAGS
from tests.support.data import TEXT_MODEL, chat, refusal, write
from tests.support.native import TEMPLATE, expected_tokens, write_tokenizer

STOPS = ("<|endoftext|>", "<|user|>", "<|observation|>")
CALLING = TEMPLATE.replace("{{ m.content }}", "{{ m.content }}{{ m.tool_calls }}")
# These render a turn differently by where it is in the conversation.
ODD_TEMPLATES = {
    "numbered": CALLING.replace("\n", "{{ loop.index }}\n"),
    "forgetful": CALLING.replace("{{ m.content }}", "{{ m.content if loop.revindex < 12 else '-' }}"),
    "counting": CALLING.replace("<sop>", "<sop>{{ messages | length > 14 }}"),
}


def format_of(folder, source):
    oracle = write_tokenizer(folder, source, TAGS)
    tokenizer = HFTokenizer(folder, source)
    return TemplateFormat(tokenizer, source, list(map(tokenizer.special_token_id, STOPS))), oracle


def refused(tmp_path, source):
    path = write(tmp_path / "template.jinja", source + TEMPLATE)
    return refusal(write(tmp_path / "a.jsonl", [chat("a", "b")] * 2), TEXT_MODEL, f"model.chat_template={path}")


@pytest.mark.parametrize(
    ("code", "reason"),
    [
        ("{{ 1 // (messages | length * 0) }}", "by zero"),
        ("{% for i in range(10 ** 9) %}{% endfor %}", "Range too big"),
        ("{{ raise_exception('No\x1b[2J thanks') }}", r"No\x1b[2J thanks"),
    ],
)
def test_a_template_that_raises_names_the_row_and_its_own_line(tmp_path, code, reason):
    message = refused(tmp_path, f"{{# first #}}\n{code}")
    assert all(part in message for part in ("a.jsonl:1: ", "at its line 2", reason, "model.chat_template"))


@pytest.mark.parametrize(
    "code",
    [
        "{% for i in range(99999) %}{% for j in range(99999) %}{% endfor %}{% endfor %}",
        "{% macro f(n) %}{% if n %}{{ f(n - 1) }}{{ f(n - 1) }}{% endif %}{% endmacro %}{{ f(60) }}",
    ],
)
def test_a_template_that_never_ends_is_refused_once(tmp_path, monkeypatch, code):
    monkeypatch.setattr(jinja, "RENDER_SECONDS", 0.2)
    assert refused(tmp_path, code).count("seems to loop for ever") == 1


@pytest.mark.parametrize("name", [None, "GLM-4.5", "GLM-5.1"])
def test_ten_times_the_turns_cost_about_ten_times_the_rendering(request, tmp_path, monkeypatch, name):
    source = (request.getfixturevalue("published") / name / "chat_template.jinja").read_text() if name else TEMPLATE
    (chat_format, oracle), rendered, render = format_of(tmp_path, source), [], jinja.Template.render

    def counting(self, turns, **options):
        rendered[-1] += len(turns)
        return render(self, turns, **options)

    monkeypatch.setattr(jinja.Template, "render", counting)
    for count in (30, 300):
        rendered.append(0)
        texts = [str(number) for number in range(count)]
        (tokens,) = chat_format.encode([Message(**message) for message in chat(*texts)["messages"]])
        assert name or tokens == expected_tokens(oracle, texts)
    assert rendered[1] < 12 * rendered[0]


_reply = st.builds(
    Message,
    st.just("assistant"),
    st.sampled_from(["a", "bb"]),
    reasoning=st.sampled_from(["", "", "", "R"]),
    has_loss=st.sampled_from([True, True, True, False]),
)
_CALL = [Message("assistant", "", calls=[Call("f", {})]), Message("observation", "O")]
_before_reply = st.sampled_from([[Message("user", "q")], [Message("user", "why")], _CALL, []])


@pytest.mark.parametrize("name", [*ODD_TEMPLATES, "GLM-4.5", "GLM-4.7-Flash", "GLM-5.1", "GLM-5.2"])
def test_excerpts_give_the_labels_that_rendering_everything_gives(request, tmp_path, name):
    source = ODD_TEMPLATES.get(name)
    source = source or (request.getfixturevalue("published") / name / "chat_template.jinja").read_text()
    chat_format, _ = format_of(tmp_path, source)
    # The first conversation is checked for turns that the template drops, so it must be one that is too short for that.
    chat_format.encode([Message("system", "s"), Message("user", "q"), *_CALL, Message("assistant", "a")])

    @settings(max_examples=15)
    @given(st.lists(st.tuples(_before_reply, _reply), min_size=6, max_size=12), st.sampled_from([90, 10**6]))
    def check(steps, limit):
        messages = [Message("system", "s"), Message("user", "q"), Message("assistant", "a")]
        messages += [message for before, reply in steps for message in (*before, reply)]
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(template, "_EXCERPT_TURNS", 10**6)
            wanted = chat_format.encode(messages, limit)
        assert chat_format.encode(messages, limit) == wanted

    check()


def test_a_conversation_that_is_split_is_labelled_only_once(tmp_path, monkeypatch):
    source = TEMPLATE.replace("{{ m.content }}", "{{ m.content if loop.last or m.role == 'user' else '-' }}")
    (chat_format, _), renderings, render = format_of(tmp_path, source), [], jinja.Template.render
    messages = [Message(**message) for message in chat(*"qa" * 40)["messages"]]
    chat_format.encode(messages[:2])

    def counting(self, turns, **options):
        renderings.append(len(turns))
        return render(self, turns, **options)

    monkeypatch.setattr(jinja.Template, "render", counting)
    assert len(chat_format.encode(messages)) == 40
    # Each sequence is rendered with its reply and without. Four renderings find out that the conversation is split.
    assert len(renderings) == 2 * 40 + 4
