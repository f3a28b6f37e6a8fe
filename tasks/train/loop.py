"""The one training loop of the supervised stages."""

import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace

import torch

from tokenloom.storage.runs import Measurement, Standing
from tokenloom.tasks.train.job import Batch, StepReport, TrainJob
from tokenloom.tasks.train.learner import Learner


def train(job: TrainJob) -> Iterator[StepReport]:
    """Train from the newest checkpoint to the last step, and export the model. Nothing runs until it is iterated."""
    job.learning.folder.sound_step()
    learner, feed = Learner(job.learning), job.feed
    held_out = feed.held_out(job.eval_rows)
    if not learner.standing.step:
        learner.standing = Standing(held_out=(Measurement(0, held_out_losses(learner, held_out)),))
    for step in range(learner.standing.step, feed.steps):
        batch, by_source = feed.batch(step)
        loss = train_step(
            learner, batch, job.learning.learning_rate * learning_rate_scale(step, feed.steps, job.warmup)
        )

        done, last = step + 1, step + 1 == feed.steps
        tokens = dict(Counter(learner.standing.tokens) + Counter(by_source))
        measured = held_out_losses(learner, held_out) if last or done % job.eval_every == 0 else None
        history = learner.standing.held_out + (() if measured is None else (Measurement(done, measured),))
        learner.standing = Standing(done, tokens, history)
        if last or done % job.checkpoint_every == 0:
            learner.standing = replace(learner.standing, scheduler=feed.scheduler_state(done, tokens))
            learner.checkpoint(job.keep_checkpoints)
        yield StepReport(done, loss, measured)
    learner.export()


def train_step(learner: Learner, batch: Batch, learning_rate: float) -> float:
    """Every supervised token of the step weighs the same, however the rows fall into micro-batches."""
    tokens = int(batch.supervised.sum())
    return learner.update((-log_probs.sum() / tokens for _, log_probs in learner.log_probs(batch)), learning_rate)


def learning_rate_scale(step: int, steps: int, warmup: float) -> float:
    """A linear rise to 1, then a cosine down to 0.1 at the last step."""
    rising = math.ceil(warmup * steps)
    if step < rising:
        return (step + 1) / rising
    return 0.55 + 0.45 * math.cos(math.pi * (step - rising) / max(1, steps - rising - 1))


@torch.no_grad()
def held_out_losses(learner: Learner, held_out: dict[str, Batch]) -> dict[str, float]:
    return {
        name: -sum(float(log_probs.sum()) for _, log_probs in learner.log_probs(batch)) / int(batch.supervised.sum())
        for name, batch in held_out.items()
    }
