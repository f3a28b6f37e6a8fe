"""A decoder's weights as the model.safetensors of a Hugging Face Llama."""

import safetensors.torch
import torch
from torch import Tensor

from tokenloom.storage.runs import RunFolder
from tokenloom.tasks.model.decoder import Decoder
from tokenloom.tasks.model.shape import Shape

WEIGHTS = "model.safetensors"


def dump_weights(model: Decoder) -> bytes:
    tensors = {
        name if name.startswith("lm_head.") else f"model.{name}": each for name, each in model.state_dict().items()
    }
    return safetensors.torch.save({name: each.cpu() for name, each in tensors.items()}, metadata={"format": "pt"})


def parse_weights(data: bytes) -> dict[str, Tensor]:
    return {name.removeprefix("model."): tensor for name, tensor in safetensors.torch.load(data).items()}


def read_decoder(folder: RunFolder) -> Decoder:
    """A stage's finished model, on the CPU."""
    files = folder.read_model("config.json", WEIGHTS)
    with torch.device("meta"):
        model = Decoder(Shape.from_config(files["config.json"]))
    model.load_state_dict(parse_weights(files[WEIGHTS]), assign=True)
    return model
