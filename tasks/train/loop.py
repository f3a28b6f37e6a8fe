"""The one training loop of the supervised stages, which every rank runs.

Step k trains on the loader's batch k, so a step's number is the whole position of a run. Three things overlap: a thread
prepares the next batches, the device runs one step while the host reads the metrics of the one before, and another
thread writes metrics and checkpoints to the store.
"""

import logging
import math
import signal
import threading
import time
from collections import Counter, deque
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from tokenloom.errors import RETRY, RecipeError, Remedy, TokenloomError, damage_remedy, restart
from tokenloom.storage.runs import Measurement, Metrics, TrainState, drop_metrics_after, write_metrics
from tokenloom.tasks.common.resources import cores
from tokenloom.tasks.common.workers import WorkerInfo
from tokenloom.tasks.model.devices import choose_device, default_ranks, peak_tflops
from tokenloom.tasks.model.sources import WEIGHTS
from tokenloom.tasks.model.weights import dump_weights
from tokenloom.tasks.reports.cards import model_card
from tokenloom.tasks.train.batch import Prefetcher
from tokenloom.tasks.train.checkpoint import BackgroundWriter, HostCopy, copy_to_host
from tokenloom.tasks.train.config import Topology, TrainJob
from tokenloom.tasks.train.distributed import Ranks
from tokenloom.tasks.train.divergence import ends_worse, next_trend, stays_high
from tokenloom.tasks.train.engine import Engine, PendingMetrics, RunSize, StepMetrics
from tokenloom.tasks.train.loading import load_model, load_state

_PREFETCHED_STEPS = 2
_RECENT_STEPS = 100
_METRICS_SECONDS = 30

log = logging.getLogger(__name__)


class Stopped(TokenloomError):
    """The run was told to stop, and has stored a checkpoint."""

    exit_status = 128 + signal.SIGTERM  # as if the command had got the signal first


