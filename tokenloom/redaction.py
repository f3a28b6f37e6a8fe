"""Keeps credentials out of recipes and messages, which Prefect and the store show to other people."""

import os
import re

_IN_URL = re.compile(r"://[^/@]*:[^/@]*@|https?://[^/]*@|://.*[?&][\w-]*(sig|signature|token|key|secret)=", re.I)
_SECRET_NAME = re.compile(r"(^|_)(SECRET|TOKEN|KEY|PASSWORD|AUTH)(_|$)")
_LEAST_SECRET = 6  # a shorter value is a switch, such as 1 or false
# Credentials also come from files, and a client quotes a header that it finds malformed.
_SECRET_SHAPE = re.compile(
    r"(?<=://)[^/\s]+(?=@)|(?<=Bearer )[\w.-]{20,}"
    r"|(?<=Credential=)[^'\"]+|(?<=Signature=)[^\s&'\"]+|\b(hf|pnu|pnb)_[A-Za-z0-9]{20,}"
)
_IN_HEADER = re.compile(r"((?:authorization|header value)\W*(?:b['\"])?(?:Bearer|Basic) )([^'\"]+(?=['\"])|\S+)", re.I)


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
