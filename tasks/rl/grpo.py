"""The flow's side of RL: the work of each task, from the store and to it.

    rollout k    batch k's problems ──sampler──> trajectories.parquet
    score k      trajectories.parquet ──rewards──> scores.parquet
    train k      both files ──trainer──> update.json, and version k + 1 for the sampler

`Rollouts` samples and grades, and stores nothing, which is all that `tokenloom probe` needs. `Grpo` adds the
trainer and the store. The sampler and the trainer run in worker processes, and are in `workers.py`.
"""

import statistics
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from typing import NamedTuple, Self

from tokenloom.configs.rl import WorkerBlock
from tokenloom.configs.schema import Recipe
from tokenloom.storage.batches import BatchFolder, Trajectory, TrajectoryScore, Update, write_problem_counts
from tokenloom.storage.runs import Measurement
from tokenloom.tasks.common.progress import progress
from tokenloom.tasks.common.resources import cores
from tokenloom.tasks.common.rng import permutation, sample_seed
from tokenloom.tasks.common.workers import Log, WorkerGroup
from tokenloom.tasks.model.samples import Request, Sample, Sampling
from tokenloom.tasks.rewards.answers import with_opened_reasoning
from tokenloom.tasks.rewards.rates import Rate, pass_rate
from tokenloom.tasks.rewards.rewards import Rewards
from tokenloom.tasks.rl.curriculum import BatchProblems, Curriculum
from tokenloom.tasks.rl.job import RlJob, open_handover
from tokenloom.tasks.rl.problems import EncodedProblem, count_problems, load_problems
from tokenloom.tasks.rl.screening import screening_of
from tokenloom.tasks.train.config import Topology
from tokenloom.tasks.train.prepare import settings_of, train_setup
from tokenloom.tasks.train.start import StageModel

PHASES = ("rollout", "score", "train")
_FEW_MIXED = 0.1
_MANY_CUT_OFF = 0.25

Groups = Mapping[int, EncodedProblem]
"""Each group's problem, by the group's id."""


class Rollouts(ExitStack):
    """A recipe's problems, with the sampler that answers them and the rewards that grade the answers.

    The sampler is `alone` if no trainer works at the same time. Leaving the `with` block ends every process.
    """

    def __init__(self, recipe: Recipe, alone: bool) -> None:
        super().__init__()
        assert recipe.rl
        self.block = block = recipe.rl
        model = StageModel(recipe, "rl")
        self.prompter = prompter = model.prompter
        self._seed, self._alone = recipe.seed, alone
        sampling = Sampling(block.max_new_tokens, block.temperature, prompter.stop_ids, block.top_p, tuple(block.stop))
        setup = train_setup(model)

        screening = screening_of(recipe)
        problems = load_problems(block, prompter, setup.model_config.context, recipe.seed, screening)
        self.training, self.held_out = problems.training, problems.held_out[: block.eval_problems]
        self.counts = count_problems(list(problems.tallies.values()), len(self.held_out), screening)

        self._job = settings_of(
            RlJob,
            block,
            setup=setup,
            sampling=sampling,
            handover=self.enter_context(open_handover(block.max_lag)),
            sampler=Topology(block.sampler.device or block.device, block.sampler.ranks),
            trainer=Topology(block.trainer.device or block.device, block.trainer.ranks),
            longest=max(len(each.prompt) for each in problems.in_order) + block.max_new_tokens,
        )
        self._rewards = self.enter_context(Rewards(block.reward, block.sandbox, prompter.chat))
        self._sampler = self._add_workers("sampler", "tokenloom.tasks.rl.workers:SamplerRank", block.sampler)

    def sample(self, groups: Groups, version: int, purpose: str) -> list[Trajectory]:
        """Samples each group from one version of the weights. Every trajectory has a seed of its own."""
        members = range(self.block.group_size)
        requests = [
            Request(encoded.prompt, tuple(sample_seed(self._seed, purpose, group, member) for member in members))
            for group, encoded in groups.items()
        ]
        sampled = [group for of_rank in self._sampler.call_all("sample", version, requests) for group in of_rank]
        return [
            self._trajectory(group, member, encoded, sample)
            for (group, encoded), samples in zip(groups.items(), sampled, strict=True)
            for member, sample in enumerate(samples)
        ]

    def grade(self, groups: Groups, trajectories: Sequence[Trajectory]) -> list[TrajectoryScore]:
        prompts = {group: self.prompter.vocabulary.decode(each.prompt) for group, each in groups.items()}
        texts = [(each.group_id, with_opened_reasoning(prompts[each.group_id], each.text)) for each in trajectories]
        rewards = self._rewards.score([(groups[group].problem, text) for group, text in texts])
        return [
            TrajectoryScore(each.group_id, each.sample, reward.value, reward.reason)
            for each, reward in zip(trajectories, rewards, strict=True)
        ]

    def _trajectory(self, group: int, member: int, encoded: EncodedProblem, sample: Sample) -> Trajectory:
        return Trajectory(
            group_id=group,
            sample=member,
            ids=sample.ids,
            logprobs=sample.logprobs,
            versions=[sample.version] * len(sample.ids),
            finish="stop" if sample.stopped else "length",
            problem=encoded.problem.name,
            prompt_ids=encoded.prompt,
            text=self.block.prefill + self._job.sampling.cut(self.prompter.decode(encoded.prompt, sample.ids)),
            nucleus=sample.nucleus if self.block.top_p < 1 else (),
        )

    def _add_workers(
        self, name: str, target: str, block: WorkerBlock, on_log: Callable[[Log], None] | None = None
    ) -> WorkerGroup:
        """Returns a group whose processes start on its first use, and end with the `with` block."""
        # Threads that share a core slow each other many times over, so workers that run at once divide the cores.
        share = cores() // (1 if self._alone else 2) // block.ranks
        setup, threads = self._job.setup, block.threads or self.block.threads or max(1, share)
        compute = replace(setup.compute, device=block.device or self.block.device, threads=threads)
        job = replace(self._job, setup=replace(setup, compute=compute))
        inherited = job.handover.descriptors
        return self.push(WorkerGroup(name, target, job, world_size=block.ranks, on_log=on_log, descriptors=inherited))


