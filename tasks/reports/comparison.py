"""Runs side by side: the settings that differ, the scores, their mean and spread over seeds, and the curves.

Runs that differ only in `seed`, `mixture.seed` and names form a *group*, which has one letter in tables and one colour
in pictures. `runs.py` reads the runs, and `comparison_report.py` shows the result.
"""

import itertools
import statistics
import string
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, Self

import numpy as np

from tokenloom.configs.blocks import MODEL_STAGES
from tokenloom.configs.schema import STAGES
from tokenloom.errors import RecipeError
from tokenloom.storage.evaluations import Change
from tokenloom.storage.records import fingerprint
from tokenloom.storage.stages import Input
from tokenloom.tasks.reports.runs import HELD_OUT_PASS_RATE, MIXTURE_SEED, Points, RunName, StoredRun
from tokenloom.tasks.stages.sweep import Variant

_POINTS = 200
_HELD_OUT_KEYS = (
    *("edition", "dataset", "holdout", "seq_len", "overlong"),
    *("decontaminate", "secrets", "check_references", "eval_problems", "sandbox"),
)


@dataclass(frozen=True)
class Spread:
    """A score over a group's `count` models. `deviation` is the sample standard deviation, which one model lacks."""

    mean: float
    deviation: float | None
    count: int


@dataclass(frozen=True)
class SeedGroup:
    """Runs that differ only in their seeds. Its `name` has a `*` where theirs differ."""

    mark: str
    name: str
    runs: tuple[StoredRun, ...]

    def spread(self, model: str, score: str) -> Spread | None:
        """Sums a score up. A model that several runs share counts once, or for each seed that sampled from it."""
        distinct = {}
        for run in self.runs:
            if (scored := run.models.get(model)) and (found := scored.scores.get(score)):
                is_sampled = found.interval and score != HELD_OUT_PASS_RATE
                distinct[scored.digest, tuple(run.seeds) if is_sampled else ()] = found.value
        if not (values := list(distinct.values())):
            return None
        return Spread(statistics.fmean(values), statistics.stdev(values) if len(values) > 1 else None, len(values))


@dataclass(frozen=True)
class Best:
    """The group whose `model` does best on `measure`, and the second best. `deviation` is their larger over seeds."""

    name: str
    model: str
    measure: str
    value: float
    second: str
    second_value: float
    deviation: float

    def __str__(self) -> str:
        spread = " That is within the spread between seeds." * (abs(self.value - self.second_value) < self.deviation)
        return (
            f"{self.name}, by the {self.measure} of {self.model}: {self.value:.4f}, "
            f"against {self.second_value:.4f} for {self.second}.{spread}"
        )


@dataclass(frozen=True)
class Chart:
    """One metric of one stage, with a line for each run."""

    stage: str
    metric: str
    lines: dict[StoredRun, Points]

    @property
    def axis(self) -> str:
        return "batches" if self.stage == "rl" else "tokens"


