"""The arguments that commands share: reading them, and writing them back into the commands that reports suggest."""

import os
import shlex
import shutil
import sys
from datetime import datetime
from typing import TYPE_CHECKING, Annotated

import typer

from tokenloom.tasks.stages.registry import REGISTRY

if TYPE_CHECKING:
    from tokenloom.configs.schema import Recipe

RecipeName = Annotated[
    str, typer.Argument(metavar="RECIPE", help="A YAML file, or quickstart, nanocoder or minicoder.")
]
Overrides = Annotated[list[str] | None, typer.Option("--set", metavar="KEY=VALUE", help="Override a dotted key.")]
Restart = Annotated[str | None, typer.Option(metavar="STAGE", help="Set this stage and its dependants aside first.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]


def load(recipe: str, overrides: list[str] | None, undated: bool = False) -> "Recipe":
    from tokenloom.configs.loader import load_recipe

    loaded = load_recipe(recipe, overrides or (), undated=True)
    return loaded if undated else as_of_now(loaded)


def as_of_now(undated: "Recipe") -> "Recipe":
    """Fills in the dates in a recipe's names, and resolves it."""
    from tokenloom.configs.schema import dated
    from tokenloom.tasks.stages.resolve import resolve

    return resolve(dated(undated, datetime.now()))


def load_existing(recipe: str, overrides: list[str] | None) -> tuple["Recipe", list[str]]:
    """Loads the latest run in the store, if the name is dated. Also returns the overrides that name that run."""
    from tokenloom.tasks.stages.latest import latest_run, settings_naming

    undated = load(recipe, overrides, undated=True)
    overrides = [*(overrides or ()), *settings_naming(latest_run(undated) or undated, undated)]
    return load(recipe, overrides), overrides


def stage_named(typed: str) -> str:
    """Returns a stage's name, given that or the name of its command."""
    by_command = {entry.command: name for name, entry in REGISTRY.items()}
    return by_command.get(typed, typed)


def as_typed(recipe: str, overrides: list[str] | None) -> str:
    """Returns the recipe and its overrides as they would be typed in a shell."""
    return shlex.join([recipe, *(word for each in overrides or () for word in ("--set", each))])


def program() -> str:
    """Returns this command as the user can type it. After `make run` it is not on the PATH."""
    script = os.path.join(os.path.dirname(sys.executable), "tokenloom")
    if shutil.which("tokenloom") or not os.path.exists(script):
        return "tokenloom"
    return shlex.quote(min(script, os.path.relpath(script), key=len))
