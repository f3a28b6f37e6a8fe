"""Finds the number that a text gives as its answer."""

import re
from fractions import Fraction

# A hyphen after a word or a bracket, as in 5-3, is no sign.
_NUMBER = re.compile(r"(?:(?<![\w)])-\$?)?(?:(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?|(?<![\w.])\.\d+)(?:/\d+)?")
# `#### 2. Add them` is a Markdown heading.
_MARKED = re.compile(rf"####[\s$*]*+((?>{_NUMBER.pattern}))(?![.):] \w)")
_BOXED = re.compile(r"\\boxed\{((?:[^{}]|\{[^{}]*\})*+)\}")


def final_number(text: str) -> Fraction | None:
    """The number after the last `####`, or else the one in the last `\\boxed{}`, or else the last of all."""
    if (marked := marked_number(text)) is not None:
        return marked
    if boxed := _BOXED.findall(text := _plain(text)):
        return _value(found[0]) if len(found := _NUMBER.findall(boxed[-1])) == 1 else None
    return _value(found[-1]) if (found := _NUMBER.findall(text)) else None


def marked_number(text: str) -> Fraction | None:
    return _value(found[-1]) if (found := _MARKED.findall(_plain(text))) else None


def sole_number(text: str) -> Fraction | None:
    """The text is one number and nothing else."""
    return _value(found[0]) if (found := _NUMBER.fullmatch(_plain(text).strip().lstrip("$"))) else None


def _plain(text: str) -> str:
    text = re.sub(r"\\[dt]?frac\{(-?\d+)\}\{(\d+)\}", r"\1/\2", text)
    return re.sub(r"\{,\}|,\\!|\\,", ",", text).replace("\\$", "$").replace("\N{MINUS SIGN}", "-")


def _value(number: str) -> Fraction | None:
    top, _, bottom = re.sub("[$,]", "", number).partition("/")
    try:
        return Fraction(top) / int(bottom or 1)
    except (ValueError, ZeroDivisionError):  # Python reads at most 4,300 digits
        return None