@dataclass(frozen=True)
class Comparison:
    runs: tuple[StoredRun, ...]
    """Those of which the store holds anything, group by group."""
    missing: tuple[StoredRun, ...]

    @classmethod
    def of(cls, names: Iterable[RunName]) -> Self:
        """Reads the runs from their stores. One that is named twice counts once."""
        distinct = list({(each.store, each.name): each for each in names}.values())
        are_migrated = all(each.recipe for each in distinct)  # or equal runs would seem to differ
        runs = [StoredRun(each if are_migrated else replace(each, recipe=None)) for each in distinct]
        grouped = (run for members in _grouped(run for run in runs if run.settings) for run in members)
        return cls(tuple(grouped), tuple(run for run in runs if not run.settings))

    @classmethod
    def of_sweep(cls, variants: Iterable[Variant]) -> Self:
        return cls.of(
            RunName(each.recipe.store, each.last_owner, each.recipe.mixture_name, tuple(each.owners))
            for each in variants
        )

    def label(self, run: StoredRun) -> str:
        """Returns a run's name, after its store's if another run has the same."""
        stores = [each.where.store for each in (*self.runs, *self.missing) if each.name == run.name]
        return f"{_without_common_folder(run.where.store, stores)}/{run.name}" if len(stores) > 1 else run.name

    @cached_property
    def settings(self) -> dict[str, list[Any]]:
        """Each run's value of every key that differs. A stage's keys are compared among the runs that have it."""
        found: dict[str, list[Any]] = {}
        for stage in STAGES:
            having = [run for run in self.runs if stage in run.settings]
            for key in dict.fromkeys(key for run in having for key in run.settings[stage]):
                if len({fingerprint(run.settings[stage].get(key)) for run in having}) > 1:
                    found[key] = [run.settings.get(stage, {}).get(key) for run in self.runs]
            for key in dict.fromkeys(key for run in having for key in run.inputs[stage]):
                if len({_identity(key, run.inputs[stage].get(key)) for run in having}) > 1:
                    found[key] = _input_labels([run.inputs.get(stage, {}).get(key) for run in self.runs])
        if len({tuple(run.seeds) for run in self.runs if run.seeds}) > 1:
            found["seed"] = [run.seeds[0] if len(run.seeds) == 1 else run.seeds or None for run in self.runs]
        if len({tuple(run.settings) for run in self.runs}) > 1:
            found["stages"] = [" ".join(run.settings) for run in self.runs]
        return found

    @cached_property
    def groups(self) -> list[SeedGroup]:
        """Each has its own mark: A to Z, then A1 to Z1, and so on."""
        marks = (f"{letter}{lap or ''}" for lap in itertools.count() for letter in string.ascii_uppercase)
        return [
            SeedGroup(next(marks), _pattern(list(map(self.label, runs))), tuple(runs)) for runs in _grouped(self.runs)
        ]

    def group_of(self, run: StoredRun) -> SeedGroup:
        return next(group for group in self.groups if run in group.runs)

    @property
    def has_seeds(self) -> bool:
        """Whether any runs differ only in their seeds."""
        return any(len({(*run.seeds, run.mixture_seed) for run in group.runs}) > 1 for group in self.groups)

    @cached_property
    def scores(self) -> dict[str, list[str]]:
        """The names of each model's scores, in the order of the stages."""
        names: dict[str, dict[str, None]] = {name: {} for name in ("loaded", *MODEL_STAGES)}
        for run in self.runs:
            for name, model in run.models.items():
                names.setdefault(name, {}).update(dict.fromkeys(model.scores))
        return {model: list(scores) for model, scores in names.items() if scores}

    def baseline(self, model: str) -> str | None:
        """Returns which of the first run's models a model is paired with: that of its name, or else the last."""
        return next((each for each in (model, *reversed(self.scores)) if each in self.runs[0].models), None)

    def changes(self, run: StoredRun, model: str) -> dict[str, Change]:
        """Returns each rate's paired change from the baseline."""
        if run is self.runs[0] or not (baseline := self.baseline(model)):
            return {}
        before, after = self.runs[0].models[baseline].scores, run.models[model].scores
        return {key: change for key, score in after.items() if (change := score.change_from(before.get(key)))}

    def best(self) -> Best | None:
        """Ranks the groups by the last model in which they differ, on the first measure that is comparable.

        Pass rates on the evaluation's sets play no part, since a score that chose a model would flatter it.
        """
        for model in reversed(MODEL_STAGES):
            if len({run.models[model].digest for run in self.runs if model in run.models}) < 2:
                continue
            own = [] if any(self._stage_warnings(model)) else [HELD_OUT_PASS_RATE, "held-out loss"]
            for measure in own if self._set_warnings() else [*own, "solutions bits per byte"]:
                if best := self._best_by(model, measure):
                    return best
        return None

    def _best_by(self, model: str, measure: str) -> Best | None:
        """Ranks the groups that have every score with `measure` in its name, by the mean of those."""
        names, ranked = [name for name in self.scores[model] if measure in name], []
        for group in self.groups:
            spreads = list(filter(None, (group.spread(model, name) for name in names)))
            if names and len(spreads) == len(names):
                deviation = statistics.fmean(each.deviation or 0 for each in spreads)
                ranked.append((statistics.fmean(each.mean for each in spreads), group.name, deviation))
        if len(ranked) < 2:
            return None
        ranked.sort(reverse=measure == HELD_OUT_PASS_RATE)
        (value, name, deviation), (second_value, second, second_deviation) = ranked[:2]
        label = f"mean {measure}" if len(names) > 1 else measure
        return Best(name, model, label, value, second, second_value, max(deviation, second_deviation))

    def charts(self, metrics: Sequence[str]) -> list[Chart]:
        """Returns a chart for each stage and metric. `bits_per_byte/` stands for that metric of every source.

        A stage that several runs share is drawn once, and not at all if that leaves nothing to compare.
        """
        charts = []
        for stage in MODEL_STAGES:
            having = [run for run in self.runs if stage in run.stages]
            distinct = list({run.stages[stage].folder.location: run for run in reversed(having)}.values())[::-1]
            if len(distinct) == 1 < len(having):
                continue
            known = dict.fromkeys(name for run in distinct for name in run.stages[stage].curves)
            for metric in (name for wanted in metrics for name in _matching(wanted, known)):
                found = ((run, run.stages[stage].curves.get(metric)) for run in distinct)
                charts.append(Chart(stage, metric, {run: _thinned(points) for run, points in found if points}))
        return charts

    def check_metrics(self, metrics: Sequence[str]) -> None:
        """Raises for a metric that no run has."""
        known = sorted({name for run in self.runs for stage in run.stages.values() for name in stage.curves})
        for wanted in metrics:
            if not _matching(wanted, known):
                remedy = f"Give --curve one of {', '.join(known)}." if known else "They have no curves yet."
                raise RecipeError(f"None of the runs has the metric {wanted}. {remedy}")

    def problems(self) -> list[str]:
        """Returns a line for each run that is missing, unfinished or out of date."""
        return [f"{self.label(run)}: {line}" for run in (*self.runs, *self.missing) for line in run.problems]

    def warnings(self) -> list[str]:
        """Returns a sentence for each kind of score that is not comparable between all the runs."""
        return [line for stage in MODEL_STAGES for line in self._stage_warnings(stage)] + self._set_warnings()

    def _set_warnings(self) -> list[str]:
        found, evaluated = [], [run for run in self.runs if run.evaluation]
        for key in dict.fromkeys(key for run in evaluated for key in run.inputs.get("evaluate", ())):
            if key.startswith("evaluate.sets.") and (sides := self._sides(evaluated, partial(_problems_of, key))):
                found.append(f"The scores on {key.split('.', 2)[2]} are of different problems or limits ({sides}).")
        return found

    def caveats(self) -> list[str]:
        """Returns each of the evaluations' caveats once, after the runs and models that it concerns."""
        concerned: dict[str, tuple[list[StoredRun], dict[str, None]]] = {}
        for run in self.runs:
            for model, line in run.caveats:
                runs, models = concerned.setdefault(line, ([], {}))
                runs.append(run)
                models[model] = None
        return [f"{self._named(runs)} ({', '.join(models)}): {line}" for line, (runs, models) in concerned.items()]

    def notes(self) -> list[str]:
        """Returns how the runs were evaluated, and which of their stages lie in other runs."""
        concerned: dict[str, list[StoredRun]] = {}
        for run in self.runs:
            for stage, owner in run.shared.items():
                concerned.setdefault(f"{stage} is that of {owner}.", []).append(run)
            if run.evaluation:
                concerned.setdefault(run.evaluation.method, []).append(run)
        return [f"{self._named(runs)}: {line}" for line, runs in concerned.items() if line]

    def _stage_warnings(self, stage: str) -> Iterator[str]:
        having = [run for run in self.runs if stage in run.stages]
        tokenizers = None if stage == "rl" else self._sides(having, lambda run: run.tokenizer(stage))
        if tokenizers:
            yield (
                f"The losses of {stage} are per token, and not comparable between different tokenizers ({tokenizers}). "
                "Compare bits per byte."
            )
        if stage != "pretrain":
            if sides := self._sides(having, lambda run: _held_out_settings(run, stage)):
                yield f"The held-out scores of {stage} are not comparable, since its held-out data differ ({sides})."
            return
        for source in dict.fromkeys(name for run in having if run.manifest for name in run.manifest.sources):
            if sides := self._sides(having, partial(_validation_of, source)):
                yield (
                    f"The held-out rows of {source} differ ({sides}), so its held-out loss is not comparable, nor are "
                    f"its bits per byte{' unless the documents are the same' if tokenizers else ''}. "
                    "Solutions bits per byte do not depend on them."
                )

    def _sides(self, runs: Sequence[StoredRun], kind: Callable[[StoredRun], Hashable]) -> str | None:
        """Names the runs of each kind, or returns None if all are of one. A run whose kind is None is left out."""
        sides: dict[Hashable, list[StoredRun]] = {}
        for run in runs:
            if (found := kind(run)) is not None:
                sides.setdefault(found, []).append(run)
        return " | ".join(map(self._named, sides.values())) if len(sides) > 1 else None

    def _named(self, runs: Sequence[StoredRun]) -> str:
        """Names runs briefly: a whole group by its letter."""
        if len(set(runs)) == len(self.runs) > 1:
            return "All runs"
        names: list[str] = []
        for group in self.groups:
            members = [run for run in group.runs if run in runs]
            names += [group.mark] if len(members) == len(group.runs) else map(self.label, members)
        return ", ".join(names)


