"""Make the model and the pictures, train through the `deepspeed` launcher, and compare answers before and after."""

import os
import subprocess
import sys
from pathlib import Path

from demo.pictures import COLOURS, QUESTION, SHAPES, WORDS, Picture, write_pictures
from demo.tiny_model import DECODER, ENCODER, write_model
from finetune.api import Model, Sampling, load
from finetune.console import finetune_command
from finetune.distributed.launcher import free_port

ROOT = Path(__file__).resolve().parent.parent
INPUTS, RUN = Path("runs/demo-inputs"), Path("runs/demo")
_SHOWN = 8


def main() -> int:
    """Run the demo, print the answers before and after training, and return the exit status."""
    print(f"Making a tiny GLM-4V and pictures of coloured shapes in {INPUTS}", flush=True)
    write_model(INPUTS / "model", DECODER | {"vision_config": ENCODER}, WORDS)
    write_pictures(INPUTS, "train", 1200)
    unseen = write_pictures(INPUTS, "unseen", 120)

    launcher = [
        sys.executable,
        "-m",
        "deepspeed.launcher.runner",
        "--quiet",
        "--num_gpus=2",
        f"--master_port={free_port()}",
    ]
    training = [str(ROOT / "finetune/train.py"), "--recipe", str(ROOT / "demo/recipe.yaml")]
    print("Training on 2 CPU ranks", flush=True)
    if status := subprocess.call([*launcher, *training], env=os.environ | {"DS_ACCELERATOR": "cpu"}):
        return status

    with load(RUN, device="cpu") as model:
        after = _answers(model, unseen)
        with model.base():
            before = _answers(model, unseen)
    print(f"\n{'unseen picture':<16}{'shows':<18}{'before':<16}after")
    for picture, old, new in list(zip(unseen, before, after, strict=True))[:_SHOWN]:
        print(f"{picture.path.name:<16}{picture.answer:<18}{_legible(old):<16}{_legible(new)}")
    print(f"\nGuessing among the {len(COLOURS) * len(SHAPES)} answers would get {1 / len(COLOURS) / len(SHAPES):.0%}.")
    for label, replies in (("before", before), ("after", after)):
        right = sum(reply == picture.answer for reply, picture in zip(replies, unseen, strict=True))
        print(f"Accuracy {label}: {right / len(unseen):.0%} ({right} of {len(unseen)} unseen pictures)")
    print(f"\nTo ask it yourself, run this, type `/image {unseen[0].path}`, and then `{QUESTION}`")
    print(finetune_command("chat", "--model", str(RUN)))
    return 0


def _answers(model: Model, pictures: list[Picture]) -> list[str]:
    """Ask the model about each picture. An answer that hit the token limit ends in '...'."""
    replies = model.generate([{"prompt": QUESTION, "image": picture.path} for picture in pictures], Sampling(6))
    return [reply.response + "..." * (reply.finish_reason != "stop") for reply in replies]


def _legible(reply: str) -> str:
    """Replace unprintable characters, because a random model answers in random bytes."""
    return "".join(character if " " <= character <= "~" else "?" for character in reply)


if __name__ == "__main__":
    sys.exit(main())