class Grpo(Rollouts):
    """One run of RL. Each method does only what the store still lacks, so a task can be retried."""

    def __init__(self, recipe: Recipe, on_log: Callable[[Log], None] | None = None) -> None:
        assert recipe.rl
        super().__init__(recipe, alone=not recipe.rl.max_lag)
        block = self.block
        self._trainer = self._add_workers("trainer", "tokenloom.tasks.rl.workers:TrainerRank", block.trainer, on_log)
        self.folder, self.timeline = self._job.setup.folder, Timeline()
        write_problem_counts(self.folder, self.counts)
        self._curriculum = Curriculum(
            [(each.problem.name, each.prompt) for each in self.training],
            block.groups,
            self._seed,
            block.max_lag,
            block.retire_after,
            block.unsolved_rate,
            scores_of=lambda batch: self.batch(batch).scores(),
        )
        first = self.folder.steps_taken()
        for batch in range(first, first + block.max_lag + 1):
            if self.batch(batch).has_trajectories():
                _discard_if_stale(self.batch(batch), self._groups(batch))

    def __enter__(self) -> Self:
        self._sampler.warm_up()
        self._trainer.warm_up()
        return self

    def batch(self, batch: int) -> BatchFolder:
        return BatchFolder.training(self.folder, batch)

    def catch_up(self, version: int) -> None:
        """Brings the trainer up to the last stored update, which also gives the sampler the versions before it."""
        self._trainer.call("catch_up", version)

    def rollout(self, batch: int) -> BatchProblems:
        """Samples a batch from exactly version `batch - max_lag`, not the newest, so that timing changes nothing."""
        version = max(0, batch - self.block.max_lag)
        with self.timeline.span("rollout", batch):
            self._store_trajectories(self.batch(batch), self._groups(batch), version, "training")
        return self._curriculum.batch(batch)

    def score(self, batch: int) -> None:
        with self.timeline.span("score", batch):
            self._store_scores(self.batch(batch), self._groups(batch))

    def train(self, batch: int) -> Update:
        with self.timeline.span("train", batch):
            self._trainer.call("train", batch)
        update = self.batch(batch).update()
        assert update
        return update

    def is_measured(self, version: int) -> bool:
        """Whether the recipe asks for this version's pass rate, between the first and the last."""
        return bool(version > 0 and self.block.eval_every and version % self.block.eval_every == 0)

    def measure(self, version: int) -> "Probe | None":
        """Samples and grades the held-out problems, if there are any. Every version gets the same seeds."""
        folder, groups = BatchFolder.held_out(self.folder, version), dict(enumerate(self.held_out))
        if not groups:
            return None
        _discard_if_stale(folder, groups)
        with self.timeline.span("rollout", None):
            self._store_trajectories(folder, groups, version, "held out")
        with self.timeline.span("score", None):
            self._store_scores(folder, groups)
        return Probe.of(folder.trajectories(), folder.scores())

    def measurements(self) -> list[Measurement]:
        """Returns the held-out pass rate of each version that has been measured."""
        return [
            Probe.of((), BatchFolder.held_out(self.folder, version).scores()).measurement(version)
            for version in BatchFolder.measured_versions(self.folder)
        ]

    def export(self) -> None:
        version = self.block.batches
        self._trainer.call("export", version, self.measurements() or [Measurement(0, {}), Measurement(version, {})])

    def _groups(self, batch: int) -> Groups:
        chosen = self._curriculum.batch(batch).indexes
        return {group: self.training[index] for group, index in enumerate(chosen, batch * self.block.groups)}

    def _store_trajectories(self, folder: BatchFolder, groups: Groups, version: int, purpose: str) -> None:
        if not folder.has_trajectories():
            folder.write_trajectories(self.sample(groups, version, purpose))

    def _store_scores(self, folder: BatchFolder, groups: Groups) -> None:
        if not folder.has_scores():
            folder.write_scores(self.grade(groups, folder.trajectories()))


