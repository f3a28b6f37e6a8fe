"""Generated pictures of shapes and of rendered code, with captions and with questions whose answers are in them."""

import json
import random
from pathlib import Path
from typing import Any, NamedTuple

from PIL import Image, ImageDraw, ImageFont

COLOURS = ("red", "green", "blue", "orange", "purple", "black")
SHAPES = ("circle", "square", "triangle", "cross")
OPERATORS = {"+": "plus", "-": "minus", "*": "times", "/": "over"}
NUMBERS = tuple("23456789")
_SIDE = 224


class Picture(NamedTuple):
    """`facts` holds a question and its answer by kind."""

    image: Image.Image
    caption: str
    facts: dict[str, tuple[str, str]]


def shape(draw: random.Random) -> Picture:
    image, colour, kind = _blank(draw), draw.choice(COLOURS), draw.choice(SHAPES)
    pen, r = ImageDraw.Draw(image), draw.randint(45, 85)
    x, y = draw.randint(r, _SIDE - r), draw.randint(r, _SIDE - r)
    if kind == "circle":
        pen.ellipse((x - r, y - r, x + r, y + r), colour)
    elif kind == "cross":
        pen.rectangle((x - r, y - r // 4, x + r, y + r // 4), colour)
        pen.rectangle((x - r // 4, y - r, x + r // 4, y + r), colour)
    else:
        pen.regular_polygon((x, y, r), 4 if kind == "square" else 3, draw.randint(-15, 15), colour)
    facts = {"colour": ("What colour is it?", colour), "shape": ("What shape is it?", kind)}
    return Picture(image, f"{colour} {kind}", facts)


def code(draw: random.Random) -> Picture:
    image, operator, number, name = _blank(draw), draw.choice(list(OPERATORS)), draw.choice(NUMBERS), draw.choice("xnk")
    text, font = f"y = {name} {operator} {number}", ImageFont.load_default(draw.randint(46, 52))
    ImageDraw.Draw(image).text((draw.randint(2, 16), draw.randint(10, 150)), text, "black", font, stroke_width=1)
    facts = {
        "operator": ("Which operator does the code use?", OPERATORS[operator]),
        "number": ("Which number does the code use?", number),
    }
    return Picture(image, f"{OPERATORS[operator]} {number}", facts)


def write_set(folder: Path, name: str, count: int, captions: bool = False) -> list[dict[str, Any]]:
    """Pictures that the name seeds, each with its caption or with one question, in LLaVA's layout."""
    draw, records = random.Random(name), []
    (folder / name).mkdir(parents=True, exist_ok=True)
    for number in range(count):
        picture, path = (code if number % 2 else shape)(draw), f"{name}/{number}.png"
        picture.image.save(folder / path)
        kind, (question, answer) = list(picture.facts.items())[number // 2 % 2]
        turns = [{"from": "human", "value": f"<image>\n{question}"}, {"from": "gpt", "value": answer}]
        records.append(
            {"image": path, **({"caption": picture.caption} if captions else {"kind": kind, "conversations": turns})}
        )
    (folder / f"{name}.json").write_text(json.dumps(records, indent=1))
    return records


def _blank(draw: random.Random) -> Image.Image:
    return Image.new("RGB", (_SIDE, _SIDE), tuple(draw.randint(215, 255) for _ in range(3)))
