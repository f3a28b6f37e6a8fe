"""Batched sampling with a KV cache. A prompt is computed once for all of its samples."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from tokenloom.tasks.draws import chances
from tokenloom.tasks.model.decoder import Decoder, KVCache
from tokenloom.tasks.model.samples import Request, Sample, Sampling


@torch.inference_mode()
def sample(model: Decoder, requests: Sequence[Request], sampling: Sampling) -> list[list[Sample]]:
    """Each request's samples, in the order of its seeds. Temperature 0 takes the likeliest token."""
    device, limit = model.device, sampling.max_new_tokens
    prompts, positions = (each.to(device) for each in _pad_left([request.prompt for request in requests]))
    cache = KVCache(model.version, prompts.size(1) + limit)
    owners = torch.tensor([index for index, request in enumerate(requests) for _ in request.seeds], device=device)
    hidden = model(prompts, positions, cache)[owners, -1]
    positions = positions[owners, -1:]
    cache.select(owners)

    # All of a sample's randomness is drawn from its own seed beforehand, so its neighbours cannot change it.
    draws = torch.from_numpy(np.stack([chances(limit, seed) for each in requests for seed in each.seeds])).to(device)
    ids, logprobs = torch.zeros_like(draws, dtype=torch.long), torch.zeros_like(draws, dtype=torch.float32)
    stops = torch.tensor(sampling.stop_ids, dtype=torch.long, device=device)
    rows = torch.arange(len(owners), device=device)
    running = torch.ones_like(rows, dtype=torch.bool)
    for step in range(limit):
        chosen, logprobs[rows, step] = _draw(model.logits(hidden), draws[rows, step], sampling.temperature)
        ids[rows, step] = chosen
        running &= ~torch.isin(chosen, stops)
        if not (left := int(running.sum())) or step + 1 == limit:
            break
        if left <= len(rows) * 3 // 4:  # dropping rows copies the cache, so wait until it pays
            kept = running.nonzero()[:, 0]
            cache.select(kept)
            rows, running, chosen, positions = rows[kept], running[kept], chosen[kept], positions[kept]
        positions = positions + 1
        hidden = model(chosen[:, None], positions, cache)[:, 0]

    samples = (_cut(*row, sampling, model.version) for row in zip(ids.tolist(), logprobs.tolist(), strict=True))
    return [[next(samples) for _ in request.seeds] for request in requests]


def _pad_left(prompts: Sequence[Sequence[int]]) -> tuple[Tensor, Tensor]:
    """Ids and positions, [B, T]. Each pad is a document of its own, which nothing else attends to."""
    width = max(map(len, prompts))
    ids = torch.tensor([[0] * (width - len(prompt)) + list(prompt) for prompt in prompts])
    pads = torch.tensor([[width - len(prompt)] for prompt in prompts])
    return ids, (torch.arange(width) - pads).clamp(min=0)


def _draw(logits: Tensor, chance: Tensor, temperature: float) -> tuple[Tensor, Tensor]:
    """Invert each row's distribution, [B, V], at its chance, [B]. Returns ids and their log-probabilities."""
    if temperature == 0:
        return logits.argmax(-1), logits.new_zeros(len(logits))
    logprobs = (logits / temperature).log_softmax(-1)
    below = logprobs.exp().cumsum(-1, dtype=torch.float64)
    ids = torch.searchsorted(below, chance[:, None] * below[:, -1:], right=True).clamp(max=logits.size(-1) - 1)
    return ids[:, 0], logprobs.gather(-1, ids)[:, 0]


def _cut(ids: list[int], logprobs: list[float], sampling: Sampling, version: int) -> Sample:
    end = next((index + 1 for index, token in enumerate(ids) if token in sampling.stop_ids), None)
    return Sample(tuple(ids[:end]), tuple(logprobs[:end]), version, stopped=end is not None)
