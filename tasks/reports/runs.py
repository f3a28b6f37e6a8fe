"""A run as the store recorded it, for a comparison: its settings, its scores, its curves, and what it still lacks.

No recipe is needed. A run's stages are its own, and those of other runs that it started from or scored.
"""

import posixpath
from collections import Counter, defaultdict
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from tokenloom.configs.blocks import MODEL_STAGES
from tokenloom.configs.schema import Recipe
from tokenloom.configs.settings import migrated
from tokenloom.errors import DamagedError
from tokenloom.storage.batches import BatchFolder
from tokenloom.storage.evaluations import Evaluation, EvaluationFolder, ModelScores, Score
from tokenloom.storage.mixtures import Manifest, MixtureFolder
from tokenloom.storage.runs import Measurement, Snapshot, TrainFolder, read_metrics
from tokenloom.storage.stages import Binding, Input, StageFolder
from tokenloom.storage.store import Store
from tokenloom.tasks.common.text import counted
from tokenloom.tasks.stages.checks import changed_stages

Points = list[tuple[float, float]]

MIXTURE_SEED = "mixture.seed"
HELD_OUT_PASS_RATE = "held-out pass rate"
TRAINERS_BITS = "trainer's bits per byte"


def held_out_scores(stage: str, measured: Measurement) -> tuple[Score, ...]:
    """Returns a trainer's held-out figures, under the names that every report gives them."""
    values = measured.values
    if stage == "rl":
        interval = (values["low"], values["high"]) if "low" in values else None
        return (Score(HELD_OUT_PASS_RATE, values["pass rate"], interval),) if values else ()
    return (
        *(Score(f"held-out loss, {name}", loss) for name, loss in values.items()),
        *(Score(f"{TRAINERS_BITS}, {name}", bits) for name, bits in measured.bits_per_byte.items()),
    )


@dataclass(frozen=True)
class RunName:
    """Where a run is. A recipe also tells its `mixture`, the `stages` to expect, and those that it has `changed`."""

    store: str
    name: str
    mixture: str | None = None
    stages: tuple[str, ...] = ()
    changed: tuple[str, ...] = ()
    recipe: Recipe | None = field(default=None, compare=False)
    """It tells which keys an earlier release left unsaid."""

    @classmethod
    def of(cls, recipe: Recipe) -> "RunName":
        return cls(recipe.store, recipe.name, recipe.mixture_name, recipe.stages, changed_stages(recipe), recipe)


@dataclass(frozen=True)
class StoredStage:
    """A training stage that has begun. It has a `model` once it is finished."""

    folder: TrainFolder
    binding: Binding
    model: Snapshot | None

    @cached_property
    def curves(self) -> dict[str, Points]:
        """Each metric by the tokens trained on, so that runs with other batch sizes line up. RL's go by batch."""
        curves = defaultdict(list)
        if self.folder.stage != "rl":
            for metrics in read_metrics(self.folder):
                for name, value in metrics.values.items():
                    curves[name].append((metrics.values.get("tokens", 0.0), value))
            return dict(curves)
        for batch in range(self.folder.steps_stored()):
            with suppress(DamagedError):  # a gap in a curve is no reason to withhold the rest
                if update := BatchFolder.training(self.folder, batch).update():
                    for name, value in {"reward": update.reward, **update.figures}.items():
                        curves[name].append((batch, value))
        for each in self.model.standing.held_out if self.model else ():
            if each.values:
                curves["held_out_pass_rate"].append((each.step, each.values["pass rate"]))
        return dict(curves)


@dataclass(frozen=True)
class ScoredStage:
    """The scores of one model, from its training and from `evaluate`."""

    digest: str
    scores: dict[str, Score]


