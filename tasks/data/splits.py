"""Tells a dataset's splits by its files' names, with the words by which `datasets` does."""

import posixpath
import re
from collections.abc import Sequence

from tokenloom.errors import DataError
from tokenloom.storage.mixtures import DataFile
from tokenloom.tasks.data.files import Matches

_SPLITS = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("validation", "valid", "dev", "val"), "validation"),
    **dict.fromkeys(("test", "testing", "eval", "evaluation"), "test"),
}


def files_of_split(files: Sequence[DataFile], split: str) -> tuple[DataFile, ...]:
    """Returns the files or folders that are named just as the split is, or else those with its word in their names."""
    exact = re.compile(rf"(^|/){re.escape(split)}(/|(-\d+-of-\d+[^/]*|\.[^/]*)$)")
    usual = _SPLITS.get(split.lower(), split)
    alike = [file for file in files if _split_of(file.name) == usual]
    if split in _SPLITS and not any(exact.search(file.name) and "/" in file.name for file in files):
        found = alike  # train.jsonl goes with train_2.jsonl
    else:
        found = [file for file in files if exact.search(file.name)]
    if not (found := found or [file for file in files if _split_of(_with_folder(file)) == usual]):
        raise DataError(
            f"No file is named for the split {split}, as {split}.jsonl or {split}/part-0.parquet would be. There are "
            f"{', '.join(file.name for file in files[:5])}. Correct `dataset.split`, or set it to all."
        )
    return tuple(found)


def files_by_default(matches: Matches, split: str) -> list[DataFile]:
    """Returns a glob's files of `split` if their names show splits, and else all. A glob may spell out another."""
    split = _split_of(re.sub(r"[*?\[\]]", "_", matches.glob)) or split
    shown = {file: _exact_split(path) or _split_of(path) for file, path in matches.files.items()}
    if set(shown.values()) <= {None, "train" if split == "train" else None}:
        return list(shown)
    wanted = [file for file in shown if shown[file] == split]
    if not wanted or sum(file.size for file in shown if not shown[file]) > sum(file.size for file in wanted):
        examples = {each: file.name for file, each in shown.items()}.values()
        raise DataError(
            f"The names of its files show splits ({', '.join(sorted(examples))}), but "
            f"{'more data is in no split than' if wanted else 'no file is'} in {split}. Set `dataset.split` to the "
            "one to read, or to all."
        )
    return wanted


def _exact_split(path: str) -> str | None:
    """Goes by a file or folder that is named just as a split is, as in test/training_logs.jsonl."""
    return next(filter(None, (_SPLITS.get(part.partition(".")[0]) for part in path.lower().split("/")[::-1])), None)


def _split_of(name: str) -> str | None:
    """Goes by the file's own name, or else by the nearest folder's that tells."""
    words = (word for part in name.lower().split("/")[::-1] for word in re.split(r"[-._= \d]+", part))
    return next(filter(None, map(_SPLITS.get, words)), None)


def _with_folder(file: DataFile) -> str:
    """Returns a file's name after that of the folder which all files share."""
    return posixpath.join(posixpath.basename(file.url.removesuffix(file.name).rstrip("/")), file.name)
