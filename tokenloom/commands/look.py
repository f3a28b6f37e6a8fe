"""The commands that look at a recipe, its data and its store."""

from functools import partial
from typing import Annotated

import typer

from tokenloom.commands.shared import AsJson, Overrides, RecipeName, as_typed, load, stage_named
from tokenloom.configs.errors import RecipeError

app = typer.Typer()
command = partial(app.command, rich_help_panel="Look")


@command()
def plan(recipe: RecipeName, overrides: Overrides = None) -> None:
    """Show quotas, rows, shards, steps, parameters and storage. Reads no data."""
    from tokenloom.reports.plan import print_plan

    print_plan(load(recipe, overrides))


@command()
def status(
    recipe: RecipeName,
    overrides: Overrides = None,
    as_json: AsJson = False,
) -> None:
    """Show what is done, missing or failed, and the command that continues it."""
    from tokenloom.reports.status import print_status

    print_status(load(recipe, overrides), as_typed(recipe, overrides), as_json)


@command()
def preview(
    recipe: RecipeName,
    stage: Annotated[str, typer.Argument(help="mixture, pretrain, sft, rl, vlm or vlm_sft.")],
    overrides: Overrides = None,
    limit: Annotated[int, typer.Option(min=1, metavar="N", help="How many examples.")] = 4,
    summary: Annotated[bool | None, typer.Option(help="Read and sum up the whole set. On, unless with --json.")] = None,
    as_json: AsJson = False,
) -> None:
    """Show a stage's first examples as the model gets them, with the supervised text marked, and sum up its set."""
    from tokenloom.reports.preview import print_preview

    print_preview(
        load(recipe, overrides), stage_named(stage), limit, as_json, not as_json if summary is None else summary
    )


@command()
def trace(
    recipe: RecipeName,
    overrides: Overrides = None,
    step: Annotated[int | None, typer.Option(min=0, metavar="N", help="A pretraining step, from 0.")] = None,
    row: Annotated[int | None, typer.Option(min=0, metavar="N", help="A row of the mixture, from 0.")] = None,
    document: Annotated[str | None, typer.Option(metavar="NAME", help="A repository, URL or id.")] = None,
    batch: Annotated[int | None, typer.Option(min=0, metavar="N", help="An RL batch, from 0.")] = None,
    as_json: AsJson = False,
) -> None:
    """Show the documents behind a step or a row, the rows that hold a document, or the samples behind an update."""
    from tokenloom.reports.trace import print_document, print_rows

    match step, row, document, batch:
        case (int(number), None, None, None) | (None, int(number), None, None):
            print_rows(load(recipe, overrides), number, step is not None, as_json)
        case None, None, str(name), None:
            print_document(load(recipe, overrides), name, as_json)
        case None, None, None, int(number):
            from tokenloom.reports.rl import print_batch

            print_batch(load(recipe, overrides), number, as_json)
        case _:
            raise RecipeError("Give exactly one of --step N, --row N, --document NAME and --batch N.")


@command()
def verify(recipe: RecipeName, overrides: Overrides = None) -> None:
    """Recount and rehash what is stored, and name each damaged object."""
    from tokenloom.reports.status import print_verification

    print_verification(load(recipe, overrides), as_typed(recipe, overrides))
