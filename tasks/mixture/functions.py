"""A user's own filter. Its source travels with the work, so workers need not have the file."""

import importlib.util
import inspect
import pkgutil
import sys
from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from types import ModuleType

from tokenloom.configs.errors import DataError
from tokenloom.storage.records import fingerprint
from tokenloom.tasks.data.dataset import BadRecord, Record


@dataclass(frozen=True)
class UserFunction:
    """`origin` is a file's path or a module's name, and `source` the text of either."""

    origin: str
    name: str
    source: str

    @classmethod
    def read(cls, spec: str) -> "UserFunction":
        origin, _, name = spec.rpartition(":")
        try:
            if origin.endswith(".py"):
                source = importlib.util.decode_source(Path(origin).read_bytes())
            else:
                source = inspect.getsource(importlib.import_module(origin))
        except Exception as error:  # importing runs the user's code
            raise _unusable(origin, name, error) from None
        return cls(origin, name, source)

    @property
    def digest(self) -> str:
        return fingerprint([self.name, self.source])

    def load(self) -> Callable[[Record], object]:
        return _load(self)

    def keeps(self, fields: Record) -> bool:
        function = self.load()
        try:
            verdict = function(fields)
        except Exception as error:
            raise BadRecord(f"the filter {self.name} raised {type(error).__name__}: {error}. Correct it.") from None
        if verdict is None:
            raise BadRecord(f"the filter {self.name} returned None. Make it return True to keep, or False to drop.")
        return bool(verdict)


@lru_cache(maxsize=16)
def _load(function: UserFunction) -> Callable[[Record], object]:
    module = function.origin
    try:
        if module.endswith(".py"):
            module = f"tokenloom_filter_{function.digest}"
            sys.modules[module] = ModuleType(module)
            sys.modules[module].__file__ = function.origin
            exec(compile(function.source, function.origin, "exec"), vars(sys.modules[module]))
        found = pkgutil.resolve_name(f"{module}:{function.name}")
        inspect.signature(found).bind({})
    except Exception as error:
        raise _unusable(function.origin, function.name, error) from None
    return found


def _unusable(origin: str, name: str, error: Exception) -> DataError:
    cause = f"it defines no `{name}`" if getattr(error, "name", None) == name else f"{type(error).__name__}: {error}"
    return DataError(
        f"The filter {origin}:{name} cannot be loaded: {cause}. Set `filters.function` to FILE.py:function, or to "
        "package.module:function if it is installed. The function takes one dict."
    )
