# MiniCoder: 506M parameters and 42M of input embeddings, on NanoCoder's mixture. The shards are built once and serve both.
extends: nanocoder
name: minicoder

model: {layers: 24, width: 1280, heads: 20, ffn_width: 3328}
