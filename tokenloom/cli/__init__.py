"""The command line. Each module has one subject's commands, and what they print.

A command imports what it needs within its function, so that `--help` and the commands that only read start quickly.
"""

import logging
import sys

import typer

from tokenloom.cli import compare, look, models, operate, setup, trace, train
from tokenloom.errors import TokenloomError
from tokenloom.flows.runtime.startup import set_prefect_defaults
from tokenloom.tasks.common.resources import collect_rarely
from tokenloom.tasks.common.text import printable

app = typer.Typer(
    help="Exact token mixtures, pretraining, SFT and RL for small code models, on Prefect.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
for subject in (setup, train, look, compare, trace, models, operate):
    app.add_typer(subject.app)


def main() -> None:
    collect_rarely()
    set_prefect_defaults()  # before any command imports Prefect
    logging.raiseExceptions = False  # or Prefect complains of each log line that an absent server misses
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    try:
        app()
    except TokenloomError as error:
        print(printable(f"Error: {error}", keep="\n\t"), file=sys.stderr)
        sys.exit(error.exit_status)
    except OSError as error:
        print(
            printable(f"Error: {error}. Finished work is kept: mend that and run the command again."), file=sys.stderr
        )
        sys.exit(1)
