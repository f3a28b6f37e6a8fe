"""Loads a recipe from YAML, and explains what is wrong with one.

A recipe is a stack of layers: the files that it extends, its own file, and each `--set` on top. Each layer's paths are
made absolute, the layers are merged block by block, and pydantic validates the result.
"""

import difflib
import glob
import json
import os
import reprlib
from collections.abc import Iterable, Sequence
from datetime import datetime
from pathlib import Path
from typing import Any, get_args

from pydantic import ValidationError
from pydantic_core import ErrorDetails
from ruamel.yaml import YAML
from ruamel.yaml.constructor import SafeConstructor
from ruamel.yaml.error import MarkedYAMLError, YAMLError
from ruamel.yaml.nodes import MappingNode, Node, ScalarNode, SequenceNode

from tokenloom.configs.blocks import Block, ProblemsBlock
from tokenloom.configs.recipes import BUNDLED
from tokenloom.configs.schema import STAGES, Recipe, dated
from tokenloom.configs.training import ModelBlock
from tokenloom.errors import RecipeError
from tokenloom.redaction import redacted

Layer = dict[Any, Any]

MAX_RECIPE_BYTES = 1_000_000
MAX_VALUES = 100_000
MAX_DEPTH = 30
_PROBLEMS_SHOWN = 20
AS_TYPED = (
    "name",
    "store",
    "files",
    "folders",
    "from",
    "load",
    "encoder",
    "image_folder",
    "allow_images_from",
    "config",
    "path",
    "revision",
    "split",
    "held_out",
    "wandb",
)
"""Keys of names and paths. YAML would read `007` as 7, `1.10` as 1.1 and `2026_01` as 202601."""

_NUMERIC = tuple(f"tag:yaml.org,2002:{kind}" for kind in ("int", "float", "timestamp"))
_BY_NAME = ("sources", "sets", "mix", "columns", "where", "language_rates")  # their keys are the user's own names

_ON_HUB = ("config", "path", "revision")

# Choosing one origin drops the inherited keys of the other.
_REPLACES: dict[tuple[str, str], Iterable[str]] = {
    ("dataset", "files"): ("hub", "folders", *_ON_HUB, "split", "mix"),
    ("dataset", "hub"): ("files", "folders", *_ON_HUB, "mix"),
    ("dataset", "folders"): ("files", "hub", *_ON_HUB, "split", "mix", "backend", "class", "columns", "text"),
    ("dataset", "config"): ("path",),
    ("dataset", "path"): ("config",),
    ("dataset", "mix"): {field.alias or name for name, field in ProblemsBlock.model_fields.items()} - {"mix"},
    ("model", "load"): tuple(ModelBlock.model_fields),
    ("tokenizer", "load"): ("train",),
    ("tokenizer", "train"): ("load",),
}


def load_recipe(recipe: str | os.PathLike[str], overrides: Sequence[str] = (), *, undated: bool = False) -> Recipe:
    """Loads a YAML file or a bundled recipe by name. Each override reads `dotted.key=value`.

    `{date}` and `{time}` in a name become this moment's, unless the recipe is to stay `undated` for a schedule.
    """
    layers = _layers(os.fspath(recipe), Path.cwd(), ())
    layers += [_anchor(parse_setting(text), Path.cwd()) for text in overrides]
    merged: Layer = {}
    for layer in layers:
        _check_nulls(merged, layer)
        merged = _merge(merged, layer)
    home = Path.cwd() if recipe in BUNDLED else Path(recipe).expanduser().absolute().parent
    merged.setdefault("store", _locate(Recipe.model_fields["store"].default, home))
    try:
        loaded = Recipe.model_validate(merged)
    except ValidationError as error:
        raise RecipeError(f"{recipe}: {_explain(error)}") from None
    return loaded if undated else dated(loaded, datetime.now())


def _layers(name: str, folder: Path, extended_by: tuple[Path, ...]) -> list[Layer]:
    """Returns the recipe's ancestors and then itself, each with its paths made absolute."""
    if name.startswith("s3://") and not extended_by:
        return [_stored_layer(name)]
    path = BUNDLED.get(name) or Path(_locate(name, folder))
    if not path.is_file():
        raise RecipeError(
            f"There is no recipe at {path}.{suggestion(name, BUNDLED)} "
            f"Give a YAML file, or one of the bundled recipes: {', '.join(BUNDLED)}."
        )
    if path.resolve() in extended_by:
        raise RecipeError(f"{path} extends itself, directly or through other recipes. Remove one `extends`.")
    if path.stat().st_size > MAX_RECIPE_BYTES:
        raise RecipeError(f"{path} is over {MAX_RECIPE_BYTES:,} bytes, too large for a recipe. Is it a data file?")
    layer = _parse_yaml(path, str(path))
    if not isinstance(layer, dict):
        raise RecipeError(f"{path} is not a recipe. It should hold YAML keys such as `name` and `mixture`.")
    home = Path.cwd() if name in BUNDLED else path.parent
    parent = layer.pop("extends", None)
    if not isinstance(parent, str | None):
        raise RecipeError(f"{path}: `extends` should name one recipe. To join several, let each extend the next.")
    ancestors = _layers(parent, home, (*extended_by, path.resolve())) if parent else []
    for stage in STAGES:
        if stage in layer and layer[stage] is None and not any(each.get(stage) is not None for each in ancestors):
            raise RecipeError(
                f"{path}: `{stage}` is empty. Write `{stage}: {{}}` for its defaults, or remove the line."
            )
    return [*ancestors, _anchor(layer, home)]


