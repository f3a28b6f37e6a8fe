"""Writes a first recipe, and beside it the JSON Schema that gives editors completion and help.

The schema describes one recipe file as it is typed, before it is merged with those that it extends.
"""

import json
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic.json_schema import GenerateJsonSchema, JsonSchemaValue
from pydantic_core import core_schema

from tokenloom.configs.blocks import ALSO_READ
from tokenloom.configs.recipes import BUNDLED
from tokenloom.configs.schema import Recipe
from tokenloom.errors import RecipeError

SCHEMA_FILE = "tokenloom.schema.json"
_NULL = {"type": "null"}
_BOOLEAN_WORD = "^([tT][rR][uU][eE]|[fF][aA][lL][sS][eE]|[yY][eE][sS]|[nN][oO]|[oO][nN]|[oO][fF][fF])$"
_ABOUT = ("description", "default")
_BOUNDS = {"gt": "exclusiveMinimum", "ge": "minimum", "lt": "exclusiveMaximum", "le": "maximum"}


@dataclass(frozen=True)
class Started:
    recipe: Path
    schema: Path
    schema_differs: bool
    """Whether another file was there under the schema's name, and was kept."""


def write_starter(path: Path, template: str = "starter") -> Started:
    """Writes both files, and overwrites none. `path` is a file, with or without its extension, or a folder."""
    path = path.expanduser()
    if path.is_dir():
        path /= "recipe.yaml"
    elif path.suffix.lower() not in (".yaml", ".yml"):
        path = path.with_name(f"{path.name}.yaml")
    name = re.sub(r"[^A-Za-z0-9._-]+", "-", path.stem).strip("._-")[:100]
    name = name if name.lower() not in ("", "recipe", "null", "true", "false") else "my-coder"
    text = Path(__file__).with_name(f"{template}.yaml").read_text("utf-8")
    text = text.replace("SCHEMA_FILE", SCHEMA_FILE).replace("RUN_NAME", name)
    schema, wanted = path.with_name(SCHEMA_FILE), recipe_schema()
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        if not _create(path, text):
            raise RecipeError(f"{path} exists already, and is left as it is. Give another name: tokenloom init NAME")
        _create(schema, wanted)
        return Started(path, schema, schema.read_bytes() != wanted.encode())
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


def recipe_schema() -> str:
    schema = Recipe.model_json_schema(schema_generator=_AsTyped)
    schema["properties"]["extends"] = {
        "description": "A recipe to start from: a YAML file or a bundled one. Blocks merge key by key.",
        "type": ["string", "number", "null"],
        "examples": list(BUNDLED),
    }
    head = {"$schema": "http://json-schema.org/draft-07/schema#", "title": "A Tokenloom recipe"}
    return json.dumps(head | schema | head, indent=2) + "\n"


class _AsTyped(GenerateJsonSchema):
    """Any key may be absent, since another recipe may give it, or null, which removes an inherited one."""

    def generate_inner(self, schema: Any) -> JsonSchemaValue:
        """Renames the bounds that pydantic leaves under its own names on a type with a validator."""
        return {_BOUNDS.get(key, key): value for key, value in super().generate_inner(schema).items()}

    def function_before_schema(self, schema: core_schema.BeforeValidatorFunctionSchema) -> JsonSchemaValue:
        own, others = super().function_before_schema(schema), ALSO_READ.get(schema["function"]["function"])
        return _any_of(own, *others) if others else own

    def bool_schema(self, schema: core_schema.BoolSchema) -> JsonSchemaValue:
        return _any_of(super().bool_schema(schema), {"type": "string", "pattern": _BOOLEAN_WORD}, {"enum": [0, 1]})

    def dict_schema(self, schema: core_schema.DictSchema) -> JsonSchemaValue:
        return {"type": "object", "additionalProperties": _any_of(self.generate_inner(schema["values_schema"]), _NULL)}

    def model_fields_schema(self, schema: core_schema.ModelFieldsSchema) -> JsonSchemaValue:
        block = super().model_fields_schema(schema)
        block.pop("required", None)
        block["properties"] = {key: _removable(each) for key, each in block["properties"].items()}
        return block


def _removable(field: JsonSchemaValue) -> JsonSchemaValue:
    about = {key: field[key] for key in _ABOUT if not isinstance(field.get(key), dict | None)}
    return about | _any_of({key: value for key, value in field.items() if key not in (*_ABOUT, "title")}, _NULL)


def _any_of(*schemas: JsonSchemaValue) -> JsonSchemaValue:
    flat = [each for schema in schemas for each in (schema["anyOf"] if list(schema) == ["anyOf"] else [schema])]
    return {"anyOf": [dict(each) for at, each in enumerate(flat) if each not in flat[:at]]}
