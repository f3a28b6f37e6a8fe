"""Keeps credentials out of recipes and messages, which Prefect and the store show to others."""

import os
import re

_IN_URL = re.compile(r"://[^/@]*:[^/@]*@|https?://[^/]*@|://.*[?&][\w-]*(sig|signature|token|key|secret)=", re.I)
_SECRET_NAME = re.compile(r"(^|_)(SECRET|TOKEN|KEY|PASSWORD|AUTH)(_|$)")
_LEAST_SECRET = 6  # a shorter value is a switch, such as 1 or false
# Credentials also come from files, and a client quotes a header that it finds malformed.
_SECRET_SHAPE = re.compile(
    r"(?<=://)[^/\s]+(?=@)|(?<=Bearer )[^'\"]+|(?<=Basic )[^'\"]+"
    r"|(?<=Credential=)[^'\"]+|(?<=Signature=)[^\s&'\"]+|\b(hf|pnu|pnb)_[A-Za-z0-9]{20,}"
)


def without_credentials(location: str) -> str:
    if _IN_URL.search(location):
        raise ValueError(
            "holds a credential, which Prefect and the store would show. Give the URL without it, and put "
            "credentials in the environment or in fsspec's configuration"
        )
    return location


def redacted(text: str) -> str:
    values = (value for name, value in os.environ.items() if _SECRET_NAME.search(name.upper()))
    secrets = {part for value in values for part in value.split() if len(part) >= _LEAST_SECRET}
    for secret in sorted(secrets, key=len, reverse=True):
        text = text.replace(secret, "***")
    return _SECRET_SHAPE.sub("***", text)
