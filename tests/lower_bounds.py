"""Prints the requirements of `make lowest`: each dependency at its lower bound, and the tools of the tests.

The packages that are named as arguments keep the requirement that the extra `dev` has for them.
"""

import sys
import tomllib
from pathlib import Path

from packaging.requirements import Requirement

project = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text())["project"]
extras = project["optional-dependencies"]
wanted = {each.name: str(each) for each in map(Requirement, extras.pop("dev"))}
for each in map(Requirement, [*project["dependencies"], *(line for extra in extras.values() for line in extra)]):
    (lowest,) = (bound.version for bound in each.specifier if bound.operator == ">=")
    if each.name in sys.argv[1:]:
        wanted.setdefault(each.name, str(each))
    else:
        wanted[each.name] = f"{each.name}=={lowest}"
print(*wanted.values(), sep="\n")