def _discard_if_stale(folder: BatchFolder, groups: Groups) -> None:
    """Discards trajectories that an earlier release sampled for other problems, whose tests are not these."""
    if folder.has_trajectories() and not folder.has_scores():
        wanted = {(group, each.problem.name) for group, each in groups.items()}
        if wanted != {(each.group_id, each.problem) for each in folder.trajectories()}:
            folder.discard_trajectories()


@dataclass(frozen=True)
class Probe:
    """How well a model does on some problems, and whether RL has anything to learn from them.

    `mixed` counts the problems whose samples differ in reward, since only those have an advantage.
    """

    problems: int
    samples: int
    pass_rate: Rate
    reward: float
    never_solved: int
    always_solved: int
    mixed: int
    cut_off: int
    reasons: dict[str, int]

    @classmethod
    def of(cls, trajectories: Sequence[Trajectory], scores: Sequence[TrajectoryScore]) -> "Probe":
        groups = defaultdict(list)
        for score in scores:
            groups[score.group_id].append(score)
        passed = [[score.passed for score in group] for group in groups.values()]
        return cls(
            problems=len(groups),
            samples=len(scores),
            pass_rate=pass_rate(passed),
            reward=statistics.mean(score.reward for score in scores),
            never_solved=sum(not any(each) for each in passed),
            always_solved=sum(map(all, passed)),
            mixed=sum(len({score.reward for score in group}) > 1 for group in groups.values()),
            cut_off=sum(each.finish == "length" for each in trajectories),
            reasons=dict(Counter(score.reason for score in scores).most_common()),
        )

    def measurement(self, version: int) -> Measurement:
        rate, low, high = self.pass_rate
        return Measurement(version, {"pass rate": rate, "low": low, "high": high, "reward": self.reward})

    @property
    def warnings(self) -> list[str]:
        found = []
        if self.mixed < _FEW_MIXED * self.problems:
            remedy = (
                "They are too easy for this model. Use harder ones, or raise rl.temperature."
                if self.always_solved > self.never_solved
                else "They are too hard for this model. Add easier ones, fine-tune it first, or reward a part of an "
                "answer with `rl.reward.tests: share`."
            )
            found.append(
                f"Only {self.mixed:,} of {self.problems:,} problems got samples that differ in reward. {remedy}"
            )
        if self.cut_off > _MANY_CUT_OFF * self.samples:
            found.append(
                f"{self.cut_off:,} of {self.samples:,} samples were cut off. Raise rl.max_new_tokens, or end them "
                "with rl.stop."
            )
        return found


def probe(recipe: Recipe, most: int) -> Probe:
    """Samples and grades a seeded draw of the training problems with the starting model. Nothing is stored."""
    trajectories: list[Trajectory] = []
    scores: list[TrajectoryScore] = []
    with Rollouts(recipe, alone=True) as rollouts:
        chosen = permutation(len(rollouts.training), recipe.seed, "probe")[:most].tolist()
        with progress("probe", len(chosen), "problems") as bar:
            for first in range(0, len(chosen), rollouts.block.groups):
                groups = {index: rollouts.training[index] for index in chosen[first : first + rollouts.block.groups]}
                sampled = rollouts.sample(groups, 0, "probe")
                trajectories += sampled
                scores += rollouts.grade(groups, sampled)
                bar.advance(len(groups))
    return Probe.of(trajectories, scores)


class Span(NamedTuple):
    """When one of the `PHASES` worked on a batch, or with None on the held-out problems."""

    stage: str
    batch: int | None
    start: float
    end: float


@dataclass(frozen=True)
class Timeline:
    """When each stage worked, from which its idle time follows."""

    spans: list[Span] = field(default_factory=list)

    @contextmanager
    def span(self, stage: str, batch: int | None) -> Iterator[None]:
        start = time.monotonic()
        try:
            yield
        finally:
            self.spans.append(Span(stage, batch, start, time.monotonic()))

    def of_batches(self) -> "Timeline":
        """Returns what lies between the first batch's start and the last one's end, counted from that start."""
        spans = list(self.spans)
        start = min((each.start for each in spans if each.batch is not None), default=0.0)
        end = max((each.end for each in spans if each.batch is not None), default=0.0)
        within = [each for each in spans if start <= each.start and each.end <= end]
        return Timeline([each._replace(start=each.start - start, end=each.end - start) for each in within])

    @property
    def seconds(self) -> float:
        return max((each.end for each in self.spans), default=0.0)

    def busy(self, stage: str) -> float:
        """Returns the seconds a stage worked. Its spans overlap where it grades held-out samples beside a batch."""
        total = reached = 0.0
        for each in sorted((each for each in self.spans if each.stage == stage), key=lambda each: each.start):
            total += max(0.0, each.end - max(each.start, reached))
            reached = max(reached, each.end)
        return total
