"""The README and the pages under docs/, with the commands and examples that they show."""

import re
import shlex
from pathlib import Path

ROOT = Path(__file__).parents[1]
PAGES = {path.name: path for path in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")))}


def examples(language, *names):
    """The fenced blocks of the named pages, or of all."""
    pattern = re.compile(rf"^(`{{3,}}){language}\n(.*?)^\1$", re.MULTILINE | re.DOTALL)
    return [(name, block) for name in names or PAGES for _, block in pattern.findall(PAGES[name].read_text())]


def commands(but=()):
    """The words after `tokenloom` in each command that is set apart, with the quickstart for RECIPE."""
    text = "".join(path.read_text() for name, path in PAGES.items() if name not in but)
    lines = re.findall(r"^ {4}(?:\w+=\S+ )?tokenloom (.*?)(?: > .*)?$", text, re.MULTILINE)
    return [shlex.split(re.sub(r" \[--.*", "", line).replace("RECIPE", "quickstart"), comments=True) for line in lines]
