"""Loads a stage's model and optimizer state: from a checkpoint, or as the stage starts with them."""

import safetensors.torch
import torch

from tokenloom.storage.runs import Checkpoint
from tokenloom.tasks.common.rng import seed_of
from tokenloom.tasks.model.decoder import Decoder
from tokenloom.tasks.model.sources import WEIGHTS, ModelSource
from tokenloom.tasks.model.weights import parse_weights, read_decoder
from tokenloom.tasks.train.checkpoint import OPTIMIZER, RANDOM
from tokenloom.tasks.train.config import TrainSetup, Vision
from tokenloom.tasks.train.optim import Optimizers


def load_model(setup: TrainSetup, step: int) -> Decoder:
    """Returns the model after `step` steps of the stage, on the CPU."""
    if setup.vision:
        return _load_vision_model(setup, setup.vision, step)
    if setup.start and not step:
        return _starting_decoder(setup, setup.start)
    model = Decoder(setup.model_config)
    if step:
        model.load_state_dict(parse_weights(setup.folder.read_checkpoint(step, WEIGHTS)))
    else:
        model.initialize(seed_of(setup.seed, "weights"), setup.edition)
    return model


def _starting_decoder(setup: TrainSetup, start: ModelSource) -> Decoder:
    """Each added FIM token starts as the mean of the tokens that spell it, so that the three differ."""
    model = read_decoder(start, setup.model_config)
    for table in (model.embed_tokens.weight.data, model.head.data):
        for token, spelling in setup.fim_spellings.items():
            table[token] = table[list(spelling)].mean(0)
    return model


def _load_vision_model(setup: TrainSetup, vision: Vision, step: int) -> Decoder:
    from tokenloom.tasks.model.vision import add_encoder, read_vision_decoder  # an optional extra

    assert setup.start
    if vision.encoder and not step:
        decoder = _starting_decoder(setup, setup.start)
        model = add_encoder(decoder, vision.encoder.folder, vision.vision_config, seed_of(setup.seed, "projector"))
    else:
        source = Checkpoint(setup.folder, step) if step else setup.start
        model = read_vision_decoder(source, vision.vision_config, setup.model_config)
    model.train_only(vision.trains_decoder, vision.trains_encoder)
    return model


def load_state(setup: TrainSetup, step: int, optimizers: Optimizers, device: torch.device) -> None:
    """Restores the optimizer and random state. A stage that branches from a checkpoint takes up its optimizer."""
    torch.manual_seed(seed_of(setup.seed, "torch"))
    source = Checkpoint(setup.folder, step) if step else setup.start
    if isinstance(source, Checkpoint):
        optimizers.load_state(safetensors.torch.load(source.read_model(OPTIMIZER)[OPTIMIZER]))
    if step:
        random = safetensors.torch.load(setup.folder.read_checkpoint(step, RANDOM))
        torch.set_rng_state(random["cpu"])
        if device.type == "cuda" and "cuda" in random:
            torch.cuda.set_rng_state(random["cuda"], device)
