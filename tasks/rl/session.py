"""One run of RL: its problems, its two workers and its sandbox, and the work of each task."""

import statistics
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

from tokenloom.configs.schema import Recipe
from tokenloom.storage.batches import BatchFolder, ProblemCounts, Score, Trajectory, Update, write_problem_counts
from tokenloom.storage.runs import Measurement
from tokenloom.tasks.data.factory import DatasetFactory
from tokenloom.tasks.draws import seed_of
from tokenloom.tasks.model.samples import Request, Sample, Sampling
from tokenloom.tasks.model.sources import read_shape
from tokenloom.tasks.processes import Child, cores
from tokenloom.tasks.rl.job import RlJob
from tokenloom.tasks.rl.problems import Posed, batch_problems, pose, program_of
from tokenloom.tasks.sandbox.grader import Limits, Sandbox
from tokenloom.tasks.train.prepare import learning_of
from tokenloom.tasks.train.start import start_of, start_prompter


class Session(ExitStack):
    """Leaving the `with` block ends every process that it started."""

    def __init__(self, recipe: Recipe) -> None:
        super().__init__()
        block, start = recipe.rl, start_of(recipe, "rl")
        assert block and start
        self.block, self._seed = block, recipe.seed
        self._prompter = start_prompter(start)
        problems = list(DatasetFactory.create_dataset(block))
        room = read_shape(start).context - block.max_new_tokens
        self._training, held_out = pose(problems, self._prompter, room, block.holdout)
        self.held_out = held_out[: block.eval_problems]
        overlong = len(problems) - len(self._training) - len(held_out)
        self.counts = ProblemCounts(len(problems), overlong, len(self._training), len(self.held_out))

        # Sampler and trainer run at once, and threads that share a core slow each other many times over.
        learning = learning_of(recipe, "rl", self._prompter, threads=max(1, cores() // 2))
        sampling = Sampling(block.max_new_tokens, block.temperature, self._prompter.stop_ids)
        job = RlJob(learning, sampling, block.group_size, block.max_lag, block.patience)
        self.folder = learning.folder
        write_problem_counts(self.folder, self.counts)
        self._sampler = self.enter_context(Child("sampler", "tokenloom.tasks.rl.workers:Sampler", job))
        self._trainer = self.enter_context(Child("trainer", "tokenloom.tasks.rl.workers:Trainer", job))
        limits = Limits(cpu_seconds=block.sandbox.cpu_seconds, memory_mb=block.sandbox.memory_mb)
        self._sandbox = self.enter_context(Sandbox(limits, isolated=block.sandbox.isolation == "kernel"))

    def batch(self, batch: int) -> BatchFolder:
        return BatchFolder.training(self.folder, batch)

    def rollout(self, batch: int) -> None:
        self._sample(self.batch(batch), self._groups(batch), max(0, batch - self.block.max_lag), "training")

    def score(self, batch: int) -> None:
        self._grade(self.batch(batch), self._groups(batch))

    def train(self, batch: int) -> Update:
        self._trainer.call("train", batch)
        update = self.batch(batch).update()
        assert update
        return update

    def measure(self, version: int) -> Measurement:
        """The share of samples that pass, on the held-out problems. Every version gets the same seeds."""
        if not self.held_out:
            return Measurement(version, {})
        folder, groups = BatchFolder.held_out(self.folder, version), dict(enumerate(self.held_out))
        self._sample(folder, groups, version, "held out")
        self._grade(folder, groups)
        return Measurement(version, {"pass rate": statistics.mean(score.reward for score in folder.scores())})

    def export(self, held_out: Sequence[Measurement]) -> None:
        self._trainer.call("export", held_out)

    def _groups(self, batch: int) -> dict[int, Posed]:
        chosen = batch_problems(len(self._training), batch, self.block.groups, self._seed)
        return {group: self._training[index] for group, index in enumerate(chosen, batch * self.block.groups)}

    def _sample(self, folder: BatchFolder, groups: dict[int, Posed], version: int, purpose: str) -> None:
        if folder.has_trajectories():
            return
        members, at_once = range(self.block.group_size), self.block.groups
        requests = [
            Request(posed.prompt, tuple(seed_of(self._seed, purpose, group, member) for member in members))
            for group, posed in groups.items()
        ]
        sampled: list[list[Sample]] = []
        for first in range(0, len(requests), at_once):
            sampled += self._sampler.call("sample", version, requests[first : first + at_once])
        folder.write_trajectories(
            [
                self._trajectory(group, member, posed, sample)
                for (group, posed), samples in zip(groups.items(), sampled, strict=True)
                for member, sample in enumerate(samples)
            ]
        )

    def _trajectory(self, group: int, member: int, posed: Posed, sample: Sample) -> Trajectory:
        return Trajectory(
            group_id=group,
            sample=member,
            ids=sample.ids,
            logprobs=sample.logprobs,
            versions=[sample.version] * len(sample.ids),
            finish="stop" if sample.stopped else "length",
            problem=posed.problem.name,
            prompt_ids=posed.prompt,
            text=self._prompter.decode(sample.ids),
        )

    def _grade(self, folder: BatchFolder, groups: dict[int, Posed]) -> None:
        if folder.has_scores():
            return
        trajectories = folder.trajectories()
        problems = [groups[each.group_id].problem for each in trajectories]
        programs = [
            (program_of(problem, each.text, self._prompter.chat), problem.suite)
            for problem, each in zip(problems, trajectories, strict=True)
        ]
        distinct = list(dict.fromkeys(programs))  # a group's samples often agree
        with ThreadPoolExecutor(self.block.sandbox.workers or cores()) as pool:
            verdicts = dict(zip(distinct, pool.map(lambda each: self._sandbox.grade(*each), distinct), strict=True))
        folder.write_scores(
            [
                Score(each.group_id, each.sample, float(verdicts[program].passed), verdicts[program].reason)
                for each, program in zip(trajectories, programs, strict=True)
            ]
        )
