"""The sources' file lists: freezing them for a mixture, noticing that the sources have changed since, and relisting."""

from collections.abc import Iterator, Sequence

from tokenloom.configs.mixture import MixtureBlock
from tokenloom.errors import TokenloomError
from tokenloom.storage.mixtures import DataFile, FileLists, MixtureFolder, Unit
from tokenloom.storage.records import create_record
from tokenloom.tasks.common.text import printable
from tokenloom.tasks.data.factory import DatasetFactory
from tokenloom.tasks.data.folders import folder_name
from tokenloom.tasks.mixture.sources import Source

_NAMED = 3


def list_sources(sources: Sequence[Source]) -> FileLists:
    return FileLists({source.name: source.dataset().files() for source in sources})


def units_of(sources: Sequence[Source], lists: FileLists) -> list[tuple[Source, list[Unit]]]:
    return [(source, source.units(lists.sources[source.name])) for source in sources]


def freeze_files(folder: MixtureFolder, sources: Sequence[Source]) -> FileLists:
    """Returns the stored file lists. The first call lists the files and stores them."""
    return folder.file_lists() or create_record(folder.store, folder.file_lists_key, list_sources(sources))


def changed_sources(mixture: MixtureBlock, lists: FileLists) -> Iterator[str]:
    """Yields a line for each source whose files are no longer those listed. The Hub is not asked.

    Nor is a source reported that cannot be listed here: a machine that only trains need not have it.
    """
    for name, block in mixture.sources.items():
        if block.dataset.hub or name not in lists.sources:
            continue
        try:
            files = DatasetFactory.reader(block).open().files()
        except (TokenloomError, OSError):
            continue
        if changes := describe_changes(lists.sources[name], files, bool(block.dataset.folders)):
            yield f"{name}: {changes}"


def describe_changes(before: Sequence[DataFile], now: Sequence[DataFile], are_folders: bool) -> str:
    """Names the files or folders that were modified, added and removed, or returns nothing if there are none."""
    was, has = _versions(before, are_folders), _versions(now, are_folders)
    kinds = {
        "modified": [name for name in has if name in was and has[name] != was[name]],
        "added": [name for name in has if name not in was],
        "removed": [name for name in was if name not in has],
    }
    return "; ".join(f"{kind} {_some(names)}" for kind, names in kinds.items() if names)


def _versions(files: Sequence[DataFile], are_folders: bool) -> dict[str, set[tuple[int, str]]]:
    found: dict[str, set[tuple[int, str]]] = {}
    for file in files:
        found.setdefault(folder_name(file) if are_folders else file.name, set()).add((file.size, file.version))
    return found


def _some(names: Sequence[str]) -> str:
    more = f" and {len(names) - _NAMED:,} more" if len(names) > _NAMED else ""
    return printable(", ".join(names[:_NAMED])) + more


def relocated(before: Sequence[DataFile], now: Sequence[DataFile]) -> tuple[DataFile, ...]:
    """Returns the same files as before, each where it lies now if its content is still to be had."""
    places = {(file.name, file.size, file.version): file for file in now}
    return tuple(places.get((file.name, file.size, file.version), file) for file in before)
