"""A decoder's dimensions, and their spelling in the config.json of a Llama, Qwen2 or Qwen3."""

import json
from dataclasses import dataclass
from typing import Any, Self

from tokenloom.configs.errors import RecipeError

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
# Keys that would change the mathematics, each with the one value that the decoder has.
_FIXED = {
    "hidden_act": "silu",
    "attention_bias": False,
    "mlp_bias": False,
    "use_sliding_window": False,
    "partial_rotary_factor": 1.0,
    "quantization_config": None,
}
_ROPE_TYPES = ("default", "linear", "llama3")


@dataclass(frozen=True)
class Shape:
    """Qwen2 adds biases to queries, keys and values. Qwen3 normalizes each head's queries and keys."""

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
    def _layer_matrices(self) -> int:
        return self.width * (2 * (self.heads + self.kv_heads) * self.head_width + 3 * self.ffn_width)

    @property
    def parameters(self) -> int:
        extra = {"qwen2": self.heads + 2 * self.kv_heads, "qwen3": 2}.get(self.family, 0) * self.head_width
        embeddings = self.vocab_size * self.width * (1 if self.tie_embeddings else 2)
        return self.layers * (self._layer_matrices + 2 * self.width + extra) + self.width + embeddings

    def flops_per_token(self, seq_len: int) -> int:
        """Forward and backward: six for each weight in a product, and causal attention over a whole row."""
        weights = self.layers * self._layer_matrices + self.vocab_size * self.width
        return 6 * weights + 6 * self.layers * self.heads * self.head_width * seq_len

    def to_config(self, end_of_text: int) -> bytes:
        config = {
            "architectures": [name for name, family in _FAMILIES.items() if family == self.family],
            "hidden_act": "silu",
            "dtype": "float32",
            "bos_token_id": end_of_text,
            "eos_token_id": end_of_text,
            **{theirs: getattr(self, ours) for ours, theirs in _CONFIG_KEYS.items()},
        }
        return json.dumps(config, indent=2).encode()

    @classmethod
    def from_config(cls, config: bytes) -> Self:
        """Raises `RecipeError` for a model that the decoder would compute wrongly."""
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
    if unsupported := unsupported + ["rope_type"] * (config["rope_type"] not in _ROPE_TYPES):
        raise RecipeError(
            f"its config.json has {unsupported[0]}: {json.dumps(config[unsupported[0]])}, which is not supported. "
            "Name a model without that."
        )
