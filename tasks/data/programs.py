"""The program that a model's answer stands for."""

import re

from tokenloom.tasks.data.problems import Problem
from tokenloom.tasks.sandbox.suite import Suite, is_python

_FENCED = re.compile(r"```[^\n`]*\n(.*?)(?:```|\Z)", re.DOTALL)


def program_of(problem: Problem, text: str, chat: bool) -> str:
    """A chat answer stands for its first fenced block, if it has one. The code continues the opening."""
    is_reply = chat or text.startswith("```")
    code, opening = unfenced(text) if is_reply else text, problem.opening
    if not opening:
        return code
    if isinstance(suite := problem.tests, Suite) and _is_whole(code, suite.names[0]):
        # Of an opening that is prose or ends in a bare header, only the definitions can be kept.
        return f"{opening.rstrip() if is_python(opening) else suite.setup}\n{code}"
    if is_reply:
        return f"{opening.rstrip()}\n{code}"
    # An opening may have lost its last newline, or may end within a line on purpose.
    lost_newline = opening.endswith(('"""', "'''", ":")) or (opening[-1].strip() and code.startswith(("    ", "\t")))
    return f"{opening}\n{code}" if lost_newline else opening + code


def unfenced(text: str) -> str:
    return fenced[1] if (fenced := _FENCED.search(text)) else text


def _is_whole(code: str, function: str) -> bool:
    starts_anew = code.lstrip("\r\n").startswith(("def ", "class ", "import ", "from ", "@", "#"))
    return starts_anew and f"\ndef {function}(" in f"\n{code}"