@dataclass(eq=False)
class StoredRun:
    """Building it reads the run from its store. `settings` and `inputs` are by stage, and then by recipe key."""

    where: RunName
    stages: dict[str, StoredStage] = field(init=False, default_factory=dict)
    settings: dict[str, dict[str, Any]] = field(init=False, default_factory=dict)
    inputs: dict[str, dict[str, Input]] = field(init=False, default_factory=dict)
    models: dict[str, ScoredStage] = field(init=False, default_factory=dict)
    manifest: Manifest | None = field(init=False, default=None)
    evaluation: Evaluation | None = field(init=False, default=None)
    seeds: list[int] = field(init=False, default_factory=list)
    """Those of its stages, each once. There are several if it started from a run with another seed."""
    caveats: list[tuple[str, str]] = field(init=False, default_factory=list)
    """Each with the model that it concerns."""
    problems: list[str] = field(init=False, default_factory=list)
    """What is missing, unfinished or out of date, each as a sentence."""

    def __post_init__(self) -> None:
        store = Store(self.where.store)
        with store.explain_errors("read"):
            evaluation_folder = EvaluationFolder.at(store, self.name)
            self.evaluation = evaluation_folder.evaluation()
            self._find_stages(store)
            self._read_mixture(store)
            for name, stage in self.stages.items():
                self._read_stage(name, stage)
            self._read_evaluation(evaluation_folder)
        if not self.settings:
            self.problems = [f"{self.where.store} holds nothing of it."]
        elif missing := [name for name in self.where.stages if name not in self.settings]:
            self.problems.append(f"Not started: {', '.join(missing)}.")
        if changed := ", ".join(self.where.changed):
            self.problems.append(f"The recipe now has other settings for {changed}. Those shown are the stored ones.")

    @property
    def name(self) -> str:
        return self.where.name

    @property
    def mixture_seed(self) -> int:
        return int(self.settings.get("mixture", {}).get(MIXTURE_SEED, 0))

    @property
    def shared(self) -> dict[str, str]:
        """The run that holds each stage that is not this one's own."""
        return {name: stage.folder.run for name, stage in self.stages.items() if stage.folder.run != self.name}

    def tokenizer(self, stage: str) -> str | None:
        """Returns a checksum of the stage's tokenizer, if the store has it yet."""
        if stage == "pretrain" and self.manifest:
            return self.manifest.tokenizer.sha256
        model = self.stages[stage].model
        return model.files["tokenizer.json"].sha256 if model else None

    def _find_stages(self, store: Store) -> None:
        found = {}
        for name in MODEL_STAGES:
            if binding := (folder := TrainFolder.at(store, self.name, name)).binding():
                found[name] = StoredStage(folder, binding, folder.model())
        inputs = self.evaluation.inputs if self.evaluation else {}
        scored = [each for key, each in inputs.items() if key.startswith("models.") and "/" in key]
        times = Counter(posixpath.basename(each.location) for each in scored)
        for name in reversed(MODEL_STAGES):
            links = [stage.binding.inputs.get(f"{later}.from") for later, stage in found.items()]
            for link in filter(None, [*links, *(scored if times[name] == 1 else ())]):
                folder = TrainFolder(store, link.location)
                if name not in found and folder.stage == name:
                    binding, model = folder.binding(), folder.model()
                    if binding and model and model.digest == link.digest:
                        found[name] = StoredStage(folder, binding, model)
        self.stages = {name: found[name] for name in MODEL_STAGES if name in found}

    def _read_mixture(self, store: Store) -> None:
        trained_on = self.stages["pretrain"].binding.inputs.get("mixture") if "pretrain" in self.stages else None
        used = trained_on or (self.evaluation.inputs.get("mixture") if self.evaluation else None)
        folder = MixtureFolder(store, used.location if used else f"mixtures/{self.where.mixture or self.name}")
        binding, manifest = folder.binding(), folder.manifest()
        if used and not (binding and manifest and manifest.digest == used.digest):
            self.problems.append(f"Its mixture is no longer in {folder.location}, so those settings are not known.")
            self.settings["mixture"], self.inputs["mixture"] = {}, {"mixture": used}
        elif binding:
            self.manifest = manifest
            self._add("mixture", binding, binding.inputs)
            if not manifest:
                self._note_unfinished("mixture", folder)

    def _read_stage(self, name: str, stage: StoredStage) -> None:
        # An input that is another of the run's stages is compared by that stage's settings.
        known = {each.folder.folder for each in self.stages.values()}
        inputs = {
            key: each for key, each in stage.binding.inputs.items() if key != "mixture" and each.location not in known
        }
        self._add(name, stage.binding, inputs)
        if not stage.model:
            self._note_unfinished(name, stage.folder, f", with {counted(stage.folder.steps_stored(), 'steps')} stored")
            return
        if name == "rl":  # a binding leaves it out, since a run may be extended
            self.settings[name]["rl.batches"] = stage.model.standing.step
            if stage.folder.steps_stored() > stage.model.standing.step:
                self._note_unfinished(name, stage.folder, f", and is scored at batch {stage.model.standing.step:,}")
        scores = {
            each.name: each for last in stage.model.standing.held_out[-1:] for each in held_out_scores(name, last)
        }
        self.models[name] = ScoredStage(stage.model.digest, scores)

    def _read_evaluation(self, folder: EvaluationFolder) -> None:
        if not (binding := folder.binding()):
            return
        stored = self.evaluation.inputs if self.evaluation else {}
        inputs = {f"evaluate.{key}": each for key, each in stored.items() if key.startswith("sets.")}
        if "models.loaded" in stored and not self.stages:
            inputs["model.load"] = stored["models.loaded"]
        self._add("evaluate", binding, inputs)
        if self.evaluation and not folder.current():
            self.problems.append("Its evaluation is by an earlier grader, and is left out. Evaluate it again.")
            self.evaluation = None
            return
        if not self.evaluation or folder.failure():
            self._note_unfinished("evaluate", folder)
        for scored in self.evaluation.models if self.evaluation else ():
            self._add_scores(scored)

    def _add_scores(self, scored: ModelScores) -> None:
        name = scored.name
        if (stage := name.rpartition("/")[2]) in self.models and self.models[stage].digest == scored.digest:
            name = stage
        elif name in MODEL_STAGES:
            self.problems.append(f"Its evaluation is of an earlier {name} model, and is left out. Evaluate it again.")
            return
        model = self.models.setdefault(name, ScoredStage(scored.digest, {}))
        model.scores.update({score.name: score for score in scored.scores})
        self.caveats += [(name, line) for line in (*scored.caveats, *scored.warnings)]

    def _add(self, stage: str, binding: Binding, inputs: dict[str, Input]) -> None:
        settings: Mapping[str, Any] = binding.settings
        if (recipe := self.where.recipe) and stage in recipe.stages:
            settings = migrated(recipe, stage, settings, binding.edition)
        self.settings[stage] = {key: value for key, value in settings.items() if key != "seed"}
        if stage != "evaluate":
            self.settings[stage][f"{stage}.edition"] = binding.edition
        self.inputs[stage] = inputs
        if "seed" in settings and settings["seed"] not in self.seeds:
            self.seeds.append(settings["seed"])

    def _note_unfinished(self, stage: str, folder: StageFolder, progress: str = "") -> None:
        failure = folder.failure()
        cause = failure.message.partition("\n")[0] if failure else ""
        self.problems.append(f"{stage} failed{progress}: {cause}" if failure else f"{stage} is unfinished{progress}.")


def stored_runs(store: str) -> list[RunName]:
    with Store(store).explain_errors("read"):
        return [RunName(store, name) for name in Store(store).folders("runs")]