def _stored_layer(url: str) -> Layer:
    """Reads a recipe that a run has stored, whose paths are absolute already."""
    import fsspec

    try:
        with fsspec.open(url) as file:
            return dict(json.loads(file.read(MAX_RECIPE_BYTES)))
    except Exception as error:  # the S3 client's errors have no common base
        raise RecipeError(
            redacted(f"{url} cannot be read as a stored recipe: {error}. ") + "Check its name and the AWS_ variables."
        ) from None


def parse_setting(text: str) -> Layer:
    """Reads `dotted.key=value` as nested mappings."""
    key, equals, raw = text.partition("=")
    key = key.strip()
    if not equals or not all(key.split(".")):
        raise RecipeError(f"--set {text} has no key and value. Write it as --set dotted.key=value.")
    if not raw.strip():
        raise RecipeError(f"--set {text} has no value. Give one, or write {key}=null to remove the key.")
    # Names and paths are taken as typed, since YAML would read `*.jsonl` as an alias and `1.10` as 1.1.
    as_typed = key.rpartition(".")[2] in AS_TYPED and not raw.startswith(("[", "'", '"'))
    value: Any = raw if as_typed and raw != "null" else _parse_yaml(raw, f"--set {text}")
    for part in reversed(key.split(".")):
        value = {part: value}
    return value


def _check_nulls(base: Any, over: Layer, path: tuple[str, ...] = ()) -> None:
    """Refuses a null that removes nothing, since its key is most likely misspelt."""
    inherited = base if isinstance(base, dict) else {}
    is_by_name = bool(path) and path[-1] in _BY_NAME
    for key, value in over.items():
        dotted = ".".join((*path, str(key)))
        if isinstance(value, dict):
            _check_nulls(inherited.get(key), value, (*path, str(key)))
        elif value is not None or key in inherited:
            continue
        elif str(key)[:1].isdecimal() and len(over) > 1 and not is_by_name:
            raise RecipeError(
                f"{dotted} is not a recipe key. Within braces a comma ends a value, so write numbers as 30_000 or 0.75."
            )
        elif ":" in str(key):
            raise RecipeError(f"{dotted} is not a recipe key. Put a space after its colon.")
        elif is_by_name:
            raise RecipeError(f"{dotted} is null, but there is none to remove.{suggestion(str(key), inherited)}")
        elif key not in _keys_at(path):
            raise RecipeError(_unknown_key((*path, str(key))))


def _merge(base: Any, over: Layer, block: str = "") -> Layer:
    """Lays one recipe over another, block by block. A null removes the key."""
    replaced = {old for key, value in over.items() if value is not None for old in _REPLACES.get((block, key), ())}
    merged = {key: value for key, value in base.items() if key not in replaced} if isinstance(base, dict) else {}
    for key, value in over.items():
        if value is None:
            merged.pop(key, None)
        elif isinstance(value, dict):
            merged[key] = _merge(
                merged.get(key), value, "dataset" if block in ("sets", "mix") or key == "like" else key
            )
        else:
            merged[key] = value
    return merged


def _anchor(value: Any, folder: Path, key: Any = None) -> Any:
    """Makes the relative paths in a layer, or in the value of one of its keys, start at `folder`."""
    match key, value:
        case _, dict() if key not in ("columns", "where"):
            return {name: _anchor(member, folder, name) for name, member in value.items()}
        case "files" | "folders" | "allow_images_from", list():
            return [_anchor(pattern, folder, key) for pattern in value]
        case "files" | "folders", str() if value:
            escaped = Path(glob.escape(str(folder)))
            is_a_name = escaped != folder and os.path.lexists(_locate(value, folder))  # such as b[1].jsonl
            return _locate(glob.escape(value) if is_a_name else value, escaped)
        case "store" | "image_folder" | "allow_images_from", str() | int() if value:
            return _locate(str(value), folder)
        case "function" | "class", str() if ".py:" in value:
            return _locate(value, folder)
        case "load" | "encoder" | "model", str() if value.endswith(".json") or os.path.exists(_locate(value, folder)):
            return _locate(value, folder)
    return value


