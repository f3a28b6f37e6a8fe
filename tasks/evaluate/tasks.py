"""The evaluation's Prefect tasks, and the `Evaluator` that they share: which measurements each model needs.

A measurement goes by a name like `solve-mbpp`. Its folder is named after the digests of the model, the data and the
grader, so only what is missing is measured.
"""

from contextlib import ExitStack, suppress
from dataclasses import astuple, replace
from functools import cache

from prefect import get_run_logger

from tokenloom.configs.rl import RewardBlock
from tokenloom.configs.schema import VISION_STAGES, Recipe
from tokenloom.errors import DamagedError
from tokenloom.storage.evaluations import GRADER, Evaluation, GradedSample, ModelScores, Score, evaluation_folder
from tokenloom.storage.mixtures import mixture_folder
from tokenloom.storage.records import fingerprint, write_record
from tokenloom.storage.runs import TrainFolder
from tokenloom.tasks.common.tasks import Artifacts, stage_task
from tokenloom.tasks.data.problem_sets import read_sets
from tokenloom.tasks.evaluate.infilling import BLOCK_LINES, InfillHeldOut, draw_gaps
from tokenloom.tasks.evaluate.inputs import (
    block_of,
    edition_1_digest,
    grading_of,
    held_out_texts,
    inputs_of,
    sandbox_of,
)
from tokenloom.tasks.evaluate.measure import HeldOut, Infill, ScoredModel, Solve
from tokenloom.tasks.evaluate.notes import Caveats, describe_method, sample_warnings
from tokenloom.tasks.reports.cards import model_card
from tokenloom.tasks.reports.evaluation import report_page, samples_page
from tokenloom.tasks.rewards.references import with_allowances
from tokenloom.tasks.rewards.rewards import Rewards

Measurement = Solve | Infill | HeldOut | InfillHeldOut
"""Its `label` names it in the report, and its `digest` covers the data that it reads."""


