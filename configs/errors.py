"""The errors that users see. Each message gives the cause and the remedy, and is shown without a traceback."""

from collections.abc import Iterator
from contextlib import contextmanager


class TokenloomError(Exception):
    """Work failed for a known reason."""

    exit_status = 1


class PassingError(TokenloomError):
    """Work failed for a reason that may pass, so its task is tried again."""


class RecipeError(TokenloomError, ValueError):
    """The recipe or the command asks for something that cannot be done."""

    exit_status = 2


class ChangedError(RecipeError):
    """A name in the store stands for other settings or inputs than the recipe has."""


class DataError(RecipeError):
    """The files that the recipe names are missing, malformed or too small."""


class VanishedError(TokenloomError):
    """A Hub revision that a mixture froze is gone."""


class DamagedError(TokenloomError):
    """An object in the store is not what was written."""


class ShardsFailed(TokenloomError):
    """The arguments are the message and the shards' numbers."""

    def __str__(self) -> str:
        return self.args[0]


@contextmanager
def blaming(key: str) -> Iterator[None]:
    """Put a recipe key before a refusal's message."""
    try:
        yield
    except RecipeError as error:
        raise type(error)(f"{key}: {error}") from None
