"""`tokenloom trace`: from a step or a row to its documents and back, and from an RL update to its samples."""

import itertools
import json
import textwrap
from collections.abc import Sequence
from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated

import typer

from tokenloom.cli.arguments import AsJson, Overrides, RecipeName, load_existing
from tokenloom.errors import RecipeError
from tokenloom.tasks.common.text import counted, printable
from tokenloom.tasks.stages.registry import stage_of

if TYPE_CHECKING:
    from tokenloom.configs.schema import Recipe
    from tokenloom.tasks.mixture.trace import Origin, Tracer

app = typer.Typer()

_RANGES_SHOWN = 40


@app.command(rich_help_panel="Look")
def trace(
    recipe: RecipeName,
    overrides: Overrides = None,
    step: Annotated[int | None, typer.Option(min=0, metavar="N", help="A pretraining step, from 0.")] = None,
    row: Annotated[int | None, typer.Option(min=0, metavar="N", help="A row of the mixture, from 0.")] = None,
    document: Annotated[str | None, typer.Option(metavar="NAME", help="A repository, its file, a URL or id.")] = None,
    batch: Annotated[int | None, typer.Option(min=0, metavar="N", help="An RL batch, from 0.")] = None,
    as_json: AsJson = False,
) -> None:
    """Show the documents behind a step or a row, the rows that hold a document, or the samples behind an update."""
    if [step, row, document, batch].count(None) != 3:
        raise RecipeError("Give exactly one of --step N, --row N, --document NAME and --batch N.")
    loaded, _ = load_existing(recipe, overrides)
    if step is not None:
        _print_rows(loaded, "step", step, as_json)
    elif row is not None:
        _print_rows(loaded, "row", row, as_json)
    elif document is not None:
        _print_document(loaded, document, as_json)
    elif batch is not None:
        _print_batch(loaded, batch, as_json)


def _tracer(recipe: "Recipe") -> "Tracer":
    from tokenloom.storage.mixtures import mixture_folder
    from tokenloom.tasks.mixture.trace import Tracer

    folder = mixture_folder(recipe)
    with folder.store.explain_errors("read"):
        plan = folder.plan()
    if not recipe.mixture or not plan:
        raise RecipeError(f"{folder.location} has no planned mixture to trace. Run `tokenloom materialize` first.")
    stage_of(recipe, "mixture").check_binding(inputs=False)  # other settings would give other rows and steps
    if recipe.pretrain:
        stage_of(recipe, "pretrain").check_binding(inputs=False)
    return Tracer(folder, recipe.mixture, plan)


def _print_rows(recipe: "Recipe", flag: str, number: int, as_json: bool) -> None:
    """Prints the documents of a "row", or of all rows of a "step"."""
    tracer, size, first = _tracer(recipe), 1, 0
    if flag == "step":
        if not recipe.pretrain:
            raise RecipeError("The recipe has no `pretrain`, and so no steps. Use --row.")
        size, first = _steps_of(recipe)
    rows = range(tracer.plan.rows)
    if number * size >= len(rows):
        raise RecipeError(f"There is no {flag} {number}. Give --{flag} a number from 0 to {(len(rows) - 1) // size}.")
    traces = (tracer.row((first + row) % len(rows)) for row in rows[number * size : (number + 1) * size])
    if as_json:
        print(json.dumps({"rows": list(map(asdict, traces))}, indent=2))
        return
    for row in traces:
        print(f"Row {row.row}: {row.tokens:,} tokens of {row.source} at offset {row.offset:,}, in shard {row.shard}")
        for document in row.documents:
            print(f"  {document.tokens:>7,}  {_origin(document)}")
            for path in document.paths:
                print(f"{'':13}{printable(path)}")


def _steps_of(recipe: "Recipe") -> tuple[int, int]:
    """Returns the rows of a step, and the first step's first row."""
    from tokenloom.tasks.train.start import StageModel, pretraining_batch

    return pretraining_batch(recipe), StageModel(recipe, "pretrain").earlier_rows


