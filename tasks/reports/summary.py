"""A run's summary: where the model is, what each stage made, and what to do next.

A command prints it at its end, and the parent flow keeps it as one page in the UI.
"""

import math
import shlex
from collections.abc import Iterator, Mapping, Sequence
from itertools import groupby
from statistics import fmean, variance

from tokenloom.configs.schema import VISION_STAGES, Recipe
from tokenloom.storage.batches import BatchFolder, Update, read_problem_counts
from tokenloom.storage.evaluations import Change, Score
from tokenloom.storage.examples import Tally, read_prepared
from tokenloom.storage.runs import TrainFolder, TrainState, recipe_key
from tokenloom.storage.store import Store
from tokenloom.tasks.common.text import Columns, columns, counted, escaped, fenced, paragraph, printable, table
from tokenloom.tasks.data.chat import REMEDY
from tokenloom.tasks.data.quickstart import PROTOCOL
from tokenloom.tasks.reports.runs import TRAINERS_BITS, held_out_scores
from tokenloom.tasks.rl.problems import omissions
from tokenloom.tasks.stages.base import Stage
from tokenloom.tasks.stages.evaluate import EvaluateStage
from tokenloom.tasks.stages.mixture import MixtureStage
from tokenloom.tasks.stages.registry import REGISTRY
from tokenloom.tasks.stages.rl import RlStage
from tokenloom.tasks.stages.sample import SampleStage
from tokenloom.tasks.stages.supervised import PretrainStage
from tokenloom.tasks.stages.training import TrainingStage

_TOY = (
    "This model is a toy, and so are its SFT and RL problems: generated one-line functions.\n"
    "Half of the SFT answers carry a planted bug, a wrong operator, so that RL has something to mend."
)


def summary_lines(stages: Sequence[Stage], program: str, arguments: str) -> Iterator[str]:
    """Yields the summary as a terminal or a log shows it. The model's place comes first, and how to try it last."""
    model = _model_lines(stages, program, arguments)
    yield from ["", model[0]] if model else []
    for stage in stages:
        yield from ("", *stage_summary(stage))
    yield from ("", *model[1:])


def summary_page(recipe: Recipe, done: Sequence[Stage], problem: str | None = None) -> str:
    """Returns Markdown on the stages that are done, the last first. `problem` is why the run has stopped."""
    left = [REGISTRY[name].title for name in recipe.stages if name not in {stage.name for stage in done}]
    state = "is finished" if not left else "has failed" if problem else "is not finished"
    parts = [f"# {escaped(recipe.name)} {state}"]
    if left:
        parts.append(f"Still to come: {', '.join(left)}.")
    if problem:
        parts += [fenced(problem), "Finished work is kept. Mend the cause, and run it again."]
    if model := _model_lines(done, "tokenloom", stored_recipe(recipe)):
        parts.append(fenced("\n".join(model)))
    for heading, *lines in map(stage_summary, reversed(done)):
        title, _, detail = heading.partition(": ")
        parts.append(f"## {escaped(title)}")
        for line in filter(None, [detail, *lines]):
            parts.append(table(line.rows[0], line.rows[1:]) if isinstance(line, Columns) else escaped(line))
    return "\n\n".join(parts) + "\n"


def headline(stage: Stage) -> list[str]:
    """Returns the result of a run that ends with the stage. Figures come first, since the UI cuts a line short."""
    name, scores, caveats = stage.name, tuple[Score, ...](), 0
    if isinstance(stage, EvaluateStage) and (evaluation := stage.folder.evaluation()):
        last = evaluation.models[-1]
        name, scores, caveats = last.name, last.scores, len(last.caveats)
    elif isinstance(stage, TrainingStage):
        scores = held_out_scores(name, stage.folder.finished_model().standing.held_out[-1])
    if not scores:
        return stage_summary(stage)[:1]
    rates = [f"{each.value:.1%} {each.name}" for each in scores if each.interval]
    lines = [f"Scores of {name}", *(rates or (f"{each} {each.name}" for each in scores))]
    return [*lines, f"Open this for {counted(caveats, 'caveats')}."] if caveats else lines


def stored_recipe(recipe: Recipe) -> str:
    """Returns the argument that names a run in any command, on any machine that has its store."""
    return shlex.quote(Store(recipe.store).location(recipe_key(recipe.name)))


