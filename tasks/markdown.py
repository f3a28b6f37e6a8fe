"""Markdown in which users' text stays text."""

import re
from collections.abc import Sequence


def text(label: str) -> str:
    """One line that cannot turn into markup, a link or an image."""
    return re.sub(r"[\\`*\[\]<>|&!#~:@.$]|\b_|_\b", r"\\\g<0>", " ".join(label.split()))


def table(header: Sequence[str], rows: Sequence[Sequence[str]], left: int = 1) -> str:
    """The first `left` columns are text, and the others figures."""
    lines = [
        list(map(text, header)),
        ["---" if at < left else "---:" for at in range(len(header))],
        *([*map(text, row[:left]), *row[left:]] for row in rows),
    ]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)
