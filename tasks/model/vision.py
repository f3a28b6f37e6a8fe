"""A decoder with a vision encoder and a projector, and its weights as those of a LLaVA model.

Shapes: I images of S by S pixels, P patches of an image, W the decoder's width.
"""

import tempfile
from collections import OrderedDict
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
import transformers
from torch import Tensor, nn

from tokenloom.errors import RecipeError
from tokenloom.tasks.model.config import FEATURE_LAYER, ModelConfig, VisionConfig
from tokenloom.tasks.model.decoder import Decoder
from tokenloom.tasks.model.linear import Linear
from tokenloom.tasks.model.sources import WEIGHTS, ModelSource, read_model_config
from tokenloom.tasks.model.weights import DECODER, decoder_of, read_weights, within

_ENCODER, _PROJECTOR = "vision_tower.", "multi_modal_projector."

# It would draw bars, and list every weight of an encoder's text half, which is left out.
transformers.utils.logging.set_verbosity_error()
transformers.utils.logging.disable_progress_bar()


class VisionDecoder(Decoder):
    """Takes over the modules of a decoder, and adds an encoder and a two-layer projector."""

    def __init__(self, decoder: Decoder, encoder: Any, vision_config: VisionConfig) -> None:
        with torch.device("meta"):
            super().__init__(decoder.config)
        self.load_state_dict(decoder.state_dict(), assign=True)
        self.vision_config, self.vision_tower = vision_config, encoder.eval()
        width = self.config.width
        layers = OrderedDict(
            linear_1=Linear(encoder.config.hidden_size, width), act=nn.GELU(), linear_2=Linear(width, width)
        )
        self.multi_modal_projector = nn.Sequential(layers)
        self.register_buffer("scaling", torch.tensor([vision_config.mean, vision_config.deviation]), persistent=False)

    @property
    def blank(self) -> Tensor:
        """One black image, [1, S, S, 3]."""
        side = self.vision_config.side
        return torch.zeros(1, side, side, 3, dtype=torch.uint8, device=self.device)

    def embed_images(self, ids: Tensor, pixels: Tensor) -> tuple[Tensor, Tensor]:
        """Returns ids that number the image tokens past the vocabulary, and their embeddings [I * P, W] from RGB bytes.

        Without any image a blank one is encoded and not used, since every rank must have a gradient for the projector.
        """
        pixels = pixels.view(-1, *self.blank.shape[1:]) if len(pixels) else self.blank
        is_image = ids == self.vision_config.image_id
        numbers = is_image.flatten().cumsum(0).view_as(ids) + self.config.vocab_size - 1
        return ids.where(~is_image, numbers), self.multi_modal_projector(self._patches(pixels)).flatten(0, 1)

    def _patches(self, pixels: Tensor) -> Tensor:
        mean, deviation = self.get_buffer("scaling").float()
        values = ((pixels / 255 - mean) / deviation).permute(0, 3, 1, 2)
        with torch.autocast(self.device.type, torch.bfloat16, enabled=self.precision == torch.bfloat16):
            hidden = self.vision_tower(values, output_hidden_states=True).hidden_states[FEATURE_LAYER]
        return hidden[:, self.vision_config.class_tokens :].to(self.precision)

    def train_only(self, decoder: bool, encoder: bool) -> None:
        """Freezes the rest. The projector always learns, and of the encoder only what lies before its features can."""
        self.requires_grad_(decoder)
        self.multi_modal_projector.requires_grad_(True)
        weights = list(self.vision_tower.requires_grad_(encoder).parameters())
        if encoder:
            config = self.vision_tower.config
            self.encoder_shape = config.num_hidden_layers, config.hidden_size
            gradients = torch.autograd.grad(self._patches(self.blank).sum(), weights, allow_unused=True)
            for weight, gradient in zip(weights, gradients, strict=True):
                weight.requires_grad_(gradient is not None)

    def file_names(self, weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Returns the weights under LLaVA's names. The encoder's are as `transformers` saves them, which is stable."""
        ours = {name: each for name, each in weights.items() if not name.startswith((_ENCODER, _PROJECTOR))}
        with tempfile.TemporaryDirectory(prefix="tokenloom-") as folder:
            self.vision_tower.save_pretrained(folder, state_dict=within(_ENCODER, weights))
            encoder = safetensors.torch.load((Path(folder) / WEIGHTS).read_bytes())
        return {
            **{DECODER + name: each for name, each in super().file_names(ours).items()},
            **{_ENCODER + name: each for name, each in encoder.items()},
            **{name: each for name, each in weights.items() if name.startswith(_PROJECTOR)},
        }


def add_encoder(decoder: Decoder, folder: Path, vision_config: VisionConfig, seed: int) -> VisionDecoder:
    """Adds a pretrained encoder and a new projector, whose output starts at the size of the token embeddings."""
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        model = VisionDecoder(decoder, _load_encoder(vision_config, folder), vision_config)
    with torch.no_grad():
        scale = model.embed_tokens.weight.std() / model.multi_modal_projector(model._patches(model.blank)).std()
        for weight in model.multi_modal_projector[-1].parameters():
            weight.mul_(scale)
    return model


def read_vision_decoder(
    source: ModelSource, vision_config: VisionConfig, model_config: ModelConfig | None = None
) -> VisionDecoder:
    """Returns the model of a vision stage, in fp32 on the CPU."""
    weights = read_weights(source)
    decoder = decoder_of(within(DECODER, weights), read_model_config(source), model_config)
    model = VisionDecoder(
        decoder, _load_encoder(vision_config, None, state_dict=within(_ENCODER, weights)), vision_config
    )
    model.multi_modal_projector.load_state_dict(within(_PROJECTOR, weights))
    return model


def _load_encoder(vision_config: VisionConfig, folder: Path | None, **more: Any) -> Any:
    config = transformers.AutoConfig.for_model(**vision_config.encoder)
    kind: Any = transformers.MODEL_MAPPING[type(config)]
    try:
        encoder, found = kind.from_pretrained(
            folder, config=config, dtype=torch.float32, output_loading_info=True, **more
        )
        if missing := sorted(name for name in found["missing_keys"] if not name.startswith(("pooler.", "head."))):
            raise ValueError(f"it lacks {missing[0]}")
    except (OSError, ValueError, RuntimeError, safetensors.SafetensorError) as error:
        raise RecipeError(
            f"The vision encoder's weights are damaged, or do not fit its config.json: {str(error)[:300].rstrip('.')}. "
            "Download or save the encoder again."
        ) from None
    for weight in encoder.parameters():  # as a decoder's are, so that none lies unaligned within a file
        weight.data = weight.data.clone()
    return encoder
