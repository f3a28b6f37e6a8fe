"""Parses a recipe's YAML, in which a name stays as it was typed."""

from pathlib import Path
from typing import Any

from ruamel.yaml import YAML
from ruamel.yaml.constructor import SafeConstructor
from ruamel.yaml.error import MarkedYAMLError, YAMLError
from ruamel.yaml.nodes import MappingNode, Node, ScalarNode, SequenceNode

from tokenloom.configs.errors import RecipeError

MAX_VALUES = 100_000
MAX_DEPTH = 30
AS_TYPED = ("name", "store", "files", "load", "encoder", "image_folder", "config", "revision", "split", "wandb")
"""Keys of names and paths. YAML would read `007` as 7, `1.10` as 1.1 and `2026_01` as 202601."""

_NUMERIC = tuple(f"tag:yaml.org,2002:{kind}" for kind in ("int", "float", "timestamp"))


class _TooLarge(Exception):
    pass


class _Constructor(SafeConstructor):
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
                raise _TooLarge
        return super().construct_document(node)


def parse_yaml(source: Path | str, where: str) -> Any:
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
    except (_TooLarge, RecursionError):
        raise RecipeError(
            f"{where} has over {MAX_VALUES:,} values or {MAX_DEPTH} levels, counting what its aliases repeat. "
            "Remove any alias that holds itself."
        ) from None
    except (YAMLError, ValueError, TypeError, OSError) as error:
        raise RecipeError(f"{where} cannot be read ({str(error).splitlines()[0]}). Save it as UTF-8 YAML.") from None
