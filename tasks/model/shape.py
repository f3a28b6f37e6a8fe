"""A decoder's dimensions, and their spelling in a Llama config.json."""

import json
from dataclasses import dataclass
from typing import Self

from tokenloom.storage.runs import RunFolder

_CONFIG_KEYS = {
    "vocab_size": "vocab_size",
    "context": "max_position_embeddings",
    "layers": "num_hidden_layers",
    "width": "hidden_size",
    "heads": "num_attention_heads",
    "kv_heads": "num_key_value_heads",
    "ffn_width": "intermediate_size",
    "rope_theta": "rope_theta",
    "tie_embeddings": "tie_word_embeddings",
    "norm_eps": "rms_norm_eps",
}


@dataclass(frozen=True)
class Shape:
    vocab_size: int
    context: int
    layers: int
    width: int
    heads: int
    kv_heads: int
    ffn_width: int
    rope_theta: float = 10_000.0
    tie_embeddings: bool = True
    norm_eps: float = 1e-5

    @property
    def head_width(self) -> int:
        return self.width // self.heads

    @property
    def parameters(self) -> int:
        layer = self.width * (2 * self.width + 2 * self.kv_heads * self.head_width + 3 * self.ffn_width + 2)
        return self.layers * layer + self.width + self.vocab_size * self.width * (1 if self.tie_embeddings else 2)

    def to_config(self, end_of_text: int) -> bytes:
        config = {
            "architectures": ["LlamaForCausalLM"],
            "model_type": "llama",
            "hidden_act": "silu",
            "dtype": "float32",
            "bos_token_id": end_of_text,
            "eos_token_id": end_of_text,
            **{theirs: getattr(self, ours) for ours, theirs in _CONFIG_KEYS.items()},
        }
        return json.dumps(config, indent=2).encode()

    @classmethod
    def from_config(cls, config: bytes) -> Self:
        values = json.loads(config)
        return cls(**{ours: values[theirs] for ours, theirs in _CONFIG_KEYS.items()})


def read_shape(folder: RunFolder) -> Shape:
    return Shape.from_config(folder.read_model("config.json")["config.json"])
