"""A model's dimensions, and their spelling in Hugging Face's config files. Nothing here needs torch.

`ModelConfig` is the decoder's, as a Llama, Qwen2 or Qwen3. `VisionConfig` is the image encoder's, as in a LLaVA model.
"""

import json
from dataclasses import dataclass
from typing import Any, Self

from tokenloom.errors import RecipeError

_FAMILIES = {"LlamaForCausalLM": "llama", "Qwen2ForCausalLM": "qwen2", "Qwen3ForCausalLM": "qwen3"}
_CONFIG_KEYS = {
    "vocab_size": "vocab_size",
    "context": "max_position_embeddings",
    "layers": "num_hidden_layers",
    "width": "hidden_size",
    "heads": "num_attention_heads",
    "kv_heads": "num_key_value_heads",
    "head_width": "head_dim",
    "ffn_width": "intermediate_size",
    "rope_theta": "rope_theta",
    "rope_scaling": "rope_scaling",
    "tie_embeddings": "tie_word_embeddings",
    "norm_eps": "rms_norm_eps",
    "family": "model_type",
}
# Keys that would change the mathematics or the weights' file, each with the one value that the decoder has.
_FIXED = {
    "hidden_act": "silu",
    "attention_bias": False,
    "mlp_bias": False,
    "use_sliding_window": False,
    "partial_rotary_factor": 1.0,
    "quantization_config": None,
    "transformers_weights": None,
}
_ROPE_TYPES = ("default", "linear", "llama3")

PREPROCESSOR = "preprocessor_config.json"
FEATURE_LAYER = -2
"""As in LLaVA: an encoder's last layer has specialized in summing up the whole image."""

_SIGLIP, _CLIP = "siglip_vision_model", "clip_vision_model"
_KINDS = {"siglip": _SIGLIP, _SIGLIP: _SIGLIP, "clip": _CLIP, _CLIP: _CLIP, "vit": "vit", "dinov2": "dinov2"}
_PATCHES = {_CLIP: 32, "dinov2": 14}
_UNUSED = ("architectures", "id2label", "label2id", "torch_dtype", "dtype", "_name_or_path", "transformers_version")


@dataclass(frozen=True)
class ModelConfig:
    """A decoder's sizes. Qwen2 adds biases to queries, keys and values. Qwen3 normalizes queries and keys."""

    vocab_size: int
    context: int
    layers: int
    width: int
    heads: int
    kv_heads: int
    head_width: int
    ffn_width: int
    rope_theta: float = 10_000.0
    rope_scaling: dict[str, Any] | None = None
    tie_embeddings: bool = True
    norm_eps: float = 1e-5
    family: str = "llama"

    @property
    def layer_matrices(self) -> int:
        return self.width * (2 * (self.heads + self.kv_heads) * self.head_width + 3 * self.ffn_width)

    @property
    def parameters(self) -> int:
        extra = {"qwen2": self.heads + 2 * self.kv_heads, "qwen3": 2}.get(self.family, 0) * self.head_width
        embeddings = self.vocab_size * self.width * (1 if self.tie_embeddings else 2)
        return self.layers * (self.layer_matrices + 2 * self.width + extra) + self.width + embeddings

    def flops_per_token(self, seq_len: int) -> int:
        """Counts forward and backward: six for each weight in a product, and causal attention over a whole row."""
        weights = self.layers * self.layer_matrices + self.vocab_size * self.width
        return 6 * weights + 6 * self.layers * self.heads * self.head_width * seq_len

    def to_config(self, bos: int, eos: int) -> bytes:
        config = {
            "architectures": [name for name, family in _FAMILIES.items() if family == self.family],
            "hidden_act": "silu",
            "dtype": "float32",
            "bos_token_id": bos,
            "eos_token_id": eos,
            **{theirs: getattr(self, ours) for ours, theirs in _CONFIG_KEYS.items()},
        }
        return json.dumps(config, indent=2).encode()

    @classmethod
    def from_config(cls, config: bytes) -> Self:
        """Reads a config.json. Raises `RecipeError` for a model that the decoder would compute wrongly."""
        try:
            given = {key: value for key, value in json.loads(config).items() if value is not None}
            # `transformers` 5 keeps the base among the other rotary settings, and earlier versions keep it apart.
            rope = dict(given.get("rope_scaling") or given.get("rope_parameters") or {})
            rope["rope_type"] = rope.pop("type", None) or rope.get("rope_type", "default")
            _require_supported(given | rope)
            heads = given["num_attention_heads"]
            defaults = {
                "num_key_value_heads": heads,
                "head_dim": 128 if given["model_type"] == "qwen3" else given["hidden_size"] // heads,
                "tie_word_embeddings": False,
                "rms_norm_eps": 1e-6,
            }
            theta = float(rope.pop("rope_theta", given.get("rope_theta", 10_000)))
            scaling = None if rope["rope_type"] == "default" else rope
            values: dict[str, Any] = defaults | given | {"rope_theta": theta, "rope_scaling": scaling}
            return cls(**{ours: values[theirs] for ours, theirs in _CONFIG_KEYS.items()})
        except KeyError as error:
            raise RecipeError(f"its config.json lacks {error}. Save the model again with `transformers`.") from None
        except (json.JSONDecodeError, UnicodeDecodeError, AttributeError) as error:
            raise RecipeError(f"its config.json is not a JSON object ({error}). Restore that file.") from None