def _model_lines(stages: Sequence[Stage], program: str, arguments: str) -> list[str]:
    """Returns where the last of these stages' models is, and then how to try it."""
    if not (trained := [stage for stage in stages if isinstance(stage, TrainingStage)]):
        return []
    last, recipe, prompt = trained[-1], trained[-1].recipe, "PROMPT"
    patterns = [pattern for block in (recipe.sft, recipe.rl) if block for pattern in block.dataset.files or ()]
    is_toy = any(pattern.startswith(f"{PROTOCOL}://") for pattern in patterns)
    if last.name in VISION_STAGES:
        prompt = '"Describe the image." --image FILE'
    elif is_toy and last.name != "pretrain":
        prompt = '"Write f(x) to return x plus 7."'
    command = f"{program} generate {arguments} {prompt}"
    return [f"Model:       {last.folder.location}/model", *[_TOY] * is_toy, f"Try it:      {command}"]


def stage_summary(stage: Stage) -> list[str]:
    """Returns a stage's lines. The first is its title, with any detail after a colon."""
    title = REGISTRY[stage.name].title
    match stage:
        case MixtureStage():
            return list(_mixture(stage))
        case TrainingStage():
            state = stage.folder.finished_model().standing
            steps = counted(state.step, "batches" if stage.name == "rl" else "steps")
            return [f"{title}: {steps} on {sum(state.tokens.values()):,} tokens", *_training(stage, state)]
        case SampleStage():
            return [f"{title}: {stage.progress()}", *_sampling(stage)]
        case EvaluateStage():
            return [title, *_evaluation(stage)]
    return [f"{title}: {stage.progress()}"]


def _mixture(stage: MixtureStage) -> Iterator[str]:
    folder = stage.folder
    if not (manifest := folder.manifest()):
        yield f"Mixture {stage.owner}: {counted(len(folder.built_shards()), 'shards')} so far, and not finished"
        return
    size = f"{counted(manifest.rows, 'rows')} in {counted(len(manifest.shards), 'shards')}"
    yield f"Mixture: {size}, in {folder.location}"
    rows = [
        (name, f"{each.tokens:,}", f"{each.quota:,}", f"{each.documents:,}", f"{each.held_out_documents:,}")
        for name, each in manifest.sources.items()
    ]
    yield columns([("source", "tokens", "quota", "documents", "held out"), *rows])
    for name, source in manifest.sources.items():
        if skipped := ", ".join(f"{reason} {count:,}" for reason, count in source.skipped.items()):
            yield f"  Skipped in {name}: {skipped}"
        if source.epochs > 1:
            yield f"  {name} repeats: {source.epochs:.2f} epochs"
        if source.line_epochs:
            yield f"  {name} with the mixtures that this one continues: {source.line_epochs:.2f} epochs"
        yield from (f"  Warning: {warning}" for warning in (source.profile.warnings if source.profile else ()))
    yield f"  Report: {folder.store.location(folder.report_key)}"


def _training(stage: TrainingStage, state: TrainState) -> Iterator[str]:
    folder = stage.folder
    before = {each.name: str(each) for each in held_out_scores(stage.name, state.held_out[0])}
    rows = [
        (each.name, before.get(each.name, ""), str(each))
        for each in held_out_scores(stage.name, state.held_out[-1])
        # The evaluation measures bits per byte on plain text, and a summary has one value for each figure.
        if not (each.name.startswith(TRAINERS_BITS) and stage.recipe.measures_held_out)
    ]
    if not rows:
        yield "  Nothing was held out to measure. Raise `holdout`, or add data."
    if isinstance(stage, RlStage):
        yield from _rl(stage, state, rows)
    elif rows:
        yield columns([("", "before", "after"), *rows])
    if sizes := ", ".join(f"{count:,} tokens of {name}" for name, count in state.held_out[-1].tokens.items()):
        yield f"  Measured on {sizes}."
    if isinstance(stage, PretrainStage):
        if (earlier := stage.model.earlier_rows) and (manifest := stage.mixture.folder.manifest()):
            epochs = (earlier + min(manifest.rows, state.step * stage.model.block.batch_rows)) / manifest.rows
            yield f"  It read on from row {earlier % manifest.rows:,}: {epochs:.2f} epochs over the whole line."
    elif prepared := read_prepared(folder):
        yield f"  An epoch has {counted(prepared.rows, 'rows')}, {prepared.fill:.1%} full."
        yield from dropped_lines(prepared.sets)
    for picture in ("curves", "timeline"):
        if folder.store.exists(key := folder.key(f"{picture}.png")):
            yield f"  {picture.capitalize()}: {folder.store.location(key)}"


