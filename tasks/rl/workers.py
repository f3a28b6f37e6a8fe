"""RL's sampler and trainer, as their worker processes hold them.

Both live for the whole run, but hold nothing that the store cannot give back, so either can be killed and started
again. The trainer hands each version to the sampler in memory, and now and then stores a checkpoint in the background.
A new trainer starts from a checkpoint, and repeats the updates since then from the stored trajectories and scores.
"""

import logging
import math
import statistics
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

import safetensors.torch
import torch
import xxhash

from tokenloom.errors import DamagedError, TokenloomError, restart
from tokenloom.storage.batches import BatchFolder, Trajectory, Update
from tokenloom.storage.runs import Checkpoint, Measurement, TrainState
from tokenloom.storage.store import Checksum
from tokenloom.tasks.common.workers import WorkerInfo
from tokenloom.tasks.data.tokenizer import Vocabulary
from tokenloom.tasks.model.config import round_up
from tokenloom.tasks.model.devices import (
    choose_device,
    describe,
    device_named,
    sampling_precision,
    should_compile,
    use_repeatable_kernels,
)
from tokenloom.tasks.model.memory import PASS_TOKENS, Device, RlMemory, share_a_device
from tokenloom.tasks.model.sampler import DecoderSampler
from tokenloom.tasks.model.samples import Request, Sample
from tokenloom.tasks.model.sources import WEIGHTS
from tokenloom.tasks.model.weights import dump_weights, parse_weights, safetensors_parts
from tokenloom.tasks.reports.cards import model_card
from tokenloom.tasks.rl.admission import refusal
from tokenloom.tasks.rl.job import RlJob
from tokenloom.tasks.rl.loss import Learner, LearnerConfig
from tokenloom.tasks.rl.publisher import WeightPublisher
from tokenloom.tasks.train.checkpoint import OPTIMIZER, BackgroundWriter, HostCopy
from tokenloom.tasks.train.distributed import Ranks
from tokenloom.tasks.train.loading import load_model, load_state
from tokenloom.tasks.train.optim import Optimizers

log = logging.getLogger(__name__)


class SamplerRank:
    """Every rank holds the whole model, and samples its share of a batch's prompts."""

    def __init__(self, job: RlJob, worker: WorkerInfo) -> None:
        device, precision, described = _device(job, worker, trains=False)
        self._job, self._ranks = job, Ranks(device, worker.rank, worker.world_size)
        work, decode = _work_of(job).sampling(described), Vocabulary(job.setup.files["tokenizer.json"]).decode
        work.fit(described)  # refuses now what would not fit
        model = load_model(job.setup, 0).place_for_sampling(device, precision)
        self._sampler = DecoderSampler(model, decode, work=work, device=described)
        # Nothing changes a version's file while it is needed, so staging it takes no copy.
        self._publisher = WeightPublisher(model, copy=lambda tensor, _: (tensor, lambda: True))

    def sample(self, version: int, requests: Sequence[Request]) -> list[list[Sample]]:
        """Samples this rank's share of the requests from one version of the weights."""
        if version != self._publisher.version:
            self._take(version)
        with self._publisher.reading():
            return self._sampler.sample(requests[self._ranks.share_of(len(requests))], self._job.sampling)

    def _take(self, version: int) -> None:
        if path := self._job.handover.path_of(version):
            weights = safetensors.torch.load_file(path)
        else:
            weights = safetensors.torch.load(self._job.setup.folder.read_checkpoint(version, WEIGHTS))
        for name, tensor in weights.items():
            self._publisher.stage(version, name.removeprefix("model."), tensor)
        self._publisher.publish(version)


