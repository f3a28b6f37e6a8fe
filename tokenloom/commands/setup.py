"""The commands for a first contact."""

from functools import partial

import typer

from tokenloom.commands.shared import AsJson

app = typer.Typer()
command = partial(app.command, rich_help_panel="Set up")


@command()
def datasets(as_json: AsJson = False) -> None:
    """List the pairs of mode and backend that can be read."""
    from tokenloom.reports.datasets import print_pairs

    print_pairs(as_json)
