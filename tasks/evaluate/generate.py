"""Samples one text from a recipe's model, for `tokenloom generate`."""

import os
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from tokenloom.configs.evaluate import EvaluateBlock
from tokenloom.configs.schema import VISION_STAGES, Recipe
from tokenloom.errors import RecipeError
from tokenloom.storage.runs import TrainFolder, train_folder
from tokenloom.tasks.common.rng import sample_seed
from tokenloom.tasks.data.chat import Prompter
from tokenloom.tasks.data.conversations import images_of, request_of
from tokenloom.tasks.data.dataset import BadRecord
from tokenloom.tasks.evaluate.prompts import PromptBuilder
from tokenloom.tasks.model.decoder import Decoder
from tokenloom.tasks.model.devices import choose_device, sampling_precision
from tokenloom.tasks.model.sampler import DecoderSampler
from tokenloom.tasks.model.samples import Request, Sampling
from tokenloom.tasks.model.sources import read_vision_config
from tokenloom.tasks.model.weights import read_decoder
from tokenloom.tasks.train.start import finished_stage, require_vision
from tokenloom.tasks.train.tokenizer_files import read_prompter


def generate_text(
    recipe: Recipe,
    text: str,
    stage: str | None,
    max_new_tokens: int,
    temperature: float,
    seed: int,
    images: Sequence[str] = (),
    suffix: str | None = None,
) -> str:
    """Returns a sample from the newest model, unless `stage` names one. With a `suffix`, it is the middle."""
    stage = finished_stage(recipe, stage, bool(images))
    if images and stage not in VISION_STAGES:
        raise RecipeError(f"The {stage} model of {recipe.name} reads only text. Run `vlm` or `vlm_sft` for --image.")
    if images and suffix is not None:
        raise RecipeError("--suffix fills in code, and takes no --image. Leave one of them out.")
    text = text.encode(errors="replace").decode()
    folder, device = train_folder(recipe, stage), choose_device("auto")
    prompter = read_prompter(folder)
    if stage in VISION_STAGES:
        model, prompt, image_embeddings = _with_images(folder, prompter, text, images, device)
    else:
        model = read_decoder(folder).place_for_sampling(device, sampling_precision("auto", device))
        prompt, image_embeddings = tuple(prompter.encode(text).tolist()), None
    stop_ids = prompter.stop_ids
    if suffix is not None:
        builder, context = PromptBuilder.of(folder, EvaluateBlock()), model.config.context
        suffix, stop_ids = suffix.encode(errors="replace").decode(), builder.infill_stop_ids
        prompt = builder.infill_ids(text, suffix, context - min(max_new_tokens, context // 4))
    if (room := model.config.context - len(prompt)) < 1:
        raise RecipeError(
            f"The prompt has {len(prompt):,} tokens, and the model's context {model.config.context:,}. Shorten it."
        )
    sampling = Sampling(min(max_new_tokens, room), temperature, stop_ids)
    ((sample,),) = DecoderSampler(model).sample([Request(prompt, (sample_seed(seed),))], sampling, image_embeddings)
    if suffix is not None:
        return prompter.vocabulary.text_after(prompt[-1], sample.ids[: -1 if sample.stopped else None])
    return prompter.decode(prompt, sample.ids)


@torch.no_grad()
def _with_images(
    folder: TrainFolder, prompter: Prompter, text: str, images: Sequence[str], device: torch.device
) -> tuple[Decoder, tuple[int, ...], Tensor | None]:
    """Returns the vision model, the prompt's ids, and the embeddings of its images."""
    require_vision()
    from tokenloom.tasks.model.vision import read_vision_decoder

    vision_config = read_vision_config(folder)
    try:
        request = request_of(text, images, os.getcwd(), vision_config.side)
    except BadRecord as error:
        raise RecipeError(f"--image: {error}") from None
    model = read_vision_decoder(folder, vision_config).place(device, sampling_precision("auto", device))
    ids = torch.tensor(prompter.formatter.prompt(request, image_tokens=vision_config.tokens), device=device)
    pixels = np.frombuffer(bytearray().join(image.rgb for image in images_of(request)), np.uint8)
    ids, image_embeddings = model.embed_images(ids, torch.from_numpy(pixels).to(device))
    return model, tuple(ids.tolist()), image_embeddings