class TrainerRank:
    """Every rank holds the whole model and takes the same step. Rank 0 hands it over, and writes to the store."""

    def __init__(self, job: RlJob, worker: WorkerInfo) -> None:
        self._job, self._folder = job, job.setup.folder
        self.learner = _learner(job, worker)
        self._leads = self.learner.ranks.rank == 0
        self._state = TrainState()
        self._checksum: Checksum | None = None
        self._resumable, first = self.learner.ranks.on_rank_zero(self._checkpoints)
        self.writer = BackgroundWriter()
        if first:
            self._load(first)

    def train(self, batch: int) -> None:
        """Updates on a batch's admitted groups and hands over version `batch + 1`, unless an earlier try has."""
        self.catch_up(batch)
        if self._state.step == batch:
            if self._state.batches_without_advantage >= self._job.patience:
                raise TokenloomError(self._out_of_patience(), restart("rl"))
            self._update()

    def catch_up(self, version: int) -> None:
        """Brings the weights up to a version, by batches that have been trained on before."""
        if self._state.step < version:
            log.info("Repeating the updates from version %d to version %d.", self._state.step, version)
        while self._state.step < version:
            if self._state.step + 1 in self._resumable:  # on a GPU, a repeated update may have rounded otherwise
                self._load(self._state.step + 1)
            else:
                self._update()

    def export(self, version: int, held_out: Sequence[Measurement]) -> None:
        """Stores the model, and a checkpoint from which more batches can go on."""
        self.catch_up(version)
        if self._leads:
            self._checkpoint()
            self.writer.wait()
            files = self._job.setup.files | {WEIGHTS: dump_weights(self.learner.model)}
            self._folder.write_model(replace(self._state, held_out=tuple(held_out)), files, model_card)

    def _update(self) -> None:
        job, before, batch = self._job, self._state, self._state.step
        folder = BatchFolder.training(self._folder, batch)
        groups = folder.scored_groups()
        refusals = {number: refusal(group, batch, job.max_lag, job.group_size) for number, group in groups.items()}
        admitted = [group for number, group in groups.items() if refusals[number] is None]
        metrics = self.learner.update(admitted)
        if not all(map(math.isfinite, metrics.values())):
            raise TokenloomError(
                f"The loss or its gradient is not finite at batch {batch} of rl. No checkpoint holds that batch. "
                "Lower rl.learning_rate, and",
                restart("rl"),
            )
        trained = [member for group in admitted for member in group]
        update = Update(
            reward=statistics.mean(member.reward or 0.0 for group in groups.values() for member in group),
            admitted_groups=len(admitted),
            trained_tokens=sum(len(member.ids) for member in trained),
            loss=metrics.pop("loss", None),
            figures=_sample_metrics(trained, batch) | metrics,
            refusals=dict(Counter(filter(None, refusals.values()))),
            weights_before=self._checksum,
            by_problem={own[0].problem: statistics.fmean(each.reward or 0 for each in own) for own in groups.values()},
        )
        self._state = TrainState(
            step=batch + 1,
            tokens={"samples": before.tokens.get("samples", 0) + update.trained_tokens},
            batches_without_advantage=before.batches_without_advantage + 1 if update.loss is None else 0,
        )
        if self._leads:
            self._hand_over()
            if not folder.update():
                folder.write_update(refusals, update)
            if self._state.step % job.checkpoint_every == 0:
                self._checkpoint()
            self.writer.check()

    def _hand_over(self) -> None:
        job, model = self._job, self.learner.model
        precision = sampling_precision(job.setup.compute.precision, device_named(job.sampler.device))
        parts = safetensors_parts(model.file_names(model.state_dict()), precision)
        digest = xxhash.xxh3_128()
        self._checksum = Checksum(job.handover.put(self._state.step, parts, digest.update), "", digest.hexdigest())

    def _checkpoint(self) -> None:
        """Copies the state to the host, and stores it in the background."""
        if self._state.step not in self._resumable:
            self._resumable.add(self._state.step)
            self.writer.wait()  # so that the host holds one copy at most
            copy = HostCopy(self.learner.model, self.learner.optimizers, self.learner.ranks)
            self.writer.submit(self._write_checkpoint, self._state, copy)

    def _write_checkpoint(self, state: TrainState, copy: HostCopy) -> None:
        """Also keeps the newest checkpoint from which every version that the sampler may need can be made again."""
        later = {
            step for step in (*self._folder.checkpoint_steps(), state.step) if step > state.step - self._job.max_lag
        }
        self._folder.write_checkpoint(state, copy.files(), keep=max(2, len(later) + 1))

    def _checkpoints(self) -> tuple[set[int], int]:
        """Returns the checkpoints that have the optimizer's state, and the one to start from, or else 0.

        That is the newest one before which the sampler can find every version that it may still ask for.
        """
        job, stored = self._job, self._folder.checkpoint_steps()
        resumable = {step for step in stored if OPTIMIZER in self._folder.checkpoint(step).files}
        trained = self._folder.steps_taken()
        needed = range(max(1, trained - job.max_lag), trained + 1)
        lacking = (version for version in needed if version not in stored and not job.handover.path_of(version))
        oldest = next(lacking, trained)
        return resumable, max((step for step in resumable if step <= oldest), default=0)

    def _load(self, version: int) -> None:
        learner, checkpoint = self.learner, Checkpoint(self._folder, version)
        try:
            self._state = self._folder.checkpoint(version).standing
            learner.model.load_state_dict(parse_weights(self._folder.read_checkpoint(version, WEIGHTS)))
            load_state(self._job.setup, version, learner.optimizers, learner.ranks.device)
        except DamagedError as error:
            remedy = f"Delete {checkpoint.location} and run again, to repeat its updates from the stored batches."
            raise DamagedError(f"{error} {remedy}") from None
        if self._leads:
            self._hand_over()

    def _out_of_patience(self) -> str:
        state = self._state
        last = BatchFolder.training(self._folder, state.step - 1).update()
        assert last
        cause = (
            f"in each group all samples had the same reward (the last batch's mean is {last.reward:.2f}). Near 0 the "
            "problems are too hard for this model, and near 1 too easy"
            if last.admitted_groups
            else f"every group of the last batch was refused ({', '.join(last.refusals)})"
        )
        return (
            f"RL stopped after {state.batches_without_advantage} batches in a row with nothing to learn from: "
            f"{cause}. Raise rl.patience to go on, set rl.batches={state.step} to keep this model, or change the "
            "problems and"
        )