def _require_supported(config: dict[str, Any]) -> None:
    names = config.get("architectures", [])
    if config.get("model_type") not in _FAMILIES.values() or set(names) - set(_FAMILIES):
        raise RecipeError(
            f"its architecture is {', '.join(names) or config.get('model_type', 'not named')}, which is not "
            f"supported. Name a model that is one of {', '.join(_FAMILIES)}."
        )
    unsupported = [key for key, value in _FIXED.items() if config.get(key, value) != value]
    if config["rope_type"] not in _ROPE_TYPES:
        unsupported.append("rope_type")
    if unsupported:
        raise RecipeError(
            f"its config.json has {unsupported[0]}: {json.dumps(config[unsupported[0]])}, which is not supported. "
            "Name a model without that."
        )


@dataclass(frozen=True)
class VisionConfig:
    """An image is scaled to a square of `side` pixels, and its channels are standardized by `mean` and `deviation`."""

    encoder: dict[str, Any]
    side: int
    mean: tuple[float, ...]
    deviation: tuple[float, ...]
    image_id: int

    @property
    def tokens(self) -> int:
        """The tokens that an image takes in a row."""
        return (self.side // self.encoder["patch_size"]) ** 2

    @property
    def class_tokens(self) -> int:
        """The encoder's outputs before those of the patches."""
        return int(self.encoder["model_type"] != _SIGLIP)

    @classmethod
    def of_encoder(cls, config: bytes, preprocessor: bytes, image_id: int, side: int | None) -> Self:
        """Reads the files of an encoder that is to be added to a decoder."""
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
        """Reads back what `files` wrote."""
        model, scaling = json.loads(config), json.loads(preprocessor)
        mean, deviation = tuple(scaling["image_mean"]), tuple(scaling["image_std"])
        return cls(model["vision_config"], scaling["size"]["height"], mean, deviation, model["image_token_index"])

    def files(self, model_config: ModelConfig, bos: int, eos: int, image_token: str) -> dict[str, bytes]:
        """Returns the config files with which `transformers` loads the model as a LLaVA."""
        strategy = {"vision_feature_select_strategy": "default" if self.class_tokens else "full"}
        files = {
            "config.json": {
                "architectures": ["LlavaForConditionalGeneration"],
                "model_type": "llava",
                "dtype": "float32",
                "text_config": json.loads(model_config.to_config(bos, eos)),
                "vision_config": self.encoder,
                "tie_word_embeddings": model_config.tie_embeddings,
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


def encoder_config(config: bytes) -> dict[str, Any]:
    """Returns the vision half of a model's config.json. Raises `RecipeError` for a kind that is not supported."""
    try:
        given = json.loads(config)
        kind = given.get("model_type")
    except (ValueError, AttributeError) as error:
        raise RecipeError(f"its config.json is not a JSON object ({error}). Restore that file.") from None
    if kind not in _KINDS:
        raise RecipeError(f"its model_type is {kind}, which is not supported. Name a SigLIP, CLIP, ViT or DINOv2.")
    vision = {key: value for key, value in given.get("vision_config", given).items() if key not in _UNUSED}
    return {"image_size": 224, "patch_size": _PATCHES.get(_KINDS[kind], 16)} | vision | {"model_type": _KINDS[kind]}


def round_up(number: int, step: int) -> int:
    return (number + step - 1) // step * step