def common_start(texts: Sequence[str]) -> str:
    alike = itertools.takewhile(lambda chars: len(set(chars)) == 1, zip(*texts, strict=False))
    return "".join(chars[0] for chars in alike)


def _matching(wanted: str, metrics: Iterable[str]) -> list[str]:
    return [name for name in metrics if name == wanted or (wanted.endswith("/") and name.startswith(wanted))]


def _grouped(runs: Iterable[StoredRun]) -> list[list[StoredRun]]:
    members: dict[str, list[StoredRun]] = {}
    for run in runs:
        inputs = {key: _identity(key, each) for stage in run.inputs.values() for key, each in stage.items()}
        settings = {stage: each | {MIXTURE_SEED: None} for stage, each in run.settings.items()}
        members.setdefault(fingerprint([settings, inputs]), []).append(run)
    return list(members.values())


def _identity(key: str, given: Input | None) -> str | None:
    """Returns what tells inputs apart: the content and not the place, but also which function of a file it is."""
    if not given:
        return None
    member = given.location.rpartition(":")[2] if key.endswith((".function", ".class")) else ""
    return (given.digest or given.location) + member


def _input_labels(inputs: Sequence[Input | None]) -> list[str | None]:
    """Names each input by its place, and also by its digest where that place held different things."""
    given = list(filter(None, inputs))

    def label(each: Input) -> str:
        is_ambiguous = any(other.location == each.location and other.digest != each.digest for other in given)
        place = _without_common_folder(each.location, [other.location for other in given])
        return f"{place} ({each.digest[:8]})" if is_ambiguous else place

    return [label(each) if each else None for each in inputs]


