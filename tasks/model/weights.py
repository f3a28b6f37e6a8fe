"""A decoder's weights as the safetensors files of a Hugging Face model."""

import json
from collections.abc import Iterator, Mapping

import safetensors.torch
import torch
from torch import Tensor

from tokenloom.configs.errors import RecipeError
from tokenloom.tasks.model.decoder import Decoder
from tokenloom.tasks.model.shape import Shape
from tokenloom.tasks.model.sources import ModelSource, read_shape, weight_files


def dump_weights(weights: Mapping[str, Tensor]) -> bytes:
    return safetensors.torch.save({name: each.cpu() for name, each in named(weights).items()}, {"format": "pt"})


def named(weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Under the names that Hugging Face's files have."""
    return {name if name.startswith("lm_head.") else f"model.{name}": each for name, each in weights.items()}


def safetensors_parts(tensors: Mapping[str, Tensor]) -> Iterator[bytes | memoryview]:
    """A file of fp32 tensors, straight from their own memory. The library would first copy all of them, twice."""
    entries: dict[str, object] = {"__metadata__": {"format": "pt"}}
    end = 0
    for name, each in tensors.items():
        assert each.dtype == torch.float32
        entries[name] = {"dtype": "F32", "shape": each.shape, "data_offsets": [end, end := end + each.nbytes]}
    header = json.dumps(entries).encode()
    header += b" " * (-len(header) % 8)
    yield len(header).to_bytes(8, "little") + header
    yield from (each.detach().cpu().flatten().numpy().data for each in tensors.values())


def parse_weights(data: bytes) -> dict[str, Tensor]:
    return {name.removeprefix("model."): tensor for name, tensor in safetensors.torch.load(data).items()}


def read_decoder(source: ModelSource, shape: Shape | None = None) -> Decoder:
    """The source's model, in fp32 on the CPU. `shape` may give it a longer context or more tokens."""
    stored = read_shape(source)
    with torch.device("meta"):
        model = Decoder(shape or stored)
    weights: dict[str, Tensor] = {}
    try:
        for file in weight_files(source):
            # Copies, since a tensor within the file's bytes is not aligned, and that can change a product's rounding.
            parsed = parse_weights(source.read_model(file)[file])
            weights |= {name: each.to(torch.float32, copy=True) for name, each in parsed.items()}
        # Some files repeat a tied head, and old ones hold the rotary frequencies.
        spare = ("inv_freq", "lm_head.weight") if stored.tie_embeddings else ("inv_freq",)
        weights = {name: each for name, each in weights.items() if not name.endswith(spare)}
        if added := model.shape.vocab_size - stored.vocab_size:
            for name in weights.keys() & {"embed_tokens.weight", "lm_head.weight"}:
                # A new token starts as the mean one, whose logit is never above the largest of the others.
                weights[name] = torch.cat([weights[name], weights[name].double().mean(0).float().expand(added, -1)])
        model.load_state_dict(weights, assign=True)
    except (safetensors.SafetensorError, RuntimeError) as error:
        if isinstance(error, RuntimeError) and "state_dict" not in str(error):
            raise
        raise RecipeError(
            f"The starting model's weights are damaged, or do not fit its config.json: "
            f"{' '.join(str(error).split())[:300]} Download or save the model again."
        ) from None
    return model
