"""The decoder, its Hugging Face folder and the sampler."""
