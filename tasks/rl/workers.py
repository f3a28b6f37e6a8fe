"""The sampler and the trainer. Each lives in a process of its own, and only caches what the store holds."""

import math
import statistics
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from tokenloom.configs.errors import DamagedError, TokenloomError
from tokenloom.storage.arrays import Ragged
from tokenloom.storage.batches import BatchFolder, Trajectory, Update
from tokenloom.storage.runs import Measurement, Standing
from tokenloom.tasks.model.devices import choose_device
from tokenloom.tasks.model.loss import IGNORED
from tokenloom.tasks.model.sampler import sample
from tokenloom.tasks.model.samples import Request, Sample
from tokenloom.tasks.model.sources import WEIGHTS
from tokenloom.tasks.model.weights import dump_weights, parse_weights
from tokenloom.tasks.rl.admission import advantages, refusal
from tokenloom.tasks.rl.job import RlJob
from tokenloom.tasks.rl.loss import policy_loss
from tokenloom.tasks.rl.publisher import WeightPublisher
from tokenloom.tasks.train.batch import Batch
from tokenloom.tasks.train.checkpoints import OPTIMIZER, Captured, load_model, load_state
from tokenloom.tasks.train.optimizers import Optimizers
from tokenloom.tasks.train.ranks import Ranks

_MICRO_ROWS = 16


def _device(job: RlJob) -> torch.device:
    return choose_device(job.learning.computing.device, job.learning.computing.threads)


class Sampler:
    def __init__(self, job: RlJob) -> None:
        self._job = job
        self._model = load_model(job.learning, 0).place(_device(job))
        self._publisher = WeightPublisher(self._model)

    def sample(self, version: int, requests: Sequence[Request]) -> list[list[Sample]]:
        if version != self._publisher.version:
            for name, tensor in parse_weights(self._job.learning.folder.read_checkpoint(version, WEIGHTS)).items():
                self._publisher.stage(version, name, tensor)
            if self._model.device.type == "cuda":
                torch.cuda.synchronize(self._model.device)
            self._publisher.publish(version)
        with self._publisher.reading():
            return sample(self._model, requests, self._job.sampling)


class Trainer:
    def __init__(self, job: RlJob) -> None:
        self._job = job
        learning, self._ranks = job.learning, Ranks(_device(job))
        version = learning.folder.newest_step()
        try:
            self._standing = learning.folder.checkpoint(version).standing if version else Standing()
            self._model = load_model(learning, version).place(self._ranks.device)
            self._optimizers = Optimizers(self._model, learning.optimizing, self._ranks)
            load_state(learning, version, self._optimizers, self._ranks.device)
        except DamagedError as error:  # earlier versions keep no optimizer state to go on from
            raise DamagedError(f"{error} Restore it, or use `tokenloom run` with --restart rl.") from None

    def train(self, batch: int) -> None:
        """Make version `batch + 1`, unless an earlier try has."""
        job, before = self._job, self._standing
        if before.step > batch:
            return
        assert before.step == batch, f"asked to train batch {batch} on version {before.step}"
        if before.batches_without_advantage >= job.patience:
            raise TokenloomError(self._out_of_patience())
        folder = BatchFolder.training(job.learning.folder, batch)
        groups = folder.scored_groups()
        refusals = {number: refusal(group, batch, job.max_lag, job.group_size) for number, group in groups.items()}
        admitted = [group for number, group in groups.items() if refusals[number] is None]
        loss = self.update(admitted)
        tokens = sum(len(member.ids) for group in admitted for member in group)
        reward = statistics.mean(member.reward or 0.0 for group in groups.values() for member in group)
        folder.write_update(refusals, Update(reward, len(admitted), tokens, loss))
        self._standing = Standing(
            step=batch + 1,
            tokens={"samples": before.tokens.get("samples", 0) + tokens},
            batches_without_advantage=before.batches_without_advantage + 1 if loss is None else 0,
        )
        files = Captured.of(self._model, self._optimizers, self._ranks).files()
        job.learning.folder.write_checkpoint(self._standing, files, keep=max(2, job.max_lag + 1))
        if batch:
            job.learning.folder.trim_checkpoint(batch, OPTIMIZER)

    def update(self, groups: Sequence[Sequence[Trajectory]]) -> float | None:
        """One step on the loss averaged over the groups' tokens. Without any advantage there is none."""
        weighted = [
            (member, advantage)
            for group in groups
            for member, advantage in zip(group, advantages([member.reward or 0.0 for member in group]), strict=True)
        ]
        tokens = sum(len(member.ids) for member, _ in weighted)
        if not (useful := [(member, advantage) for member, advantage in weighted if advantage]):
            return None
        total = torch.zeros((), device=self._ranks.device)
        for loss in self._losses(useful):
            (loss / tokens).backward()
            total += loss.detach() / tokens
        if not math.isfinite(total + self._optimizers.step(self._job.learning.optimizing.learning_rate)):
            raise TokenloomError(
                f"The loss or its gradient is not finite at batch {self._standing.step} of rl. No checkpoint holds "
                "that batch. Lower rl.learning_rate, and run with --restart rl."
            )
        return float(total)

    def _losses(self, weighted: Sequence[tuple[Trajectory, float]]) -> Iterator[Tensor]:
        members = [member for member, _ in weighted]
        rows = Ragged.of([np.array([*member.prompt_ids, *member.ids], np.int32) for member in members])
        sampled = np.concatenate(
            [np.arange(len(row.prompt_ids) + len(row.ids)) >= len(row.prompt_ids) for row in members]
        )
        batch = Batch.of(rows, self._job.learning.end_of_text, sampled)
        behaviour = np.zeros(batch.supervised.shape, np.float32)
        behaviour[batch.supervised] = np.concatenate([member.logprobs for member in members])
        advantage = np.array([[advantage] for _, advantage in weighted], np.float32)
        targets = np.where(batch.supervised, batch.ids[:, 1:], IGNORED).astype(np.int64)
        arrays = (batch.ids[:, :-1], batch.positions, targets, behaviour, advantage)
        at_once = self._job.learning.computing.micro_rows or _MICRO_ROWS
        parts = (torch.tensor(array, device=self._ranks.device).split(at_once) for array in arrays)
        for ids, positions, wanted, then, weights in zip(*parts, strict=True):
            current = self._model.log_probs(ids, positions, wanted, self._job.sampling.temperature)
            yield policy_loss(current, then, weights).sum()

    def export(self, held_out: Sequence[Measurement]) -> None:
        learning, weights = self._job.learning, dump_weights(self._model.state_dict())
        learning.folder.write_model(
            replace(self._standing, held_out=tuple(held_out)), learning.files | {WEIGHTS: weights}
        )

    def _out_of_patience(self) -> str:
        standing = self._standing
        last = BatchFolder.training(self._job.learning.folder, standing.step - 1).update()
        assert last
        return (
            f"RL stopped after {standing.batches_without_advantage} batches in a row with nothing to learn from: in "
            f"each group all samples had the same reward (the last batch's mean is {last.reward:.2f}). Near 0 the "
            "problems are too hard for this model, and near 1 too easy. Raise rl.patience to go on, set "
            f"rl.batches={standing.step} to keep this model, or change the problems and run with --restart rl."
        )
