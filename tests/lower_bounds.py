"""Prints the requirements of `make lowest`: each dependency at its lower bound, and the tools of the tests."""

import tomllib
from pathlib import Path

from packaging.requirements import Requirement

LINTERS = ("import-linter", "mypy", "ruff")  # their own needs would lift some bounds

project = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text())["project"]
extras = project["optional-dependencies"]
wanted = {each.name: str(each) for each in map(Requirement, extras.pop("dev")) if each.name not in LINTERS}
for each in map(Requirement, [*project["dependencies"], *(line for extra in extras.values() for line in extra)]):
    (lowest,) = (bound.version for bound in each.specifier if bound.operator == ">=")
    wanted[each.name] = f"{each.name}=={lowest}"
print(*wanted.values(), sep="\n")
