"""A user's own function or class. Its source travels with the work, so workers need not have the file."""

import importlib.util
import inspect
import pkgutil
import sys
from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from types import ModuleType
from typing import ClassVar, Self

from tokenloom.errors import DataError
from tokenloom.storage.records import fingerprint


@dataclass(frozen=True)
class UserFunction:
    """`origin` is a file's path or a module's name, and `source` the text of either. A subclass gives it a role."""

    origin: str
    name: str
    source: str

    role: ClassVar[str] = "function"
    key: ClassVar[str] = "function"
    takes: ClassVar[tuple[str, ...]] = ()

    @classmethod
    def read(cls, spec: str) -> Self:
        origin, _, name = spec.rpartition(":")
        try:
            if origin.endswith(".py"):
                source = importlib.util.decode_source(Path(origin).read_bytes())
            else:
                source = inspect.getsource(importlib.import_module(origin))
        except Exception as error:  # importing runs the user's code
            raise cls(origin, name, "").unusable(error) from None
        return cls(origin, name, source)

    @property
    def digest(self) -> str:
        return fingerprint([self.name, self.source])

    def load(self) -> Callable[..., object]:
        return _load(self)

    def unusable(self, error: Exception) -> DataError:
        is_absent = getattr(error, "name", None) == self.name
        cause = f"it defines no `{self.name}`" if is_absent else f"{type(error).__name__}: {error}"
        kind = self.key.rpartition(".")[2]
        return DataError(
            f"The {self.role} {self.origin}:{self.name} cannot be loaded: {cause}. Set `{self.key}` to "
            f"FILE.py:{kind}, or to package.module:{kind} if it is installed. "
            f"The {kind} takes {' and '.join(self.takes)}."
        )


@lru_cache(maxsize=16)
def _load(function: UserFunction) -> Callable[..., object]:
    module = function.origin
    try:
        if module.endswith(".py"):
            module = f"tokenloom_function_{function.digest}"
            sys.modules[module] = ModuleType(module)
            sys.modules[module].__file__ = function.origin
            exec(compile(function.source, function.origin, "exec"), vars(sys.modules[module]))
        found = pkgutil.resolve_name(f"{module}:{function.name}")
        inspect.signature(found).bind(*function.takes)
    except Exception as error:
        raise function.unusable(error) from None
    return found
