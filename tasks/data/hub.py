"""Resolves a Hub data set's split or globs to files at one commit, in one API call and its tree's pages."""

import difflib
import posixpath
import re
import uuid
from collections import Counter
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, suppress
from functools import cache, partial
from typing import Any, TypeVar
from urllib.parse import quote

import fsspec
from datasets.data_files import get_data_patterns, resolve_pattern, sanitize_patterns  # type: ignore[import-untyped]
from datasets.utils.metadata import MetadataConfigs  # type: ignore[import-untyped]
from huggingface_hub import DatasetCardData, DatasetInfo, HfApi, RepoFile, constants
from huggingface_hub.errors import GatedRepoError, RemoteEntryNotFoundError, RevisionNotFoundError

from tokenloom.errors import DataError
from tokenloom.storage.mixtures import DataFile
from tokenloom.storage.retry import with_retries
from tokenloom.tasks.common import hub
from tokenloom.tasks.common.text import some
from tokenloom.tasks.data.files import backend_of
from tokenloom.tasks.data.globs import Matches, data_files, fixed_folder, matches_of

T = TypeVar("T")

# A Hub that does not answer the first call is reported within seconds. One that has answered is waited for.
_FIRST_DELAYS = (0.5, 1.0)
_FIRST_ANSWER_SECONDS = 10
_CONVERSION = "refs/convert/parquet"
_CONVERTED_FILE = re.compile(r"(?P<config>[^/]+)/(?P<split>[^/]+?)(-part\d+)?/\d{4,}\.parquet")


@cache
def list_hub(dataset: str, config: str | None, revision: str | None, split: str) -> tuple[DataFile, ...]:
    """Returns a split's files, sorted. A process asks once, so that all its callers see one commit."""
    info = _call_api(dataset, revision, partial(_info, dataset, revision), _FIRST_DELAYS)
    commit = str(info.sha)
    card = info.card_data or DatasetCardData()
    # A conversion may be named by its commit, and is then known by its files.
    may_be_converted = revision == _CONVERSION or (revision and not card.get("configs"))
    tree = _tree(dataset, commit, "") if may_be_converted else {}
    if revision == _CONVERSION or (tree and all(map(_CONVERTED_FILE.fullmatch, data_files(tree)))):
        paths = _readable(dataset, _converted(dataset, tree, config, split))
    else:
        base, splits = _configuration(dataset, card, config)
        if splits:
            _require(dataset, "split", split, splits)
        folders = [fixed_folder(posixpath.join(base, pattern)) for pattern in splits[split]] if splits else [base]
        tree = tree or _tree(dataset, commit, posixpath.commonpath(folders))
        paths = _readable(dataset, _match(dataset, tree, base, splits, split))
    return tuple(tree[path] for path in paths)


@cache
def match_on_hub(dataset: str, globs: tuple[str, ...], revision: str | None) -> list[Matches]:
    """Returns what each glob matches, by the rules of `dataset.files`."""
    commit = str(_call_api(dataset, revision, partial(_info, dataset, revision), _FIRST_DELAYS).sha)
    globs = tuple(map(_normalize_path, globs))
    tree = _tree(dataset, commit, posixpath.commonpath([fixed_folder(glob) for glob in globs]))
    with _empty_files(tree) as root:
        try:
            found = matches_of([f"{root}/{glob}" for glob in globs], any_extension=False)
        except DataError:
            raise DataError(
                f"A glob of {', '.join(globs)} matches no Parquet, JSON, Arrow or CSV file of {dataset}"
                f"{f', which has files such as {max(tree)}' if tree else ''}. Correct `dataset.path`."
            ) from None
    return [
        each._replace(files={tree[_below(root, file.url)]: path for file, path in each.files.items()}) for each in found
    ]


def _below(root: str, url: str) -> str:
    return url.partition(root.removeprefix("memory://"))[2][1:]


def _call_api(dataset: str, revision: str | None, request: Callable[[], T], delays: tuple[float, ...]) -> T:
    backoff = hub.HubBackoff(f"the file list of {dataset}", delays)

    def wait(error: Exception) -> None:
        if not isinstance(error, hub.HUB_ERRORS):
            raise error
        if isinstance(error, RevisionNotFoundError):
            raise DataError(
                f"The data set {dataset} has no revision {revision}. Set `dataset.revision` to a branch, tag or "
                "commit that it still has, or leave it out for the newest."
            ) from None
        # The Hub answers an anonymous client with 401, so as not to reveal which private names exist.
        if hub.status_of(error) in (401, 404) and not isinstance(error, GatedRepoError):
            raise DataError(
                f"The Hub shows no data set {dataset}. Correct `dataset.hub`, or, if it is private, "
                "set HF_TOKEN to a valid token that may read it."
            ) from None
        if not hub.is_transient(error):
            raise hub.refusal_of(dataset, error) from None
        backoff.wait(error)

    return with_retries(request, wait)


def _info(dataset: str, revision: str | None) -> DatasetInfo:
    wanted: Any = ["sha", "cardData", "gated"]
    info = HfApi().dataset_info(dataset, revision=revision, expand=wanted, timeout=_FIRST_ANSWER_SECONDS)
    if info.gated:  # anyone may list a gated set, so the refusal would otherwise come from a worker
        hub.check_gate("dataset", dataset, _FIRST_ANSWER_SECONDS)
    return info


