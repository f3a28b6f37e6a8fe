"""Finds credentials in text, for `filters.secrets`, and masks them in what reports show.

It knows keys by their issuers' formats, and passwords by where they stand: in a URL, or as the value of a name such as
`password`. One scan tells which patterns occur, and RE2 then finds where, so the time is linear in the text. Stored
pieces depend on the patterns.
"""

import heapq
import re
from collections.abc import Iterator
from functools import cache
from typing import Any

from tokenloom.configs.blocks import EDITION
from tokenloom.tasks.data.scanner import Scanner

SECRET = "holds a credential"
"""A conversation or a problem is dropped under this reason."""

# In each pattern the only group is the secret itself.
_KEYS = {
    "private key": r"(-----BEGIN[A-Z0-9 ]* PRIVATE KEY[A-Z ]*-----[^-]{16}|PuTTY-User-Key-File-\d:)",
    "AWS access key": r"\b((?:AKIA|ASIA|ABIA|ACCA)[A-Z0-9]{16})\b",
    "GitHub token": r"\b(gh[pousr]_[A-Za-z0-9]{30,}|github_pat_\w{30,})",
    "GitLab token": r"\b(glpat-[\w-]{20,})",
    "Slack token": r"\b(xox[abeoprs]-\d[A-Za-z0-9-]{10,}|hooks\.slack\.com/services/T\w+/B\w+/\w+)",
    "Google API key": r"\b(AIza[\w-]{35})",
    "Stripe key": r"\b([rs]k_live_[A-Za-z0-9]{20,})",
    "OpenAI or Anthropic key": r"\b(sk-(?:proj|ant|svcacct)-[\w-]{30,}|sk-[A-Za-z0-9]{32,})",
    "Hugging Face token": r"\b(hf_[A-Za-z0-9]{34,})",
    "npm or PyPI token": r"\b(npm_[A-Za-z0-9]{36}|pypi-AgE[\w-]{50,})",
    "SendGrid key": r"\b(SG\.[\w-]{22}\.[\w-]{43})",
    "Azure storage key": r"AccountKey=([A-Za-z0-9+/]{40,}=*)",
    "JSON Web Token": r"\b(eyJ[\w-]{10,}\.eyJ[\w-]{10,}\.[\w-]{20,})",
}
_NAME = r"(?i:password|passwd|passphrase|_pwd|_pass|secret|(?:api|access|auth|secret|private)[_-]?(?:key|token)|_token)"
_PASSWORDS = {
    "password in a URL": r"://[^\s/:@\"']*:([^\s/@\"']{6,})@[\w.-]",
    "password": _NAME + r"[\"'\]]*(?:: ?str)?[ \t]*(?::=|=>|[:=])[ \t]*b?[\"']([^\s\"']{6,})[\"']",
    "unquoted password": _NAME + r"(?:=|: | = )([^\s\"'(),;\[\]]{8,})[ \t\r]*(?m:$)",
}
_PATTERNS = _KEYS | _PASSWORDS
_KINDS = tuple(_PATTERNS)
_PLACEHOLDER = re.compile(r"^[$%<{]|^[^<{]*+.+[>}]|%[s(]|\*\*\*|\.\.\.|xxxx|^your|example|placeholder", re.IGNORECASE)
# Such as self.password2, Foo::Bar1 or token_v2: what code assigns, where a configuration file would have a value.
_EXPRESSION = re.compile(r"[&*!]?\w+((\.|::|->)\w+)+[?!]?|_*[a-z]+(_[a-z0-9]+)+|[\d.e+-]+")
_SHORTEST_PHRASE = 4  # words, as in correct-horse-battery-staple


def find_secret(text: str, edition: int = EDITION) -> str | None:
    """Describes the text's first credential without showing it, as in "line 3, AWS access key: ***"."""
    data = text.encode(errors="replace")
    for start, end, kind in _candidates(data, edition):
        if kind in _KEYS or _is_password(kind, data[start:end].decode(errors="replace")):
            line = data.count(b"\n", 0, start) + 1
            return f"line {line}, {kind}: ***"
    return None


def masked(text: str) -> str:
    """Returns the text with `***` in place of whatever stands where a credential would."""
    data, parts, kept_from = text.encode(errors="replace"), [], 0
    for start, end, _ in _candidates(data, EDITION):
        if start >= kept_from:
            parts += [data[kept_from:start], b"***"]
        kept_from = max(kept_from, end)
    return b"".join([*parts, data[kept_from:]]).decode(errors="ignore")


def _candidates(data: bytes, edition: int) -> Iterator[tuple[int, int, str]]:
    """Yields where each match's secret starts and ends, and its kind, in the text's order."""
    kinds = tuple(_KINDS[number] for number in _scanner().found(data))
    if edition == 1 and kinds:  # its patterns competed, so that a placeholder could hide a key
        return _matches(data, _KINDS)
    return heapq.merge(*(_matches(data, (kind,)) for kind in kinds), key=lambda match: match[0])


def _matches(data: bytes, kinds: tuple[str, ...]) -> Iterator[tuple[int, int, str]]:
    for match in _automaton(kinds).finditer(data):
        yield *match.span(match.lastindex), kinds[match.lastindex - 1]


def _is_password(kind: str, value: str) -> bool:
    """Tells a password from a placeholder, a field's name or a reference to a variable."""
    if _PLACEHOLDER.search(value) or value.startswith(("http://", "https://", "/", "./", "~/")):
        return False
    if kind == "password in a URL":
        return not re.fullmatch(r"(my_?)?(password|passwd|secret|token)", value, re.IGNORECASE)
    if kind == "unquoted password" and _EXPRESSION.fullmatch(value):
        return False
    has_letters, is_mixed = re.search("[A-Za-z]", value), re.search(r"[\d!@#$%^&*+=]", value)
    return bool(has_letters and (is_mixed or value.count("-") + 1 >= _SHORTEST_PHRASE or len(value) >= 32))


@cache
def _scanner() -> Scanner:
    spaces = r"\t\n\f\r "  # RE2's, which lack the vertical tab
    return Scanner([pattern.replace(r"\s", spaces).encode() for pattern in _PATTERNS.values()])


@cache
def _automaton(kinds: tuple[str, ...]) -> Any:
    import re2

    options = re2.Options()
    options.encoding, options.max_mem = re2.Options.Encoding.LATIN1, 2**26
    return re2.compile("|".join(f"(?:{_PATTERNS[kind]})" for kind in kinds).encode(), options)
