"""The files that an export writes, which appear whole or not at all, and replace only those of another export."""

import hashlib
import os
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path

import xxhash

from tokenloom.errors import RecipeError, TokenloomError
from tokenloom.storage import local

_EXPORTED = ".tokenloom-exported"
"""A file beside the exports, with a line for the digest of each."""


@contextmanager
def staged(paths: Sequence[Path]) -> Iterator[list[Path]]:
    """Yields a scratch file for each path in one folder. They get their names once the block has filled them all."""
    folder = paths[0].parent
    record = folder / _EXPORTED
    try:
        _refuse_foreign(replaced := [path for path in paths if os.path.lexists(path)], record)
        local.sweep_scratch(folder)  # what a killed export left
        with ExitStack() as held:
            files = [held.enter_context(local.scratch_file(folder)) for _ in paths]
            yield files
            _refuse_foreign([path for path in paths if os.path.lexists(path) and path not in replaced], record)
            with record.open("a") as lines:  # first, so that a kill leaves no file unclaimed
                lines.writelines(f"{_digest(file)}\n" for file in files)
            for file, path in zip(files, paths, strict=True):
                local.place(file, str(path))
    except OSError as error:
        raise TokenloomError(
            f"The export to {folder} failed: {error.strerror or error}. Check that this is a folder to which you may "
            "write, and that its disk has room."
        ) from None


def _refuse_foreign(paths: Sequence[Path], record: Path) -> None:
    ours = record.read_text().split() if record.exists() else []
    for path in paths:
        if not ours or path.is_symlink() or not path.is_file() or _digest(path) not in ours:
            raise RecipeError(
                f"{path} exists, and is not a file as an export left it. Nothing was written. "
                "Export to another place, or move it away."
            )


def _digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, xxhash.xxh3_128).hexdigest()
