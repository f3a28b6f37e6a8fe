"""Writes a first recipe, and beside it the schema that its first line names."""

import re
from dataclasses import dataclass
from pathlib import Path

from tokenloom.configs.errors import RecipeError
from tokenloom.configs.json_schema import recipe_schema

SCHEMA_FILE = "tokenloom.schema.json"
_TEMPLATE = Path(__file__).with_suffix(".yaml")


@dataclass(frozen=True)
class Started:
    recipe: Path
    schema: Path
    schema_differs: bool
    """Whether another file was there under the schema's name, and was kept."""


def write_starter(path: Path) -> Started:
    """`path` is a file, with or without its extension, or a folder that exists. No file is overwritten."""
    path = path.expanduser()
    if path.is_dir():
        path /= "recipe.yaml"
    elif path.suffix.lower() not in (".yaml", ".yml"):
        path = path.with_name(f"{path.name}.yaml")
    name = re.sub(r"[^A-Za-z0-9._-]+", "-", path.stem).strip("._-")[:100]
    name = name if name.lower() not in ("", "recipe", "null", "true", "false") else "my-coder"
    text = _TEMPLATE.read_text("utf-8").replace("SCHEMA_FILE", SCHEMA_FILE).replace("RUN_NAME", name)
    schema, wanted = path.with_name(SCHEMA_FILE), recipe_schema()
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        if not _create(path, text):
            raise RecipeError(f"{path} exists already, and is left as it is. Give another name: tokenloom init NAME")
        return Started(path, schema, not _create(schema, wanted) and schema.read_bytes() != wanted.encode())
    except OSError as error:
        raise RecipeError(
            f"{error.filename or path} cannot be written: {error.strerror}. Name a folder that you can write to."
        ) from None


def _create(path: Path, text: str) -> bool:
    try:
        with path.open("x", encoding="utf-8") as file:
            file.write(text)
    except FileExistsError:
        return False
    return True
