"""A tiny decoder with random weights, and its plain forward pass."""

import torch

from tokenloom.tasks.model.config import ModelConfig
from tokenloom.tasks.model.decoder import Decoder


def decoder(**changes):
    torch.manual_seed(0)
    sizes = {"vocab_size": 12, "context": 64, "layers": 2, "width": 32, "heads": 4, "kv_heads": 2, "ffn_width": 48}
    model = Decoder(ModelConfig(head_width=8, **sizes | changes))
    for weight in model.parameters():
        torch.nn.init.normal_(weight, std=0.3)
    return model


def logits(model, ids, positions=None, cu_seqlens=None):
    with torch.no_grad():
        return model.logits(
            model(torch.tensor([ids]), torch.tensor([positions or range(len(ids))]), cu_seqlens=cu_seqlens)
        )[0]
