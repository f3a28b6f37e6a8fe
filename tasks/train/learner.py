"""Weights with their optimizer: one update, one checkpoint, and the finished model. Every stage trains through it."""

import io
import math
from collections.abc import Iterable, Iterator
from dataclasses import replace

import torch
from torch import Tensor

from tokenloom.configs.errors import TokenloomError
from tokenloom.storage.runs import Standing
from tokenloom.tasks.draws import seed_of
from tokenloom.tasks.model.decoder import IGNORED, Decoder
from tokenloom.tasks.model.devices import choose_device
from tokenloom.tasks.model.shape import Shape
from tokenloom.tasks.model.weights import WEIGHTS, dump_weights, parse_weights, read_decoder
from tokenloom.tasks.train.job import Batch, Learning

OPTIMIZER = "optimizer.pt"


class Learner:
    def __init__(self, job: Learning) -> None:
        """Take up the stage's newest checkpoint, or else its starting model."""
        self.job = job
        device = choose_device(job.device, job.threads)
        if isinstance(job.start, Shape):
            self.model = Decoder(job.start)
            self.model.initialize(seed_of(job.seed, "weights"))
        else:
            self.model = read_decoder(job.start)
            self.model.shape = replace(self.model.shape, context=job.context)
        parameters = list(self.model.to(device).parameters())
        self.optimizer = torch.optim.AdamW(
            [
                {"params": [each for each in parameters if each.dim() == 2], "weight_decay": job.weight_decay},
                {"params": [each for each in parameters if each.dim() != 2], "weight_decay": 0.0},
            ],
            betas=(0.9, 0.95),
            fused=True,
        )
        self.standing = Standing()
        if step := job.folder.newest_step():
            self.standing = job.folder.checkpoint(step).standing
            self.model.load_state_dict(parse_weights(job.folder.read_checkpoint(step, WEIGHTS)))
            state = io.BytesIO(job.folder.read_checkpoint(step, OPTIMIZER))
            self.optimizer.load_state_dict(torch.load(state, map_location=device, weights_only=True))

    def log_probs(self, batch: Batch, temperature: float = 1.0) -> Iterator[tuple[slice, Tensor]]:
        """The targets' log-probabilities, one micro-batch at a time, each with its rows. Unsupervised ones are zero."""
        for first in range(0, len(batch), self.job.micro_rows):
            rows = slice(first, first + self.job.micro_rows)
            part = batch[rows]
            ids, positions, supervised = (
                torch.tensor(array, device=self.model.device) for array in (part.ids, part.positions, part.supervised)
            )
            targets = ids[:, 1:].long().where(supervised, IGNORED)
            yield rows, self.model.log_probs(ids[:, :-1], positions, targets, temperature)

    def update(self, losses: Iterable[Tensor], learning_rate: float) -> float:
        """Take one step on the sum of the losses, and return that sum."""
        total = torch.zeros((), device=self.model.device)
        for loss in losses:
            loss.backward()
            total += loss.detach()
        norm = torch.nn.utils.clip_grad_norm_(self.model.parameters(), self.job.grad_clip)
        if not math.isfinite(total + norm):
            stage = self.job.folder.stage
            raise TokenloomError(
                f"The loss or its gradient is not finite at step {self.standing.step} of {stage}. No checkpoint holds "
                f"that step. Lower {stage}.learning_rate, and run with --restart {stage}."
            )
        for group in self.optimizer.param_groups:
            group["lr"] = learning_rate
        self.optimizer.step()
        self.optimizer.zero_grad()
        return float(total)

    def checkpoint(self, keep: int) -> None:
        optimizer = io.BytesIO()
        torch.save(self.optimizer.state_dict(), optimizer)
        files = {WEIGHTS: dump_weights(self.model), OPTIMIZER: optimizer.getvalue()}
        self.job.folder.write_checkpoint(self.standing, files, keep)

    def export(self) -> None:
        config = self.model.shape.to_config(self.job.end_of_text)
        files = {"config.json": config, WEIGHTS: dump_weights(self.model), **self.job.tokenizer_files}
        self.job.folder.write_model(self.standing, files)