def _locate(location: str, folder: Path) -> str:
    return location if "://" in location else os.path.normpath(folder / os.path.expanduser(location))


# YAML


def _parse_yaml(source: Path | str, where: str) -> Any:
    yaml = YAML(typ="safe", pure=True)
    yaml.Constructor = _Constructor
    try:
        return yaml.load(source)
    except MarkedYAMLError as error:
        raise RecipeError(
            f"{where}, line {error.problem_mark.line + 1}: {error.problem}. "
            "Correct the YAML: indent and follow each colon with plain spaces (no tabs or no-break spaces), "
            "give each key once, and quote a value that starts with `*`."
        ) from None
    except RecursionError:
        raise RecipeError(
            f"{where} has over {MAX_VALUES:,} values or {MAX_DEPTH} levels, counting what its aliases repeat. "
            "Remove any alias that holds itself."
        ) from None
    except (YAMLError, ValueError, TypeError, OSError) as error:
        raise RecipeError(f"{where} cannot be read ({str(error).splitlines()[0]}). Save it as UTF-8 YAML.") from None


class _Constructor(SafeConstructor):
    """Keeps names and paths as they were typed, and refuses a document that its aliases make too large."""

    def construct_document(self, node: Node) -> Any:
        waiting, count = [(node, False, 0)], 0
        while waiting:
            each, is_text, depth = waiting.pop()
            if isinstance(each, ScalarNode) and is_text and each.tag in _NUMERIC:
                each.tag = "tag:yaml.org,2002:str"
            elif isinstance(each, SequenceNode):
                waiting += [(member, is_text, depth + 1) for member in each.value]
            elif isinstance(each, MappingNode):
                for key, value in each.value:
                    holds_text = is_text or key.value in ("extends", "columns")
                    is_name = key.value in AS_TYPED and not isinstance(value, MappingNode)
                    waiting += [(key, True, depth + 1), (value, holds_text or is_name, depth + 1)]
            if (count := count + 1) > MAX_VALUES or depth > MAX_DEPTH:  # aliases multiply, and may hold themselves
                raise RecursionError
        return super().construct_document(node)


# Error messages


def suggestion(word: str, known: Iterable[str]) -> str:
    """Returns a question that names the nearest known word, with a space before it, or nothing if none is near."""
    nearest = difflib.get_close_matches(word.lower(), list(known), n=1, cutoff=0.55)
    return f" Did you mean `{nearest[0]}`?" if nearest else ""


def _explain(error: ValidationError) -> str:
    problems = error.errors()
    # A misspelt key also leaves the right one missing, which needs no line of its own.
    misspelt = {problem["loc"][:-1] for problem in problems if problem["type"] == "extra_forbidden"}
    problems = [each for each in problems if not (each["type"] == "missing" and each["loc"][:-1] in misspelt)]
    lines = list(map(_describe, problems[:_PROBLEMS_SHOWN]))
    return lines[0] if len(lines) == 1 else "\n  ".join([f"{len(problems):,} problems.", *lines])


def _describe(problem: ErrorDetails) -> str:
    path = [str(part) for part in problem["loc"] if part != "[key]"]
    key = ".".join(path) or "The recipe"
    message = problem["msg"].removeprefix("Value error, ").removeprefix("Input ")
    if problem["type"] == "extra_forbidden":
        return _unknown_key(path)
    if problem["type"] == "missing":
        return f"{key} is missing. Add it."
    if problem["type"] in ("model_type", "dict_type"):
        message = f"should be a block of keys ({', '.join(_keys_at(path))})"
    elif isinstance(problem["input"], dict) or "://" in str(problem["input"]):  # a URL may hold a secret
        return f"{key} {message}."
    return f"{key} is {reprlib.repr(problem['input'])}, but {message[0].lower()}{message[1:]}."


def _unknown_key(path: Sequence[str]) -> str:
    known = _keys_at(path[:-1])
    if not path[-1].isprintable():
        return f"The key {path[-1]!r} holds an invisible character, as text from a web page can. Type its line anew."
    return f"{'.'.join(path)} is not a recipe key.{suggestion(path[-1], known)} The keys there are {', '.join(known)}."


def _keys_at(path: Sequence[str]) -> list[str]:
    block: type[Block] = Recipe
    for part in path:
        if part in block.model_fields:  # any other part is a source's name
            block = _block_in(block.model_fields[part].annotation) or block
    keys = [field.alias or name for name, field in block.model_fields.items() if not field.exclude]
    return keys if path else [*keys, "extends"]


def _block_in(annotation: Any) -> type[Block] | None:
    if isinstance(annotation, type) and issubclass(annotation, Block):
        return annotation
    return next(filter(None, map(_block_in, get_args(annotation))), None)
