"""The errors that users see. Each gives its cause and its remedy, and is shown without a traceback."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple


class Remedy(NamedTuple):
    """The last clause of a message, as it is said in a terminal, and in the UI's terms for a deployed run.

    Both are templates, in which `{recipe}` is the recipe as it was typed, and in `form` `{name}` is the run's name.
    """

    command: str = ""
    form: str = ""


_NONE = Remedy()
RETRY = Remedy("run the command again.", "press Retry.")
MATERIALIZE = Remedy("run `tokenloom materialize {recipe}`.", "start the deployment `materialize`.")


def restart(stage: str) -> Remedy:
    # The schedule's name takes no other settings than those that were deployed.
    form = f"deploy any change to the recipe, and start a custom run of `run` with `restart` set to {stage}."
    return Remedy(f"run `tokenloom run {{recipe}} --restart {stage}`.", form)


def repair(shard: int) -> Remedy:
    form = f"start a custom run of `repair` with `shards` set to [{shard}] and `name` to {{name}}."
    return Remedy(f"run `tokenloom repair {{recipe}} --shard {shard}`.", form)


def relist(source: str) -> Remedy:
    command = f"run `tokenloom materialize {{recipe}} --relist {source}`"
    return Remedy(f"{command}.", f"{command} in a terminal.")


class TokenloomError(Exception):
    """Work failed for a known reason."""

    exit_status = 1

    def __init__(self, cause: str, remedy: Remedy = _NONE) -> None:
        super().__init__(cause)
        self.cause, self.remedy = cause, remedy

    def __str__(self) -> str:
        return self.in_command_terms()

    def in_command_terms(self, recipe: str = "RECIPE") -> str:
        return f"{self.cause} {self.remedy.command.format(recipe=recipe)}".rstrip(" ")

    def in_form_terms(self, name: str = "the run's") -> str:
        return f"{self.cause} {self.remedy.form.format(recipe='RECIPE', name=name)}".rstrip(" ")


class Notice(TokenloomError, UserWarning):
    """What the user should know, though it stops nothing. It is shown, and never raised."""


class TransientError(TokenloomError):
    """Work failed for a transient reason, so its task is retried."""


class RecipeError(TokenloomError, ValueError):
    """The recipe or the command asks for something that cannot be done."""

    exit_status = 2


class ChangedError(RecipeError):
    """A name in the store stands for other settings or inputs than the recipe has."""


class DataError(RecipeError):
    """The files that the recipe names are missing, malformed or too small."""


class NothingNew(TokenloomError):
    """A run that continues the latest has no data that its ancestors lacked. It ends well, and stores no model."""

    exit_status = 0


class VanishedError(TokenloomError):
    """A Hub revision that a mixture froze is gone."""


class DamagedError(TokenloomError):
    """An object in the store is not what was written."""


class ServerAway(TokenloomError):
    """The Prefect server stayed away for longer than it is waited for."""


class NotRun(TokenloomError):
    """A task was given up, for a reason that is not its own."""


class ShardsFailed(TokenloomError):
    """Some shards could not be built."""

    shards: list[int]


@contextmanager
def error_context(key: str) -> Iterator[None]:
    """Puts a recipe key before the message of a `RecipeError` from the block."""
    try:
        yield
    except RecipeError as error:
        raise type(error)(f"{key}: {error.cause}", error.remedy) from None


@contextmanager
def damage_remedy(advice: str, remedy: Remedy = _NONE) -> Iterator[None]:
    """Adds a remedy to the message of a `DamagedError` from the block."""
    try:
        yield
    except DamagedError as error:
        raise DamagedError(f"{error} {advice}", remedy) from None
