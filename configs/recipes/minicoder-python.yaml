# MiniCoder for Python: the size of `minicoder`, on the shards and stages of `nanocoder-python`.
extends: nanocoder-python
name: minicoder-python

model: {layers: 24, width: 1280, heads: 20, kv_heads: 5, ffn_width: 3968}