class Evaluator(ExitStack):
    """One run of the evaluation. Leaving the `with` block ends every process that it started."""

    def __init__(self, recipe: Recipe) -> None:
        super().__init__()
        self.run, self._block, self.folder = recipe.name, block_of(recipe), evaluation_folder(recipe)
        self._inputs, self._sets = inputs_of(recipe), read_sets(self._block)
        self._measurements = self._plan(recipe)
        self._edition_1_digests = self._as_released(recipe) if self._block.edition == 1 else {}
        self._scored_before: tuple[ModelScores, ...] = ()
        with suppress(DamagedError):  # it is about to be replaced
            self._scored_before = stored.models if (stored := self.folder.evaluation()) else ()
        self._caveats = cache(Caveats(recipe, self._sets).of)
        with ExitStack() as started:
            self._rewards = rewards = started.enter_context(Rewards(RewardBlock(), sandbox_of(recipe), chat=False))
            self.models = {
                name: started.enter_context(ScoredModel(recipe, name, rewards)) for name in recipe.scored_models
            }
            self.push(started.pop_all())

    def pending(self, model: str) -> list[str]:
        return [name for name, folder in self._results(model).items() if not self.folder.result_folder(folder).result()]

    def measure(self, model: str, name: str) -> list[Score]:
        """Runs a measurement unless its result is stored, and returns its scores."""
        measurement, folder = self._measurements[name], self.folder.result_folder(self._results(model)[name])
        if not folder.result():
            if self._block.samples and isinstance(measurement, Solve | Infill):
                problems = with_allowances(self._rewards, measurement.problems, folder.store, self.folder.limits_key)
                measurement = replace(measurement, problems=problems)
            earlier = {(each.task_id, each.sample, each.prompt): each for each in self._earlier_samples(model, name)}
            measurement.run(self.models[model], folder, earlier)
        result = folder.result()
        assert result
        return measurement.scores(result)

    def evaluation(self) -> Evaluation:
        """Returns the scores of what is measured so far."""
        held_out = self._measurements.get("held-out")
        method = describe_method(self._block, self._sets, held_out.texts if isinstance(held_out, HeldOut) else {})
        gaps = [f"{len(m.gaps):,} {m.label}" for m in self._measurements.values() if isinstance(m, InfillHeldOut)]
        method += f" Filled in greedily: {' and '.join(gaps)}." if gaps else ""
        return Evaluation(self._inputs, tuple(self._block.ks), method, tuple(map(self._scores, self.models)), GRADER)

    def finish(self) -> Evaluation:
        """Writes the report and the cards of this run's own models, and then the marker."""
        evaluation, store = self.evaluation(), self.folder.store
        store.write(self.folder.report_key, report_page(self.run, evaluation).encode())
        for name, model in self.models.items():
            if "/" not in name and isinstance(model.source, TrainFolder):
                model.source.write_card(model_card(model.source, model.source.finished_model(), evaluation))
        write_record(store, self.folder.marker, evaluation)
        return evaluation

    def _plan(self, recipe: Recipe) -> dict[str, Measurement]:
        plan: dict[str, Measurement] = {}
        if recipe.mixture and recipe.measures_held_out:
            texts, seq_len = held_out_texts(mixture_folder(recipe), self._block.held_out_bytes), recipe.mixture.seq_len
            if texts:
                plan["held-out"] = HeldOut("held-out", fingerprint([texts, seq_len]), texts, seq_len)
            sources = recipe.mixture.sources
            code = [text for name, own in texts.items() if sources[name].kind != "text" for text in own]
            count, has_fim = self._block.infill_lines * self._block.infills, any(s.fim_rate for s in sources.values())
            for name, lines, wanted in (("lines", 1, count), ("blocks", BLOCK_LINES, count // 4)):
                if wanted and (gaps := draw_gaps(code, wanted, lines, seq_len)):
                    digest = fingerprint([list(map(astuple, gaps)), has_fim])
                    plan[f"held-out-{name}"] = InfillHeldOut(f"held-out {name}", digest, gaps, lines, has_fim)
        for name, each in self._sets.items():
            digest = fingerprint({"problems": each.digest(), **grading_of(recipe)})
            plan[f"solve-{name}"] = Solve(name, digest, each.problems, self._block.ks)
            if self._block.infills and any(problem.lines for problem in each.problems):
                plan[f"infill-{name}"] = Infill(f"{name} infilling", digest, each.problems)
        return plan

    def _as_released(self, recipe: Recipe) -> dict[str, str]:
        """Returns the digest that each measurement of a set had in the releases."""
        sandbox = sandbox_of(recipe)
        packages = sandbox.packages if "packages" in sandbox.model_fields_set else ()
        digests = {name: edition_1_digest(each.problems, packages) for name, each in self._sets.items()}
        return {f"{kind}-{name}": digest for name, digest in digests.items() for kind in ("solve", "infill")}

    def _folder_names(self, model: str, name: str) -> list[str]:
        """Returns where a measurement may be. An evaluation that a release began has its own place first."""
        digests = filter(None, [self._edition_1_digests.get(name), self._measurements[name].digest])
        return [f"results/{model}/{name}-{fingerprint([self.models[model].digest, each])[:12]}" for each in digests]

    def _results(self, model: str) -> dict[str, str]:
        """Returns the folder of each measurement that the model can take."""
        found = {}
        for name, measurement in self._measurements.items():
            if self.models[model].prompt_builder.can_infill or not isinstance(measurement, Infill):
                first, *others = self._folder_names(model, name)
                found[name] = others[0] if others and self.folder.result_folder(first).is_outdated() else first
        return found

    def _earlier_samples(self, model: str, name: str) -> list[GradedSample]:
        """Returns those that these very weights gave. The stage's binding holds how they were drawn."""
        same = [each for each in self._scored_before if each.digest == self.models[model].digest]
        folders = [*(each.results[name] for each in same if name in each.results), *self._folder_names(model, name)]
        return [each for folder in folders for each in self.folder.result_folder(folder).reusable_samples()]

    def _scores(self, model: str) -> ModelScores:
        folders, scored = self._results(model), self.models[model]
        found: list[Score] = []
        notes: list[str] = []
        warnings: list[str] = []
        if not isinstance(scored.source, TrainFolder):
            notes.append(f"It is {scored.source.location}.")
        elif scored.source.stage in VISION_STAGES:
            notes.append("Its decoder is scored alone, on text.")
        if len(folders) < len(self._measurements):
            notes.append("Its tokenizer has no fill-in-the-middle tokens, so it fills in no solution's lines.")
        for name, folder in folders.items():
            if result := self.folder.result_folder(folder).result():
                measurement = self._measurements[name]
                found += measurement.scores(result)
                warnings += sample_warnings(measurement.label, result)
                if result.prompts:
                    notes.append(f"The problems of {measurement.label} were posed {result.prompts}.")
        caveats = tuple(self._caveats(scored.source))
        return ModelScores(model, scored.digest, tuple(found), tuple(notes), tuple(warnings), folders, caveats)


@stage_task("{model}-{measurement}")
def measure(evaluator: Evaluator, model: str, measurement: str) -> None:
    for score in evaluator.measure(model, measurement):
        get_run_logger().info("%s, %s: %s.", model, score.name, score)
    page = report_page(evaluator.run, evaluator.evaluation())
    Artifacts(evaluator.folder, f"{model}-{measurement}", is_partial=True).page("report", page)


@stage_task("report")
def report(evaluator: Evaluator) -> None:
    evaluation, artifacts = evaluator.finish(), Artifacts(evaluator.folder, "its end")
    artifacts.page("report", report_page(evaluator.run, evaluation))
    if samples := samples_page(evaluator.folder, evaluation):
        artifacts.page("samples", samples)
