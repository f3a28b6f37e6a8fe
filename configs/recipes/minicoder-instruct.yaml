# MiniCoder from the Hub to an RL-tuned model, with the later stages of `nanocoder-instruct`.
# It has the run's name and the model of `minicoder`, and so goes on from what that has stored.
extends: nanocoder-instruct
name: minicoder

model: {layers: 24, width: 1280, heads: 20, ffn_width: 3328}
