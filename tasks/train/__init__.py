"""The training loop, and pretraining and SFT on it."""
