"""The commands that show runs side by side: `compare`, and `sweep`, which first runs a recipe over several values."""

import json
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from fnmatch import fnmatchcase
from typing import TYPE_CHECKING, Annotated

import typer

from tokenloom.cli.arguments import AsJson, Overrides, RecipeName, load
from tokenloom.errors import RecipeError, TokenloomError
from tokenloom.tasks.common.text import columns, printable, some

if TYPE_CHECKING:
    from tokenloom.tasks.reports.comparison import Comparison
    from tokenloom.tasks.reports.runs import RunName

app = typer.Typer()


@app.command(rich_help_panel="Look")
def compare(
    recipes: Annotated[list[str], typer.Argument(metavar="RECIPE...", help="YAML files, or bundled recipes.")],
    overrides: Overrides = None,
    run: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME", help="Compare this run of the recipes' stores instead. It may be a glob."),
    ] = None,
    curve: Annotated[list[str] | None, typer.Option(metavar="METRIC", help="Draw only this metric.")] = None,
    no_artifact: Annotated[bool, typer.Option("--no-artifact", help="Publish nothing in Prefect.")] = False,
    as_json: AsJson = False,
) -> None:
    """Show runs side by side: the settings that differ, the scores, and overlaid curves."""
    from tokenloom import pipeline
    from tokenloom.tasks.reports.comparison import Comparison
    from tokenloom.tasks.reports.runs import RunName, stored_runs

    loaded = [load(recipe, overrides) for recipe in recipes]
    stores = list(dict.fromkeys(each.store for each in loaded))
    stored = [each for store in stores for each in stored_runs(store)]
    comparison = Comparison.of(_named_runs(stored, run, stores) if run else map(RunName.of, loaded))
    if not comparison.runs:
        names = printable(", ".join(each.name for each in comparison.missing))
        raise RecipeError(f"There is nothing of {names} to compare. Run that first, or {_choices(stored, stores)}.")
    if not run and len(comparison.runs) + len(comparison.missing) < len(set(recipes)):
        raise RecipeError(
            "Some of the recipes have the same `name` and `store`, and so are one run. Give each its own."
        )
    comparison.check_metrics(curve or ())
    _show(comparison, curve, as_json)
    if not no_artifact:
        pipeline.publish(comparison)


@app.command(rich_help_panel="Train")
def sweep(
    recipe: RecipeName,
    grid: Annotated[list[str], typer.Argument(metavar="KEY=V1,V2...", help="Several keys make a grid.")],
    overrides: Overrides = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Check and list the variants, and run none.")] = False,
    as_json: AsJson = False,
) -> None:
    """Run the recipe once for each value of a key, and compare the runs. Work that they have in common is shared."""
    from tokenloom import pipeline
    from tokenloom.tasks.stages.sweep import check_variants, variants_of

    variants = variants_of(recipe, grid, overrides or ())
    if dry_run:
        check_variants(variants)
        folders = {each.name: {stage.name: stage.folder.folder for stage in each.stages} for each in variants}
        rows = [
            (each.name if at == 0 else "", stage.folder.folder, "done" if stage.is_done() else "to do")
            for each in variants
            for at, stage in enumerate(each.stages)
        ]
        print(json.dumps(folders, indent=2) if as_json else columns([("variant", "stage", ""), *rows], left=3))
        return
    comparison, failures = pipeline.sweep(variants)
    _show(comparison, None, as_json)
    if failures:
        lines = [printable(f"{name}: {cause}", keep="\n") for name, cause in failures.items()]
        raise TokenloomError(
            "\n  ".join([f"{len(failures):,} of {len(variants):,} variants failed.", *lines])
            + "\nFinished work is kept. Run the same command to try these again."
        )


def _show(comparison: "Comparison", curves: Sequence[str] | None, as_json: bool) -> None:
    from tokenloom.tasks.reports.comparison_report import CURVES, comparison_data, comparison_lines, comparison_picture

    if as_json:
        print(json.dumps(comparison_data(comparison, curves or CURVES), indent=2), flush=True)
        return
    print(*comparison_lines(comparison, max(60, shutil.get_terminal_size((120, 24)).columns)), sep="\n", flush=True)
    if picture := comparison_picture(comparison, curves or CURVES):
        with tempfile.NamedTemporaryFile(prefix="tokenloom-curves-", suffix=".png", delete=False) as file:
            file.write(picture)
        print(f"Curves: {file.name}", flush=True)


def _named_runs(stored: Sequence["RunName"], patterns: Sequence[str], stores: Sequence[str]) -> Iterator["RunName"]:
    for pattern in patterns:
        if not (found := [each for each in stored if fnmatchcase(each.name, pattern)]):
            choices = _choices(stored, stores)
            raise RecipeError(f"No run matches --run {printable(pattern)}. Run it first, or {choices}.")
        yield from found


def _choices(stored: Sequence["RunName"], stores: Sequence[str]) -> str:
    if not (names := [each.name for each in stored]):
        return f"correct `store`: there are no runs in {', '.join(stores)}"
    return f"give --run one of {some(names, 20)}"
