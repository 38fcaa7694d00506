"""Draws the demo's data: pictures of one coloured shape, each labelled with its name."""

import json
import random
from dataclasses import dataclass
from pathlib import Path

from PIL import Image, ImageDraw

QUESTION = "What is this?"
COLOURS = {"red": (220, 40, 40), "green": (40, 180, 60), "blue": (50, 80, 230), "yellow": (230, 210, 40)}
SHAPES = ("circle", "triangle", "cross")
WORDS = ("What", " is", " this", *COLOURS, *(f" {shape}" for shape in SHAPES))
_SIDE = 112


@dataclass(frozen=True)
class Picture:
    """An image file and its right answer, such as 'red circle'."""

    path: Path
    answer: str


def write_pictures(folder: Path, name: str, count: int) -> list[Picture]:
    """Draw `count` pictures, and write their conversations to `name`.jsonl. Each name gives other pictures."""
    (folder / name).mkdir(parents=True, exist_ok=True)
    chance = random.Random(name)
    pictures, rows = [], []
    for index in range(count):
        colour, shape = chance.choice(list(COLOURS)), chance.choice(SHAPES)
        image = f"{name}/{index:04}.png"
        _draw(colour, shape, chance).save(folder / image)
        pictures.append(Picture(folder / image, f"{colour} {shape}"))
        turns = [
            {"role": "user", "content": QUESTION, "image": image},
            {"role": "assistant", "content": f"{colour} {shape}"},
        ]
        rows.append(json.dumps({"messages": turns}) + "\n")
    (folder / f"{name}.jsonl").write_text("".join(rows))
    return pictures


def _draw(colour: str, shape: str, chance: random.Random) -> Image.Image:
    """Draw one shape, with a random shade, background, size and position."""
    image = Image.new("RGB", (_SIDE, _SIDE), (chance.randint(0, 50),) * 3)
    fill = tuple(channel + chance.randint(-25, 25) for channel in COLOURS[colour])
    x, y = (_SIDE / 2 + chance.uniform(-8, 8) for _ in range(2))
    radius = chance.uniform(34, 46)
    canvas = ImageDraw.Draw(image)
    if shape == "circle":
        canvas.circle((x, y), radius, fill)
    elif shape == "triangle":
        canvas.polygon([(x, y - radius), (x - radius, y + radius), (x + radius, y + radius)], fill)
    else:
        for across, down in ((radius, radius / 4), (radius / 4, radius)):
            canvas.rectangle((x - across, y - down, x + across, y + down), fill)
    return image