class SupervisedRank:
    """What each worker of a `TrainerGroup` holds. SIGTERM makes all ranks store a checkpoint and stop."""

    def __init__(self, topology: Topology, worker: WorkerInfo) -> None:
        self._topology, self._worker, self._stop = topology, worker, threading.Event()
        signal.signal(signal.SIGTERM, lambda *_: self._stop.set())

    def default_ranks(self) -> int:
        return default_ranks(self._topology.device)

    def train(self, job: TrainJob) -> Iterator[Metrics]:
        topology, worker, threads = self._topology, self._worker, job.setup.compute.threads
        if not threads and worker.world_size * topology.nodes > 1:
            threads = max(1, cores() // worker.world_size)
        ranks = Ranks.join(choose_device(topology.device, threads, worker.rank), worker, topology, job.setup.folder)
        yield from train(job, self._stop, ranks)
        ranks.leave()


def train(job: TrainJob, stop: threading.Event | None = None, ranks: Ranks | None = None) -> Iterator[Metrics]:
    """Trains from the newest checkpoint to the last step, yields each step's metrics, and exports the model."""
    compute = job.setup.compute
    ranks = ranks or Ranks(choose_device(compute.device, compute.threads))
    yield from Trainer(job, ranks).run(stop or threading.Event())


class _PendingStep(NamedTuple):
    """A step that the device may still be working on. Of its `seconds`, `data_seconds` went to waiting for data."""

    metrics: PendingMetrics
    learning_rate: float
    padded_tokens: int
    seconds: float
    data_seconds: float


class Trainer:
    """One rank's run of a job. Building it loads the newest sound checkpoint, or else the starting model."""

    def __init__(self, job: TrainJob, ranks: Ranks) -> None:
        setup, loader = job.setup, job.loader
        self._job, self._ranks, self._folder, self._steps = job, ranks, setup.folder, loader.steps
        self._require_same_job()
        step = ranks.on_rank_zero(self._resume)
        self._state = self._folder.checkpoint(step).standing if step else TrainState()
        size = RunSize(loader.batch_rows, loader.seq_len, len(loader.sources), loader.steps, setup.folder.stage)
        self._engine = Engine(load_model(setup, step), ranks, size, setup.optimizer, setup.compute)
        load_state(setup, step, self._engine.optimizers, ranks.device)
        self._held_out = loader.held_out(job.intervals.eval_rows)
        self._recent_seconds: deque[float] = deque(maxlen=_RECENT_STEPS)
        self._stopping = False
        self._writer, self._flushed = BackgroundWriter(), time.monotonic()
        self._since_checkpoint: list[Metrics] = []
        log.info("Training from step %d: %s.", step, self._engine)

    def run(self, stop: threading.Event) -> Iterator[Metrics]:
        try:
            yield from self._take_steps(stop)
        finally:
            self._flush_metrics()
            self._writer.wait()
        self._finish()

    def _take_steps(self, stop: threading.Event) -> Iterator[Metrics]:
        """Takes the steps that are left, and yields the metrics of each. Those of step 0 are the untrained model's."""
        job, intervals = self._job, self._job.intervals
        if not self._state.step:
            yield self._record(self._evaluate())
        batches = Prefetcher(lambda step: self._engine.split(job.loader.batch(step)), self._steps, _PREFETCHED_STEPS)
        pending: deque[_PendingStep] = deque()
        clock = time.perf_counter()
        for step in range(self._state.step, self._steps):
            asked = time.perf_counter()
            batch = batches[step]
            data_seconds = time.perf_counter() - asked
            learning_rate = job.setup.optimizer.learning_rate * job.schedule.scale(step, self._steps)
            metrics = self._engine.step(batch, learning_rate, stop.is_set())
            before, clock = clock, time.perf_counter()
            pending.append(_PendingStep(metrics, learning_rate, batch.padded_tokens, clock - before, data_seconds))
            # A step's metrics are read while the next one runs, unless its weights are wanted.
            wants_weights = self._is_due(
                step + 1, intervals.checkpoint_every, intervals.keep_every, intervals.eval_every
            )
            while pending and (len(pending) > 1 or wants_weights or self._stopping):
                yield self._complete(pending.popleft(), is_newest=not pending)
            if self._stopping:
                return

    def _finish(self) -> None:
        """Exports the model, or raises `Stopped` if steps are left."""
        if self._state.step < self._steps:
            self._ranks.barrier()  # no rank leaves before the checkpoint is stored
            raise Stopped(
                f"{self._folder.stage} was told to stop, and stored a checkpoint of step {self._state.step:,}. "
                "To go on,",
                RETRY,
            )
        model = self._engine.model
        weights = copy_to_host(model.named_parameters(), self._ranks)

        def export() -> None:
            files = self._job.setup.files | {WEIGHTS: dump_weights(model, weights)}
            self._folder.write_model(self._state, files, model_card)

        self._ranks.on_rank_zero(export)

    def _complete(self, pending: _PendingStep, is_newest: bool) -> Metrics:
        """Waits for a step, and evaluates and checkpoints if due. Only the newest step's weights are still there."""
        loader, intervals, result = self._job.loader, self._job.intervals, pending.metrics.wait()
        if not math.isfinite(sum(result.losses) + result.grad_norm):
            raise self._diverged("loss or its gradient is not finite", self._state.step)
        step = self._state.step + 1
        tokens = Counter(self._state.tokens) + Counter(dict(zip(loader.sources, result.tokens, strict=True)))
        trend = next_trend(self._state.trend, loss := sum(result.losses) / sum(result.tokens), step)
        self._state = replace(self._state, step=step, tokens=dict(tokens), trend=trend)
        self._stopping |= result.stop
        values = {"loss": loss, **self._step_values(pending, result)}
        if self._is_due(step, intervals.eval_every):
            values |= self._evaluate()
        metrics = self._record(values)
        if stays_high(trend, self._steps):
            raise self._diverged(
                f"loss rose from {min(trend.first, trend.lowest):.3g} to {loss:.3g}", step - trend.high_steps
            )
        if step == self._steps and ends_worse(trend, self._state.held_out):
            raise self._diverged("held-out loss ends far above the starting model's", step - 1)
        # While the loss is high, a checkpoint could push out the last sound ones.
        every = None if trend.high_steps else intervals.checkpoint_every
        if self._is_due(step, every, intervals.keep_every) or (self._stopping and is_newest):
            self._checkpoint()
        return metrics

    def _record(self, values: dict[str, float]) -> Metrics:
        self._writer.check()
        self._since_checkpoint.append(metrics := Metrics(self._state.step, values))
        if time.monotonic() - self._flushed > _METRICS_SECONDS:
            self._flush_metrics()
        return metrics

    def _flush_metrics(self) -> None:
        self._flushed = time.monotonic()
        if self._since_checkpoint and self._ranks.rank == 0:
            self._writer.submit(write_metrics, self._folder, tuple(self._since_checkpoint))

    def _checkpoint(self) -> None:
        """Stores a checkpoint in the background. The metrics go first, so that every step before it has its own."""
        job, keep = self._job, (self._job.intervals.keep_checkpoints, self._job.intervals.keep_every)
        state = replace(self._state, scheduler=job.loader.scheduler_state(self._state.step, self._state.tokens))
        self._writer.wait()  # so that the host holds one copy at most
        self._flush_metrics()
        self._state, self._since_checkpoint = state, []
        copy = HostCopy(self._engine.model, self._engine.optimizers, self._ranks)
        if self._ranks.rank == 0:
            self._writer.submit(lambda: self._folder.write_checkpoint(state, copy.files() | job.setup.files, *keep))

    def _is_due(self, step: int, *intervals: int | None) -> bool:
        return step == self._steps or any(every and step % every == 0 for every in intervals)

    def _step_values(self, pending: _PendingStep, result: StepMetrics) -> dict[str, float]:
        loader, recent = self._job.loader, self._recent_seconds
        recent.append(pending.seconds)
        tokens_per_second = pending.padded_tokens / pending.seconds
        by_source = zip(loader.sources, result.losses, result.tokens, strict=True)
        values = {
            **{f"loss/{source}": loss / tokens for source, loss, tokens in by_source if tokens},
            "grad_norm": result.grad_norm,
            "learning_rate": pending.learning_rate,
            "tokens": sum(self._state.tokens.values()),
            "tokens_per_second": tokens_per_second,
            "data_wait": pending.data_seconds / pending.seconds,
            "seconds_left": (self._steps - self._state.step) * sum(recent) / len(recent),
        }
        if peak := self._job.peak_tflops or peak_tflops(self._ranks.device):
            flops = tokens_per_second * self._job.setup.model_config.flops_per_token(loader.seq_len)
            values["mfu"] = flops / (peak * 1e12 * self._ranks.world_size)
        return values

    def _evaluate(self) -> dict[str, float]:
        """Measures each source's held-out loss and bits per byte, and adds them to the state."""
        found = {name: self._engine.evaluate(batch, self._job.token_bytes) for name, batch in self._held_out.items()}
        losses = {name: loss for name, (loss, _) in found.items()}
        bits = {name: bits for name, (_, bits) in found.items() if bits is not None}
        if not math.isfinite(sum(losses.values())):
            raise self._diverged("held-out loss is not finite", max(0, self._state.step - 1))
        tokens = {name: int(batch.supervised.sum()) for name, batch in self._held_out.items()}
        history = (*self._state.held_out, Measurement(self._state.step, losses, bits, tokens))
        self._state = replace(self._state, held_out=history)
        kinds = {"held_out_loss": losses, "bits_per_byte": bits}
        return {f"{kind}/{source}": value for kind, values in kinds.items() for source, value in values.items()}

    def _diverged(self, what: str, step: int) -> TokenloomError:
        stage = self._folder.stage
        trace = f"See its documents with `tokenloom trace {{recipe}} --step {step}`. " if stage == "pretrain" else ""
        remedy = Remedy(*(f"{trace}Lower {stage}.learning_rate, and {each}" for each in restart(stage)))
        return TokenloomError(
            f"{stage} has diverged at step {step}: the {what}. Any earlier checkpoints are kept.", remedy
        )

    def _resume(self) -> int:
        with damage_remedy("Restore it, or", restart(self._folder.stage)):
            step = self._folder.newest_valid_step()
        drop_metrics_after(self._folder, step)
        return step

    def _require_same_job(self) -> None:
        """Refuses nodes whose recipes differ. Their ranks would hang, or average different runs."""
        job, setup = self._job, self._job.setup
        mine = [setup.folder.folder, setup.model_config, setup.seed, setup.optimizer, setup.compute.parallel]
        mine += [job.schedule, job.intervals, job.loader.steps, job.loader.batch_rows]
        if any(theirs != mine for theirs in self._ranks.all_gather(mine)):
            raise RecipeError("The nodes have different recipes. Give each the same, but for its `node_rank`.")
