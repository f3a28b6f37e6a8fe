"""How a model sees: its encoder's dimensions, and their spelling in a LLaVA model's files. Nothing here needs torch."""

import json
from dataclasses import dataclass
from typing import Any, Self

from tokenloom.configs.errors import RecipeError
from tokenloom.tasks.model.shape import Shape

PREPROCESSOR = "preprocessor_config.json"
FEATURE_LAYER = -2
"""As in LLaVA: an encoder's last layer has specialized in summing up the whole image."""

_SIGLIP, _CLIP = "siglip_vision_model", "clip_vision_model"
_KINDS = {"siglip": _SIGLIP, _SIGLIP: _SIGLIP, "clip": _CLIP, _CLIP: _CLIP, "vit": "vit", "dinov2": "dinov2"}
_PATCHES = {_CLIP: 32, "dinov2": 14}
_UNUSED = ("architectures", "id2label", "label2id", "torch_dtype", "dtype", "_name_or_path", "transformers_version")


def encoder_config(config: bytes) -> dict[str, Any]:
    """The vision half of a model's config.json. Raises `RecipeError` for a kind that is not supported."""
    try:
        given = json.loads(config)
        kind = given.get("model_type")
    except (ValueError, AttributeError) as error:
        raise RecipeError(f"its config.json is not a JSON object ({error}). Restore that file.") from None
    if kind not in _KINDS:
        raise RecipeError(f"its model_type is {kind}, which is not supported. Name a SigLIP, CLIP, ViT or DINOv2.")
    vision = {key: value for key, value in given.get("vision_config", given).items() if key not in _UNUSED}
    return {"image_size": 224, "patch_size": _PATCHES.get(_KINDS[kind], 16)} | vision | {"model_type": _KINDS[kind]}


@dataclass(frozen=True)
class Sight:
    """An image is scaled to a square of `side` pixels, and its channels are standardized by `mean` and `deviation`."""

    encoder: dict[str, Any]
    side: int
    mean: tuple[float, ...]
    deviation: tuple[float, ...]
    image_id: int

    @property
    def tokens(self) -> int:
        """The places that an image takes in a row."""
        return (self.side // self.encoder["patch_size"]) ** 2

    @property
    def class_tokens(self) -> int:
        """The encoder's outputs before those of the patches."""
        return int(self.encoder["model_type"] != _SIGLIP)

    @classmethod
    def of_encoder(cls, config: bytes, preprocessor: bytes, image_id: int, side: int | None) -> Self:
        encoder, scaling = encoder_config(config), json.loads(preprocessor)
        own, patch = encoder["image_size"], encoder["patch_size"]
        if encoder["model_type"] == "dinov2":  # it fits its position embeddings to any size
            own = side or 224
        if side not in (None, own) or (side and side % patch):
            sizes = f"a multiple of {patch}" if encoder["model_type"] == "dinov2" else own
            raise RecipeError(f"it cannot take images of {side} pixels a side. Set `image_size` to {sizes}.")
        mean, deviation = (tuple(scaling.get(key) or (0.5,) * 3) for key in ("image_mean", "image_std"))
        return cls(encoder, own, mean, deviation, image_id)

    @classmethod
    def of_llava(cls, config: bytes, preprocessor: bytes) -> Self:
        model, scaling = json.loads(config), json.loads(preprocessor)
        mean, deviation = tuple(scaling["image_mean"]), tuple(scaling["image_std"])
        return cls(model["vision_config"], scaling["size"]["height"], mean, deviation, model["image_token_index"])

    def files(self, shape: Shape, end_of_text: int, image_token: str) -> dict[str, bytes]:
        strategy = {"vision_feature_select_strategy": "default" if self.class_tokens else "full"}
        files = {
            "config.json": {
                "architectures": ["LlavaForConditionalGeneration"],
                "model_type": "llava",
                "dtype": "float32",
                "text_config": json.loads(shape.to_config(end_of_text)),
                "vision_config": self.encoder,
                "tie_word_embeddings": shape.tie_embeddings,
                "image_token_index": self.image_id,
                "image_seq_length": self.tokens,
                "projector_hidden_act": "gelu",
                "vision_feature_layer": FEATURE_LAYER,
                **strategy,
            },
            PREPROCESSOR: {
                "image_processor_type": "SiglipImageProcessor",  # it scales without cropping, for any encoder
                "size": {"height": self.side, "width": self.side},
                "resample": 3,
                "do_convert_rgb": True,
                "image_mean": self.mean,
                "image_std": self.deviation,
            },
            "processor_config.json": {
                "processor_class": "LlavaProcessor",
                "image_token": image_token,
                "patch_size": self.encoder["patch_size"],
                "num_additional_image_tokens": self.class_tokens,
                **strategy,
            },
        }
        return {name: json.dumps(values, indent=2).encode() for name, values in files.items()}
