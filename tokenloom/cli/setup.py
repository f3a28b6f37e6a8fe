"""The commands for a first contact: writing a recipe, and checking that it can run here."""

import json
import shlex
from functools import partial
from pathlib import Path
from typing import Annotated

import typer

from tokenloom.cli.arguments import AsJson, Overrides, program
from tokenloom.errors import RecipeError, TokenloomError
from tokenloom.tasks.common.text import columns, printable

app = typer.Typer()
command = partial(app.command, rich_help_panel="Set up")


@command()
def init(
    path: Annotated[Path, typer.Argument(help="The recipe's file or folder.")] = Path("recipe.yaml"),
    autocomplete: Annotated[bool, typer.Option("--autocomplete", help="Continue a model on your checkouts.")] = False,
) -> None:
    """Write a commented recipe, and the schema that gives editors completion."""
    from tokenloom.configs.starter import write_starter

    started = write_starter(path, "autocomplete" if autocomplete else "starter")
    recipe, schema = shlex.quote(str(started.recipe)), shlex.quote(str(started.schema))
    print(f"Wrote {recipe}. Editors complete its keys from {schema}.")
    if started.schema_differs:
        print(f"That file was there and differs from this release's. Renew it with: {program()} schema > {schema}")
    print("Put your checkouts in repos/ beside it. Next:" if autocomplete else "It runs as it is. Next:")
    for verb in ("doctor", "plan", "run"):
        print(f"  {program()} {verb} {recipe}")


@command()
def schema() -> None:
    """Print the JSON Schema of recipes."""
    from tokenloom.configs.starter import recipe_schema

    print(recipe_schema(), end="")


@command()
def doctor(
    recipe: Annotated[str | None, typer.Argument(metavar="[RECIPE]", help="Check what this recipe needs.")] = None,
    overrides: Overrides = None,
    timeout: Annotated[int, typer.Option(min=1, max=3600, metavar="SECONDS", help="Wait at most this long.")] = 30,
    as_json: AsJson = False,
) -> None:
    """Check the store, credentials, data, Hub, GPU, sandbox and Prefect, with a remedy for each failure."""
    from tokenloom.cli.doctor import examine
    from tokenloom.configs.loader import load_recipe

    if overrides and not recipe:
        raise RecipeError("--set changes a recipe. Name one, as in: tokenloom doctor quickstart --set KEY=VALUE")
    failed = []
    for name, finding in examine(load_recipe(recipe, overrides or ()) if recipe else None, timeout):
        text = printable(" ".join(finding.text.split()))
        line = json.dumps({"check": name, "outcome": finding.outcome, "text": text})
        print(line if as_json else f"{finding.outcome:8} {name:12} {text}", flush=True)
        if finding.outcome == "failed":
            failed.append(name)
    if failed:
        raise TokenloomError(f"These checks failed: {', '.join(failed)}. Each line above gives its remedy.")


@command()
def datasets(as_json: AsJson = False) -> None:
    """List the registered pairs of mode and backend. Every mode also reads Arrow, CSV and TSV files."""
    from tokenloom.tasks.data.factory import DatasetFactory

    pairs = DatasetFactory.list_available_datasets()
    rows = [("mode", "backend", "class"), *(tuple(pair.values()) for pair in pairs.values())]
    print(json.dumps(pairs) if as_json else columns(rows, left=3))