def _print_document(recipe: "Recipe", name: str, as_json: bool) -> None:
    tracer = _tracer(recipe)
    (size, first), count = _steps_of(recipe) if recipe.pretrain else (0, 0), tracer.plan.rows
    found = [
        (each, sorted({(row - first) % count // size for row in each.rows}) if size else [])
        for each in tracer.document(name)
    ]
    if as_json:
        print(json.dumps({"documents": [asdict(each) | {"steps": steps} for each, steps in found]}, indent=2))
        return
    if not found:
        print(
            f"No document of the mixture is named {printable(name)}: its unit was not needed, or no source has it. "
            "A name is a whole `repo_path` or REPO_PATH/FILE, or a text's `url` or else its `id`."
        )
    for each, steps in found:
        print(f"{each.source}: {_origin(each)}")
        whole = "".join(f" ({file.reason})" for file in each.dropped if not file.path and each.fate == "filtered")
        fate = f"Not trained on: {each.fate}{whole}"
        print(f"  {each.tokens:,} tokens in rows {_ranges(each.rows)}" if each.rows else f"  {fate}")
        if steps:
            print(f"  Steps {_ranges(steps)}")
        files = [file for file in each.dropped if file.path]
        for file in files[:_RANGES_SHOWN]:
            print(f"  Dropped {printable(file.path)}: {file.reason}")
        if len(files) > _RANGES_SHOWN:
            print(f"  And {counted(len(files) - _RANGES_SHOWN, 'more files')} (see --json)")


def _origin(origin: "Origin") -> str:
    where = printable(", ".join(filter(None, [origin.file, origin.place])))
    return f"{printable(origin.name)}  ({where})" if origin.name else where


def _ranges(numbers: Sequence[int]) -> str:
    """Writes [1, 2, 3, 7] as "1-3, 7"."""
    runs = [[n for _, n in run] for _, run in itertools.groupby(enumerate(numbers), lambda pair: pair[1] - pair[0])]
    shown = ", ".join(f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs[:_RANGES_SHOWN])
    return shown + (f" and more, {len(numbers):,} in all (see --json)" if len(runs) > _RANGES_SHOWN else "")


def _print_batch(recipe: "Recipe", batch: int, as_json: bool) -> None:
    import msgspec

    from tokenloom.storage.batches import BatchFolder
    from tokenloom.storage.runs import train_folder
    from tokenloom.tasks.rl.admission import groups_behind
    from tokenloom.tasks.train.start import start_of
    from tokenloom.tasks.train.tokenizer_files import start_prompter

    if not recipe.rl:
        raise RecipeError("The recipe has no `rl`, and so no batches. Use --step or --row.")
    run = train_folder(recipe, "rl")
    folder = BatchFolder.training(run, batch)
    with run.store.explain_errors("read"):
        trained = run.steps_taken()
    if batch >= trained or not (update := folder.update()):
        remedy = f"Give --batch a number from 0 to {trained - 1}" if trained else "Run that stage first"
        raise RecipeError(f"{run.location} has not trained on batch {batch}. {remedy}.")
    stage_of(recipe, "rl").check_binding(inputs=False)
    start = start_of(recipe, "rl")
    assert start
    groups = groups_behind(folder, start_prompter(start).vocabulary.decode)
    if as_json:
        print(json.dumps({"batch": batch, "update": msgspec.to_builtins(update), "groups": list(map(asdict, groups))}))
        return
    outcome = "no update, since no sample had an advantage" if update.loss is None else f"loss {update.loss:.5f}"
    print(f"Batch {batch} made version {batch + 1}: mean reward {update.reward:.3f}, {outcome}.")
    for group in groups:
        verdict = f"refused: {group.refusal}" if group.refusal else "admitted"
        print(f"\nGroup {group.group_id}, problem {printable(group.problem)}, {verdict}\n{_quoted(group.prompt)}")
        for member in group.members:
            each, advantage = member.trajectory, "none" if member.advantage is None else f"{member.advantage:+.3f}"
            print(
                f"  Sample {each.sample}: {printable(member.reason or 'no verdict')}, reward {each.reward}, advantage "
                f"{advantage}, {len(each.ids)} tokens of version {', '.join(map(str, sorted(set(each.versions))))}"
                f"{', cut off' if each.finish == 'length' else ''}\n{_quoted(each.text)}"
            )


def _quoted(text: str) -> str:
    return textwrap.indent(printable(text.rstrip(), keep="\n\t"), "    | ", lambda _: True)
