"""Trains a vision model on generated pictures, and asks it about new ones: with the right images, and shuffled ones."""

import argparse
import json
import random
import subprocess
import sys
from collections import defaultdict
from pathlib import Path

import pictures
import torch
from PIL import Image
from transformers import AutoProcessor, LlavaForConditionalGeneration

from tokenloom import load_recipe
from tokenloom.storage.runs import run_folder
from tokenloom.tasks.data.conversations import images_of, request_of
from tokenloom.tasks.model.sampler import DecoderSampler
from tokenloom.tasks.model.samples import Request, Sampling
from tokenloom.tasks.model.sources import read_vision_config
from tokenloom.tasks.model.vision import read_vision_decoder
from tokenloom.tasks.rewards.rates import pass_rate
from tokenloom.tasks.train.tokenizer_files import read_prompter

CHOICES = {
    "colour": pictures.COLOURS,
    "shape": pictures.SHAPES,
    "operator": pictures.OPERATORS,
    "number": pictures.NUMBERS,
}


def train(options: argparse.Namespace) -> Path:
    pictures.write_set(options.folder, "captions", options.captions, captions=True)
    pictures.write_set(options.folder, "questions", options.questions)
    compute = {"threads": options.threads, "precision": options.precision}
    both = {"batch_rows": 16, "holdout": 0.02, "warmup": 0.05, "learning_rate": 1e-3, **compute}
    encoder = {"encoder": "facebook/dinov2-small", "image_size": 112}
    recipe = {
        "extends": "quickstart",
        "name": "pictures",
        "seed": options.seed,
        "pretrain": compute,
        "sft": compute,
        "rl": None,
        "evaluate": None,
        "vlm": {"dataset": {"files": "captions.json"}, **encoder, **both},
        "vlm_sft": {"dataset": {"files": "questions.json"}, "epochs": 3, **both},
    }
    (path := options.folder / "pictures.yaml").write_text(json.dumps(recipe))
    subprocess.run([sys.executable, "-P", "-m", "tokenloom", "run", path], check=True)
    return path


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="For the pictures and the store. A finished run is only asked.")
    parser.add_argument("--captions", type=int, default=1000)
    parser.add_argument("--questions", type=int, default=4000)
    parser.add_argument("--asked", type=int, default=400)
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--precision", choices=["auto", "bf16", "fp32"], default="auto")
    parser.add_argument("--seed", type=int, default=0, help="Of the weights and of the order of the data.")
    options = parser.parse_args()

    torch.set_num_threads(options.threads)
    folder = run_folder(load_recipe(train(options)), "vlm_sft")
    prompter, vision_config = read_prompter(folder), read_vision_config(folder)
    model = read_vision_decoder(folder, vision_config)
    sampler, records = DecoderSampler(model), pictures.write_set(options.folder, "held-out", options.asked)

    def shown(record: dict, image: str) -> tuple[torch.Tensor, torch.Tensor]:
        request = request_of(record["conversations"][0]["value"], [image], str(options.folder), vision_config.side)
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
                ids, seen = shown(record, image)
                ((drawn,),) = sampler.sample(
                    [Request(tuple(ids.tolist()), (0,))], Sampling(12, 0, prompter.stop_ids), seen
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
        image, question = Image.open(options.folder / record["image"]), record["conversations"][0]["value"][8:]
        turn = {"role": "user", "content": [{"type": "image", "image": image}, {"type": "text", "text": question}]}
        inputs = processor.apply_chat_template(
            [turn], add_generation_prompt=True, tokenize=True, return_dict=True, return_tensors="pt"
        )
        ids, seen = shown(record, record["image"])
        ours = model.logits(model(ids[None], torch.arange(len(ids))[None], image_embeds=seen))
        differences.append(float((ours - theirs(**inputs).logits).abs().max()))
    print(f"The largest difference from the logits of transformers: {max(differences):.1e}")


if __name__ == "__main__":
    main()