def _tree(dataset: str, commit: str, folder: str) -> dict[str, DataFile]:
    """Returns the files below a folder, by path. Each page is retried by itself."""
    root = f"{constants.ENDPOINT}/api/datasets/{dataset}/tree/{commit}/{quote(folder, safe='')}".rstrip("/")
    address: str | None = f"{root}?recursive=true"
    files: dict[str, DataFile] = {}
    while address:
        entries, address = _call_api(dataset, commit, partial(_page, address), hub.RETRY_DELAYS)
        for each in (RepoFile(**entry) for entry in entries if entry["type"] == "file"):
            url = hub.HubFile(dataset, commit, each.path).url
            files[each.path] = DataFile(url, each.path, each.size, each.lfs.sha256 if each.lfs else each.blob_id)
    return files


def _page(address: str) -> tuple[list[dict[str, Any]], str | None]:
    """Returns a page's entries, and the address of the next."""
    try:
        response = hub.ask_api(address, hub.SILENCE_SECONDS)
    except RemoteEntryNotFoundError:
        return [], None
    return response.json(), response.links.get("next", {}).get("url")


def _configuration(dataset: str, card: DatasetCardData, name: str | None) -> tuple[str, dict[str, list[str]]]:
    """Returns a configuration's folder, and its globs by split if the data set's card states them."""
    try:
        configs: Any = MetadataConfigs.from_dataset_card_data(card) or MetadataConfigs(default={})
        name = name or configs.get_default_config_name()
    except ValueError as error:
        raise DataError(
            f"The card of {dataset} is malformed: {str(error).strip().splitlines()[0].rstrip('.')}. "
            "Choose another `dataset.revision`, or name the files in `dataset.path`."
        ) from None
    _require(dataset, "config", name, configs)
    folder, globs = configs[name].get("data_dir") or "", configs[name].get("data_files")
    splits = sanitize_patterns(globs) if globs else {}
    return _normalize_path(folder), {
        split: [_normalize_path(glob) for glob in globs] for split, globs in splits.items()
    }


def _converted(dataset: str, tree: Collection[str], config: str | None, split: str) -> list[str]:
    """Returns a split's files among those that the Hub has converted to Parquet."""
    files = [found for path in tree if (found := _CONVERTED_FILE.fullmatch(path))]
    configs = sorted({each["config"] for each in files}) or ["default"]
    config = config or (configs[0] if len(configs) == 1 else "default" if "default" in configs else None)
    _require(dataset, "config", config, configs)
    if files := [each for each in files if each["config"] == config]:
        _require(dataset, "split", split, sorted({each["split"] for each in files}))
    return [each[0] for each in files if each["split"] == split]


def _normalize_path(path: str) -> str:
    return posixpath.normpath(f"/{path.lstrip('/')}")[1:]


def _require(dataset: str, key: str, name: str | None, names: Collection[str]) -> None:
    if name not in names:
        nearest = difflib.get_close_matches(name or "", names, n=len(names) or 1, cutoff=0)
        cause = f"has no {key} {name}" if name else f"has no default {key}"
        raise DataError(f"The data set {dataset} {cause}. Set `dataset.{key}` to one of {some(nearest, 12)}.")


def _match(dataset: str, tree: Collection[str], base: str, splits: dict[str, list[str]], split: str) -> set[str]:
    """Returns the split's files by the rules of `datasets`, which infers splits from names where no card tells."""
    with _empty_files(tree) as root:
        folder = posixpath.join(root, base).rstrip("/")
        found: set[str] = set()
        try:
            splits = splits or {str(name): globs for name, globs in get_data_patterns(folder).items()}
        except FileNotFoundError:
            return set()
        _require(dataset, "split", split, splits)
        for glob in splits[split]:
            with suppress(FileNotFoundError):
                found.update(_below(root, url) for url in resolve_pattern(glob, folder))
        return found


@contextmanager
def _empty_files(paths: Collection[str]) -> Iterator[str]:
    """Holds the tree as empty files in memory, where `datasets` can try its many globs without a request."""
    fs, root = fsspec.filesystem("memory"), f"memory://{uuid.uuid4().hex}"
    fs.pipe({f"{root}/{path}": b"" for path in paths})
    try:
        yield root
    finally:
        for path in paths:
            fs.rm_file(f"{root}/{path}")


def _readable(dataset: str, paths: Collection[str]) -> list[str]:
    """Returns the files of the commonest format, and Parquet in a tie, so that a JSON file of notes is left out."""
    readable = data_files(paths)
    formats = Counter(map(backend_of, readable))
    if not formats:
        has = f"only files such as {min(paths)}" if paths else "no files"
        raise DataError(
            f"The data set {dataset} has {has} in this config and split, and Parquet, JSON, Arrow or CSV is needed. "
            "Choose another `dataset.config`, or convert the files and name them in `dataset.files`."
        )
    chosen = max(formats, key=lambda backend: (formats[backend], backend == "parquet"))
    return sorted(path for path in readable if backend_of(path) == chosen)
