"""What a check found, in words that hold no credential."""

import os
import re
from dataclasses import dataclass
from typing import Literal

Outcome = Literal["ok", "unused", "warning", "failed"]

_SECRET_NAME = re.compile(r"(^|_)(SECRET|TOKEN|KEY|PASSWORD|AUTH)(_|$)")
_LEAST_SECRET = 6  # a shorter value is a switch, such as 1 or false
# Credentials also come from files, and a client quotes a header that it finds malformed.
_SECRET_SHAPE = re.compile(
    r"(?<=://)[^/\s]+(?=@)|(?<=Bearer )[^'\"]+|(?<=Basic )[^'\"]+"
    r"|(?<=Credential=)[^'\"]+|(?<=Signature=)[^\s&'\"]+|\b(hf|pnu|pnb)_[A-Za-z0-9]{20,}"
)


@dataclass(frozen=True)
class Finding:
    """A warning or a failure says its remedy. Only a failure would stop the recipe."""

    outcome: Outcome
    text: str


def redacted(text: str) -> str:
    values = (value for name, value in os.environ.items() if _SECRET_NAME.search(name.upper()))
    secrets = {part for value in values for part in value.split() if len(part) >= _LEAST_SECRET}
    for secret in sorted(secrets, key=len, reverse=True):
        text = text.replace(secret, "***")
    return _SECRET_SHAPE.sub("***", text)
