"""A decoder's weights as the safetensors files of a Hugging Face model."""

import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

import safetensors.torch
import torch
from torch import Tensor

from tokenloom.errors import RecipeError
from tokenloom.tasks.model.config import ModelConfig
from tokenloom.tasks.model.decoder import Decoder
from tokenloom.tasks.model.sources import EMBEDDINGS, HEAD, ModelSource, read_model_config, weight_files

DECODER = "language_model."
"""What comes before the names of the decoder's weights in a vision stage's model."""
_TYPE_NAMES = {torch.float32: "F32", torch.bfloat16: "BF16", torch.int64: "I64", torch.uint8: "U8"}


def dump_weights(model: Decoder, weights: Mapping[str, Tensor] | None = None) -> bytes:
    """Returns a safetensors file of the model's own weights, or of a copy of them that was taken before."""
    on_host = {name: each.cpu() for name, each in (weights or model.state_dict()).items()}
    return safetensors.torch.save(model.file_names(on_host), {"format": "pt"})


def safetensors_parts(tensors: Mapping[str, Tensor], dtype: torch.dtype | None = None) -> Iterator[bytes | memoryview]:
    """Yields a file of tensors straight from their own memory. The library would first copy them all, twice.

    With a `dtype`, each is converted when its turn comes.
    """
    entries: dict[str, object] = {"__metadata__": {"format": "pt"}}
    start = 0
    for name, each in tensors.items():
        end = start + each.numel() * (dtype or each.dtype).itemsize
        entries[name] = {"dtype": _TYPE_NAMES[dtype or each.dtype], "shape": each.shape, "data_offsets": [start, end]}
        start = end
    header = json.dumps(entries).encode()
    header += b" " * (-len(header) % 8)
    yield len(header).to_bytes(8, "little") + header
    yield from (
        each.detach().to(dtype or each.dtype).cpu().flatten().view(torch.uint8).numpy().data
        for each in tensors.values()
    )


def parse_weights(data: bytes) -> dict[str, Tensor]:
    return {name.removeprefix("model."): tensor for name, tensor in safetensors.torch.load(data).items()}


def read_weights(source: ModelSource) -> dict[str, Tensor]:
    """Returns the weights in fp32, under the files' own names."""
    weights: dict[str, Tensor] = {}
    for file in weight_files(source):
        with _reporting_damage():
            parsed = safetensors.torch.load(source.read_model(file)[file])
        # Copies, since a tensor within the file's bytes is not aligned, and that can change a product's rounding.
        weights |= {name: each.to(torch.float32, copy=True) for name, each in parsed.items()}
    return weights


def read_decoder(source: ModelSource, config: ModelConfig | None = None) -> Decoder:
    """Returns the source's decoder, in fp32 on the CPU. `config` may give it a longer context or more tokens."""
    weights = read_weights(source)
    return decoder_of(within(DECODER, weights) or weights, read_model_config(source), config)


def within(prefix: str, weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {name.removeprefix(prefix): each for name, each in weights.items() if name.startswith(prefix)}


def decoder_of(weights: Mapping[str, Tensor], stored: ModelConfig, config: ModelConfig | None) -> Decoder:
    """Builds a decoder around weights of the `stored` config, with embeddings for any tokens that `config` adds."""
    with torch.device("meta"):
        model = Decoder(config or stored)
    if model.config.tie_embeddings and HEAD in weights:  # a file may hold tied weights under either name, or both
        weights = {EMBEDDINGS: weights[HEAD]} | {name: each for name, each in weights.items() if name != HEAD}
    # Old files hold the rotary frequencies.
    ours = {name.removeprefix("model."): each for name, each in weights.items() if not name.endswith("inv_freq")}
    if added := model.config.vocab_size - stored.vocab_size:
        for name in ours.keys() & {"embed_tokens.weight", "lm_head.weight"}:
            # A new token starts as the mean one, whose logit is never above the largest of the others.
            ours[name] = torch.cat([ours[name], ours[name].double().mean(0).float().expand(added, -1)])
    with _reporting_damage():
        model.load_state_dict(ours, assign=True)
    return model


@contextmanager
def _reporting_damage() -> Iterator[None]:
    try:
        yield
    except (safetensors.SafetensorError, RuntimeError) as error:
        if isinstance(error, RuntimeError) and "state_dict" not in str(error):
            raise
        raise RecipeError(
            f"The starting model's weights are damaged, or do not fit its config.json: "
            f"{' '.join(str(error).split())[:300]} Download or save the model again."
        ) from None
