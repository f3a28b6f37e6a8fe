"""Plain tables, sizes and commands for the terminal."""

import os
import shlex
import shutil
import sys
from collections.abc import Sequence

TITLES = {"pretrain": "Pretraining", "sft": "SFT", "rl": "RL", "vlm": "VLM", "vlm_sft": "VLM-SFT"}


def program() -> str:
    """This command as the user can type it. After `make run` it is not on the PATH."""
    script = os.path.join(os.path.dirname(sys.executable), "tokenloom")
    if shutil.which("tokenloom") or not os.path.exists(script):
        return "tokenloom"
    return shlex.quote(min(script, os.path.relpath(script), key=len))


def print_table(rows: Sequence[Sequence[str]], left: int = 1) -> None:
    """Plain columns, which no terminal width can cut or fold. The first `left` are aligned left."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        cells = (
            cell.ljust(width) if at < left else cell.rjust(width)
            for at, (cell, width) in enumerate(zip(row, widths, strict=True))
        )
        print("  " + "  ".join(cells).rstrip())


def size_text(size: float) -> str:
    return f"{size / 1e9:,.1f} GB" if size >= 1e9 else f"{size / 1e6:,.1f} MB"


def printable(text: str, keep: str = "") -> str:
    """Data may hold escape sequences, which a terminal would obey."""
    return "".join(char if char.isprintable() or char in keep else ascii(char)[1:-1] for char in text)
