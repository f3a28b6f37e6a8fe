"""The errors that users see, and the redaction that keeps credentials out of them.

Each message gives the cause and the remedy, and is shown without a traceback. Prefect and the store show recipes and
messages to other people, so neither may hold a credential.
"""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager

_IN_URL = re.compile(r"://[^/@]*:[^/@]*@|https?://[^/]*@|://.*[?&][\w-]*(sig|signature|token|key|secret)=", re.I)
_SECRET_NAME = re.compile(r"(^|_)(SECRET|TOKEN|KEY|PASSWORD|AUTH)(_|$)")
_LEAST_SECRET = 6  # a shorter value is a switch, such as 1 or false
# Credentials also come from files, and a client quotes a header that it finds malformed.
_SECRET_SHAPE = re.compile(
    r"(?<=://)[^/\s]+(?=@)|(?<=Bearer )[\w.-]{20,}"
    r"|(?<=Credential=)[^'\"]+|(?<=Signature=)[^\s&'\"]+|\b(hf|pnu|pnb)_[A-Za-z0-9]{20,}"
)
_IN_HEADER = re.compile(r"((?:authorization|header value)\W*(?:b['\"])?(?:Bearer|Basic) )([^'\"]+(?=['\"])|\S+)", re.I)


class TokenloomError(Exception):
    """Work failed for a known reason."""

    exit_status = 1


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
    """Some shards could not be built. The arguments are the message and the shards' numbers."""

    def __str__(self) -> str:
        return self.args[0]


@contextmanager
def error_context(key: str) -> Iterator[None]:
    """Puts a recipe key before the message of a `RecipeError` from the block."""
    try:
        yield
    except RecipeError as error:
        raise type(error)(f"{key}: {error}") from None


@contextmanager
def damage_remedy(remedy: str) -> Iterator[None]:
    """Adds a remedy to the message of a `DamagedError` from the block."""
    try:
        yield
    except DamagedError as error:
        raise DamagedError(f"{error} {remedy}") from None


def without_credentials(location: str) -> str:
    if _IN_URL.search(location):
        raise ValueError(
            "holds a credential, which Prefect and the store would show. Give the URL without it, and put "
            "credentials in the environment or in fsspec's configuration"
        )
    return location


def is_secret(name: str, value: str) -> bool:
    """Whether a variable of the environment seems to hold a credential."""
    return bool(_SECRET_NAME.search(name.upper())) and len(value) >= _LEAST_SECRET


def redacted(text: str) -> str:
    """Replaces the secrets of the environment, and whatever is shaped like a credential, with `***`."""
    values = (value for name, value in os.environ.items() if is_secret(name, value))
    secrets = {part for value in values for part in value.split() if len(part) >= _LEAST_SECRET}
    for secret in sorted(secrets, key=len, reverse=True):
        text = text.replace(secret, "***")
    return _SECRET_SHAPE.sub("***", _IN_HEADER.sub(r"\1***", text))