def dropped_lines(tallies: Mapping[str, Tally]) -> Iterator[str]:
    """Yields a line for each way in which records, or parts of them, were not trained on."""
    for name, tally in tallies.items():
        of = f"of {counted(tally.records, 'records')}" + (f" of {name}" if name else "")
        if tally.cut:
            yield f"  Cut to a row's length: {tally.cut:,} {of}."
        for reason, count in tally.dropped.items():
            yield f"  Dropped, {reason}: {count:,} {of}. The first is {printable(tally.first_dropped[reason])}"
        for kind, count in tally.omitted.items():
            yield f"  Warning: the chat template leaves out {kind}, in {count:,} {of}. {REMEDY}"
        for field, count in tally.unread.items():
            yield f"  Plays no part: the field `{printable(field)}`, in {count:,} {of}."


def _rl(stage: RlStage, state: TrainState, held_out: Sequence[Sequence[str]]) -> Iterator[str]:
    updates = [each for batch in range(state.step) if (each := BatchFolder.training(stage.folder, batch).update())]
    first, last = early_and_late(updates)
    rewards = [("reward, early and late", f"{fmean(first):.2f}", f"{fmean(last):.2f}")] if updates else []
    yield columns([("", "before", "after"), *held_out, *rewards])
    if change := _held_out_change(stage.folder, state.step):
        yield f"  Paired by problem, the held-out pass rate changed by {change} points."
    if all(each.loss is None for each in updates):
        yield "  Warning: no group's samples differed in reward, so RL changed no weight. See `tokenloom probe`."
    elif not (change and change.low > 0) and not has_risen(first, last):
        yield (
            "  Warning: the reward has not moved beyond its noise. Raise rl.batches or rl.learning_rate, or see "
            "with `tokenloom probe` whether the problems suit the model."
        )
    if counts := read_problem_counts(stage.folder):
        groups, pool = counted(state.step * stage.block.groups, "groups"), counted(counts.training, "problems")
        yield f"  It drew {groups} from {pool}, with {counts.measured:,} held out for the pass rate."
        yield from (f"  {printable(line)}" for line in omissions(counts))
    yield f"  Samples: in Prefect's UI, among the artifacts of the flow run {stage.owner}-rl"


def _held_out_change(run: TrainFolder, last_version: int) -> Change | None:
    folders = [BatchFolder.held_out(run, version) for version in (0, last_version)]
    if not all(each.has_scores() for each in folders):
        return None
    before, after = (
        [fmean(each.passed for each in group) for _, group in groupby(folder.scores(), lambda each: each.group_id)]
        for folder in folders
    )
    return Change.paired(before, after) if len(before) == len(after) else None


def early_and_late(updates: Sequence[Update]) -> tuple[list[float], list[float]]:
    """Returns the rewards of each problem's first and last group, or else of the first and last third of the batches.

    Once problems come again, the batches' own rewards also rise because unsolved problems are posed less often.
    """
    first: dict[str, float] = {}
    last: dict[str, float] = {}
    for problem, reward in (pair for update in updates for pair in update.by_problem.items()):
        (last if problem in first else first)[problem] = reward
    if 4 * len(last) > len(first) > 1:
        return [first[problem] for problem in last], list(last.values())
    rewards, third = [each.reward for each in updates], math.ceil(len(updates) / 3)
    return rewards[:third], rewards[-third:]


def has_risen(first: Sequence[float], last: Sequence[float]) -> bool:
    """Whether the later rewards' mean is above the earlier ones' by over two standard errors."""
    return len(first) > 1 and fmean(last) - fmean(first) > 2 * math.sqrt(
        (variance(first) + variance(last)) / len(first)
    )


def _sampling(stage: SampleStage) -> Iterator[str]:
    sampled, counts = stage.folder.finished(), read_problem_counts(stage.folder)
    drawn, kept = counted(sampled.problems * stage.block.samples, "samples"), counted(sampled.kept, "answers")
    yield f"  Of {drawn}, {sampled.pass_rate} passed, and {sampled.cut_off:,} were cut off. It kept {kept}."
    yield from (f"  {printable(line)}" for line in (omissions(counts) if counts else ()))


def _evaluation(stage: EvaluateStage) -> Iterator[str]:
    evaluation = stage.folder.evaluation()
    assert evaluation
    yield from map(columns, filter(None, [evaluation.rows(), evaluation.change_rows()]))
    warnings = [f"{model.name}: {warning}" for model in evaluation.models for warning in model.warnings]
    yield from map(paragraph, [evaluation.method, *evaluation.caveats(), *warnings])
    yield f"  Report: {stage.folder.store.location(stage.folder.report_key)}"
    if stage.block.samples:
        yield f"  Samples: in Prefect's UI, among the artifacts of the flow run {stage.owner}-evaluate"