def _device(job: RlJob, worker: WorkerInfo, trains: bool) -> tuple[torch.device, torch.dtype, Device]:
    """Sets up this process's device, and returns it with its precision, and as the memory estimates take it."""
    compute = job.setup.compute
    if compute.deterministic:
        use_repeatable_kernels()
    device = choose_device(compute.device, compute.threads, worker.rank)
    precision = sampling_precision(compute.precision, device)
    ranks = max(job.sampler.ranks or 1, job.trainer.ranks or 1)
    described = describe(device, precision, compute.memory_gb, ranks)
    can_pack = described.runs_fast_attention(job.setup.model_config)
    compiles = can_pack and should_compile(compute.compile, device, quiet=not trains)
    return device, precision, replace(described, compiles=compiles)


def _work_of(job: RlJob) -> RlMemory:
    names, ranks = (job.sampler.device, job.trainer.device), (job.sampler.ranks or 1, job.trainer.ranks or 1)
    return RlMemory(
        job.setup.model_config,
        job.longest,
        math.ceil(job.groups / ranks[0]) * job.group_size,
        job.max_lag,
        has_reference=job.kl > 0,
        shares_device=share_a_device(names, ranks, torch.cuda.is_available()),
        recompute=job.setup.compute.activation_checkpointing,
    )


def _learner(job: RlJob, worker: WorkerInfo) -> Learner:
    """Returns the learner at version 0. With flash attention or a compiler it packs trajectories into one shape."""
    setup, (device, precision, described) = job.setup, _device(job, worker, trains=True)
    ranks = Ranks.join(device, worker)
    fits = ranks.all_gather(_work_of(job).trainer(described))
    packed = described.compiles or (device.type == "cuda" and described.runs_fast_attention(setup.model_config))
    tokens = min(each.rows * each.tokens for each in fits)
    tokens = round_up(tokens, 64) if packed else min(tokens, PASS_TOKENS[device.type])

    model = load_model(setup, 0).place(device, precision)
    reference = load_model(setup, 0).place_for_sampling(device, precision) if job.kl else None
    for each in (model, reference):
        if each and described.compiles:
            each.compile_layers()
    if fits[ranks.rank].recomputes:
        model.checkpoint_activations()
    optimizers = Optimizers(model, setup.optimizer, ranks)
    load_state(setup, 0, optimizers, device)
    rate, temperature = setup.optimizer.learning_rate, job.sampling.temperature
    config = LearnerConfig(rate, temperature, tokens, packed, job.kl, setup.compute.micro_rows)
    return Learner(config, model, reference, optimizers, ranks)


def _sample_metrics(members: Sequence[Trajectory], version: int) -> dict[str, float]:
    """Returns the trajectories' metrics. Minus the mean log-probability of sampled tokens estimates the entropy."""
    if not members:
        return {}
    return {
        "lag": version - statistics.fmean(each for member in members for each in member.versions),
        "entropy": -statistics.fmean(each for member in members for each in member.logprobs),
        "length": statistics.fmean(len(member.ids) for member in members),
        "cut_off": statistics.fmean(member.finish == "length" for member in members),
    }
