"""The commands that schedule, deploy, show and tidy runs."""

import sys
from functools import partial
from typing import Annotated

import typer

from tokenloom.commands.shared import Overrides, RecipeName, load

app = typer.Typer()
command = partial(app.command, rich_help_panel="Operate")


@command()
def ui(port: Annotated[int, typer.Option(min=1, max=65535)] = 4200) -> None:
    """Open the Prefect UI on the history of past runs."""
    from tokenloom.server import show_ui

    show_ui(port)


@command()
def clean(
    recipe: RecipeName,
    overrides: Overrides = None,
    yes: Annotated[bool, typer.Option("--yes", help="Do not ask.")] = False,
) -> None:
    """Free the tokenized pieces in the recipe's store, after saying what that costs."""
    from tokenloom.reports.clean import print_cost
    from tokenloom.storage.store import Store
    from tokenloom.tasks import clean as cleaning

    store = Store(load(recipe, overrides).store)
    with store.explained("read"):
        planned = cleaning.plan_cleaning(store)
    print_cost(store, planned)
    if planned.pieces and (yes or (sys.stdin.isatty() and typer.confirm("Free them?"))):
        cleaning.clean(store, planned)
        print("Freed.")
    elif planned.pieces:
        print("Nothing was deleted. Add --yes to free them.")
