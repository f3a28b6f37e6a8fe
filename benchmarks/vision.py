"""Trains a vision model on generated pictures of shapes and of code, and asks it about new ones."""

import json
import random
import subprocess
from collections import defaultdict
from pathlib import Path
from typing import Any, NamedTuple

import torch
from PIL import Image, ImageDraw, ImageFont
from transformers import AutoProcessor, LlavaForConditionalGeneration

from benchmarks.harness import TOKENLOOM, run_parts
from tokenloom import load_recipe
from tokenloom.storage.runs import train_folder
from tokenloom.tasks.data.conversations import images_of, request_of
from tokenloom.tasks.model.sampler import DecoderSampler
from tokenloom.tasks.model.samples import Request, Sampling
from tokenloom.tasks.model.sources import read_vision_config
from tokenloom.tasks.model.vision import read_vision_decoder
from tokenloom.tasks.rewards.rates import pass_rate
from tokenloom.tasks.train.tokenizer_files import read_prompter

COLOURS = ("red", "green", "blue", "orange", "purple", "black")
SHAPES = ("circle", "square", "triangle", "cross")
OPERATORS = {"+": "plus", "-": "minus", "*": "times", "/": "over"}
NUMBERS = tuple("23456789")
CHOICES = {"colour": COLOURS, "shape": SHAPES, "operator": OPERATORS, "number": NUMBERS}
CAPTIONS, QUESTIONS, ASKED = 1000, 4000, 400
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


def train(out: Path, precision: str, seed: int) -> Path:
    write_set(out, "captions", CAPTIONS, captions=True)
    write_set(out, "questions", QUESTIONS)
    compute = {"threads": 1, "precision": precision}
    both = {"batch_rows": 16, "holdout": 0.02, "warmup": 0.05, "learning_rate": 1e-3, **compute}
    encoder = {"encoder": "facebook/dinov2-small", "image_size": 112}
    recipe = {
        "extends": "quickstart",
        "name": "pictures",
        "seed": seed,
        "pretrain": compute,
        "sft": compute,
        "rl": None,
        "evaluate": None,
        "vlm": {"dataset": {"files": "captions.json"}, **encoder, **both},
        "vlm_sft": {"dataset": {"files": "questions.json"}, "epochs": 3, **both},
    }
    (path := out / "pictures.yaml").write_text(json.dumps(recipe))
    subprocess.run([*TOKENLOOM, "run", path], check=True)
    return path


def accuracy(out: Path, precision: str = "auto", seed: int = 0) -> None:
    """Asks with the right images and with shuffled ones. OUT takes the pictures and the store."""
    torch.set_num_threads(1)
    torch.set_grad_enabled(False)
    folder = train_folder(load_recipe(train(out, precision, seed)), "vlm_sft")
    prompter, vision_config = read_prompter(folder), read_vision_config(folder)
    model = read_vision_decoder(folder, vision_config)
    sampler, records = DecoderSampler(model), write_set(out, "held-out", ASKED)

    def shown(record: dict, image: str) -> tuple[torch.Tensor, torch.Tensor]:
        request = request_of(record["conversations"][0]["value"], [image], str(out), vision_config.side)
        ids = torch.tensor(prompter.formatter.prompt(request, image_tokens=vision_config.tokens))
        return model.embed_images(ids, torch.tensor(images_of(request)[0].pixels).flatten())

    by_kind = defaultdict(list)
    for record in records:
        by_kind[record["kind"]].append(record)
    for kind, asked in by_kind.items():
        images, rates = [record["image"] for record in asked], []
        for order in (images, random.Random(0).sample(images, len(images))):
            right = []
            for record, image in zip(asked, order, strict=True):
                ids, image_embeds = shown(record, image)
                ((drawn,),) = sampler.sample(
                    [Request(tuple(ids.tolist()), (0,))], Sampling(12, 0, prompter.stop_ids), image_embeds
                )
                answer = prompter.decode(ids.tolist(), drawn.ids)
                right.append([drawn.stopped and answer == record["conversations"][1]["value"]])
            rates.append(pass_rate(right))
        print(
            f"{kind}: {rates[0]}, shuffled {rates[1]}, chance {1 / len(CHOICES[kind]):.1%}, of {len(asked)}", flush=True
        )

    theirs = LlavaForConditionalGeneration.from_pretrained(f"{folder.location}/model")
    processor, differences = AutoProcessor.from_pretrained(f"{folder.location}/model"), []
    for record in records[:4]:
        image, question = Image.open(out / record["image"]), record["conversations"][0]["value"][8:]
        turn = {"role": "user", "content": [{"type": "image", "image": image}, {"type": "text", "text": question}]}
        inputs = processor.apply_chat_template(
            [turn], add_generation_prompt=True, tokenize=True, return_dict=True, return_tensors="pt"
        )
        ids, image_embeds = shown(record, record["image"])
        ours = model.logits(model(ids[None], torch.arange(len(ids))[None], image_embeds=image_embeds))
        differences.append(float((ours - theirs(**inputs).logits).abs().max()))
    print(f"The largest difference from the logits of transformers: {max(differences):.1e}")


if __name__ == "__main__":
    run_parts(accuracy)