def _without_common_folder(location: str, locations: Sequence[str]) -> str:
    folder = common_start(locations).rpartition("/")[0]
    return location.removeprefix(f"{folder}/") if location.startswith("/") else location


def _pattern(names: Sequence[str]) -> str:
    if len(names) == 1:
        return names[0]
    start = common_start(names)
    return f"{start}*{common_start([name[len(start) :][::-1] for name in names])[::-1]}"


def _validation_of(source: str, run: StoredRun) -> Hashable:
    if run.manifest and source in run.manifest.sources:
        return run.manifest.sources[source].validation.sha256, run.manifest.seq_len
    return None


def _problems_of(key: str, run: StoredRun) -> Hashable:
    given = run.inputs.get("evaluate", {}).get(key)
    return (given.digest, run.settings["evaluate"].get("evaluate.max_problems")) if given else None


def _held_out_settings(run: StoredRun, stage: str) -> str:
    """Returns a digest of all that chooses the held-out examples of a stage after pretraining."""
    values = run.settings[stage] | {key: each.digest for key, each in run.inputs[stage].items()}
    prefixes = tuple(f"{stage}.{name}" for name in _HELD_OUT_KEYS)
    chosen = {key: each for key, each in values.items() if key.startswith(prefixes) and key[-7:] != ".weight"}
    return fingerprint([chosen, sorted(run.stages[stage].binding.kept_out)])


def _thinned(points: Points) -> Points:
    """Averages a long series over runs of steps."""
    stretches = np.array_split(np.array(sorted(points), float), min(_POINTS, len(points)))
    return [(float(x), float(y)) for x, y in (stretch.mean(0) for stretch in stretches)]
