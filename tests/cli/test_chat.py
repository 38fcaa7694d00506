"""`finetune chat`, through a real pseudo-terminal and through a pipe."""

import io
import json
import shutil
import signal
import sys
from types import SimpleNamespace

import pexpect
import pytest
import torch

from finetune.api import Sampling, load
from finetune.console import printable
from finetune.inference.chat import ChatSession
from tests.support.inference import finetune
from tests.support.native import write_native
from tests.support.runs import REFERENCE, ROOT

VISION = REFERENCE / "glm-4v"


def turn(role, content, **more):
    return {"role": role, "content": content, **more}


def shown(reply):
    return reply.response.rstrip("\ufffd").strip()


@pytest.mark.slow
def test_a_terminal_chat_with_an_image_and_an_interrupt_on_two_ranks(tmp_path):
    image = shutil.copy(VISION / "images/0.png", tmp_path / "my 图.png")
    with load(VISION / "model", VISION / "adapter") as model:
        with_image, without = model.generate([[turn("user", "这是什么", image=image)], "这是什么"], Sampling(12))
        with model.base():
            (of_base,) = model.generate(["这是什么"], Sampling(12))
    openings = [printable(shown(reply)).replace("\n", "\r\n") for reply in (with_image, without, of_base)]
    assert len(set(openings)) == 3
    assert all(len(reply.token_ids) == 12 for reply in (with_image, without, of_base))
    # With so long a context, a reply that never stops is still going when Ctrl-C comes.
    folder = shutil.copytree(VISION / "model", tmp_path / "model")
    (folder / "config.json").write_text(
        json.dumps(json.loads((folder / "config.json").read_text()) | {"seq_length": 99999})
    )

    flags = ["--model", folder, "--adapter", VISION / "adapter", "--tensor-parallel=2", "--max-new-tokens=20000"]
    command = ["-m", "finetune", "chat", *map(str, flags)]
    with pexpect.spawn(sys.executable, command, cwd=ROOT, timeout=300, encoding="utf-8", dimensions=(40, 400)) as chat:

        def enter(keys, answer):
            # The line editor turns bracketed paste on each time that it begins to read.
            chat.expect_exact("\x1b[?2004h")
            chat.send(f"{keys}\r")
            chat.expect_exact(answer)

        def interrupt():
            chat.sendintr()
            chat.expect_exact("Stopped.")

        enter("/image nothing.png", "There is no file nothing.png")
        enter(f"/image '{image}'", "goes with your next message")
        # A character is deleted, and another is put in front.
        enter("是什么x\x7f\x01这", openings[0])
        interrupt()
        enter(f"/image {image}", "one image in a conversation")
        enter("/clear", "forgotten")
        enter("\x1b[A" * 3, openings[1])
        interrupt()
        enter("/clear", "forgotten")
        chat.expect_exact("\x1b[?2004h")
        chat.send("never mind\x03")
        enter("/base", "The adapter is off")
        enter("这是什么", openings[2])
        interrupt()
        chat.expect_exact("\x1b[?2004h")
        chat.sendeof()
        chat.expect(pexpect.EOF)
        assert "Traceback" not in chat.before
    assert chat.exitstatus == 0


def piped(monkeypatch, capsys, text, *flags, status=0):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(text.encode())))
    finetune("chat", "--max-new-tokens", 6, *flags, status=status)
    return capsys.readouterr()


def test_piped_lines_are_a_conversation_with_a_system_prompt(monkeypatch, capsys):
    folder, opening = REFERENCE / "glm-4/model", [turn("system", "Be brief."), turn("user", "Hello")]
    with load(folder) as model:
        (first,) = model.generate([opening], Sampling(6))
        rest = [turn("assistant", first.content.rstrip("\ufffd")), turn("user", "/etc")]
        second, third = model.generate([[*opening, *rest], "Hello"], Sampling(6))
    script = "\ufeffHello\r\n\n//etc\n/system\n/clear\nHello"
    said = piped(monkeypatch, capsys, script, "--model", folder, "--system", "Be brief.")
    assert said.out == "".join(f"{shown(reply)}\n" for reply in (first, second, third))
    assert "takes only text" in piped(monkeypatch, capsys, "/image README.md\nHi", "--model", folder, status=2).err
    chatglm2 = ("--model", REFERENCE / "chatglm2/model", "--system", "Hi")
    assert "no such system prompt" in piped(monkeypatch, capsys, "", *chatglm2, status=2).err


def test_a_fixed_system_template_is_the_system_prompt(monkeypatch, capsys):
    flags = ("--model", REFERENCE / "glm-4/model")
    wanted, plain = (piped(monkeypatch, capsys, "Hi", *flags, *more).out for more in (["--system", "Be brief."], []))
    assert piped(monkeypatch, capsys, "Hi", *flags, "data.template.system=Be brief.").out == wanted != plain


def test_ctrl_c_ends_a_piped_chat(monkeypatch, capsys):
    monkeypatch.setattr(ChatSession, "ask", lambda *_: signal.raise_signal(signal.SIGINT) or iter(["So"]))
    assert piped(monkeypatch, capsys, "One\nTwo", "--model", REFERENCE / "glm-4/model", status=130).out == "So\n"


def test_a_full_context_forgets_the_oldest_turns(tmp_path, monkeypatch, capsys):
    write_native(tmp_path, "glm")
    said = piped(monkeypatch, capsys, ("x" * 100 + "\n") * 3 + "y" * 300, "--model", tmp_path, status=2)
    assert said.err.count("oldest turns are forgotten") == 1
    assert "leaves no room for a reply" in said.err


@pytest.mark.parametrize("case", ["glm-4", "chatglm3", "native"])
def test_no_piece_is_a_broken_character(tmp_path, case):
    """A model that is made to write this text, whose rare characters each take several tokens."""
    text = "龘 and 👩‍👩‍👧, 你好🎉"
    if case == "native":
        write_native(tmp_path, "glm")
    with load(tmp_path if case == "native" else REFERENCE / case / "model") as model:
        ids = [*model.processor.tokenizer.encode(text), model.processor.stop_ids[0]]
        assert any("\ufffd" in model.processor.tokenizer.decode([token]) for token in ids)
        for count in (len(ids), len(ids) - 2):
            script = SimpleNamespace(left=iter(ids))
            model.forward = lambda *_, script=script: torch.nn.functional.one_hot(torch.tensor([next(script.left)]))
            pieces = list(ChatSession(model, Sampling(count), []).ask("Hi", lambda: False))
            assert "".join(pieces) == (text if count == len(ids) else text[:-1])
            assert len(pieces) > 4
