"""Tables and users' text, for Markdown and for the terminal. In both, users' text stays text."""

import re
import textwrap
from collections.abc import Iterator, Mapping, Sequence

_CHARACTERS_FENCED = 4000


def escaped(label: str) -> str:
    """Escapes a label as one line that cannot turn into markup, a link or an image."""
    return re.sub(r"[\\`*\[\]<>|&!#~:@.$]|\b_|_\b", r"\\\g<0>", printable(" ".join(label.split())))


def without_markup(label: str) -> str:
    """Returns a label for a place that some views show as Markdown and others as it is, so it cannot be escaped."""
    return re.sub(r"[\\`*\[\]<>]", "", printable(label))


def table(header: Sequence[str], rows: Sequence[Sequence[str]], left: int = 1) -> str:
    """Builds a table. The first `left` columns are escaped text, and the others right-aligned numbers."""
    lines = [
        list(map(escaped, header)),
        ["---" if at < left else "---:" for at in range(len(header))],
        *([*map(escaped, row[:left]), *row[left:]] for row in rows),
    ]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def fenced(content: str) -> str:
    """Wraps content in a code fence longer than any within it, so that none of it is read as Markdown or HTML."""
    shown = content[:_CHARACTERS_FENCED].replace("\0", "\ufffd")
    longest = max(map(len, re.findall("`+", shown)), default=0)
    fence = "`" * max(3, longest + 1)
    return f"{fence}text\n{shown}\n{fence}"


class Columns(str):
    """A table as a terminal shows it, which keeps its rows for a page."""

    rows: Sequence[Sequence[str]]


def columns(rows: Sequence[Sequence[str]], left: int = 1) -> Columns:
    """Returns a table in plain columns, which no terminal's width can cut or fold. The first `left` align left."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = []
    for row in rows:
        cells = (cell.ljust(widths[at]) if at < left else cell.rjust(widths[at]) for at, cell in enumerate(row))
        lines.append("  " + "  ".join(cells).rstrip())
    shown = Columns("\n".join(lines))
    shown.rows = rows
    return shown


def paragraph(text: str, width: int = 118) -> str:
    """Returns the text indented and wrapped for a terminal. No word is broken, since it may be a path or a flag."""
    wrapper = textwrap.TextWrapper(width, "  ", "    ", break_long_words=False, break_on_hyphens=False)
    return wrapper.fill(printable(text, keep="\n"))


def counted(number: int, plural: str) -> str:
    """Returns a number with its noun, as in "1 batch" and "2,048 rows"."""
    return f"{number:,} {re.sub('(?<=ch)es$|s$', '', plural) if number == 1 else plural}"


def some(items: Sequence[object], most: int) -> str:
    """Lists the first few, as in "a, b and 7 more"."""
    return printable(", ".join(map(str, items[:most]))) + (f" and {len(items) - most:,} more" if items[most:] else "")


def size_text(size: float) -> str:
    return f"{size / 1e9:,.1f} GB" if size >= 1e9 else f"{size / 1e6:,.1f} MB"


def printable(text: str, keep: str = "") -> str:
    """Returns `text` with its control characters spelt out, except those in `keep`. A terminal would obey them."""
    return "".join(char if char.isprintable() or char in keep else ascii(char)[1:-1] for char in text)


def share_rows(labels: Mapping[str, int], most: int) -> Iterator[tuple[str, str, str]]:
    """Returns each label with its tokens and their share. The last of `most` rows stands for all the rest."""
    rows = [(label[:60] or "not given", tokens) for label, tokens in labels.items()]
    if len(rows) > most:
        rows[most - 1 :] = [(f"{len(rows) - most + 1} others", sum(tokens for _, tokens in rows[most - 1 :]))]
    return ((label, f"{tokens:,}", f"{tokens / sum(labels.values()):.2%}") for label, tokens in rows)
