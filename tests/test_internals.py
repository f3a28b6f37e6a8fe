"""What Tokenloom takes from other libraries' private names, and that it takes no more anywhere else."""

import ast
import re
import sys
import tomllib
from importlib.metadata import packages_distributions
from pathlib import Path

import torch
import torch.nn.functional as F
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from prefect.deployments.runner import RunnerDeployment
from prefect.events.clients import NullEventsClient
from prefect.events.worker import EventsWorker
from prefect.logging.handlers import APILogWorker

from tokenloom.flows.mixture import repair
from tokenloom.flows.runtime.internals import parameter_schema_of
from tokenloom.tasks.model import internals

ROOT = Path(__file__).parents[1]
SOURCE = [path for top in ("configs", "flows", "storage", "tasks", "tokenloom") for path in (ROOT / top).rglob("*.py")]


def test_only_one_module_uses_pytorchs_private_names():
    users = [path for path in SOURCE if re.search(r"\btorch(\.\w+)*\._[a-zA-Z]", path.read_text())]
    assert users == [ROOT / "tasks/model/internals.py"]


def test_prefects_background_services_have_the_private_names_that_stop_them():
    for service in (EventsWorker(NullEventsClient, ()), APILogWorker()):
        assert (service._loop, service._task) == (None, None) and service._instances is EventsWorker._instances


def test_every_library_that_is_imported_is_declared():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    extras = [line for name, lines in project["optional-dependencies"].items() if name != "dev" for line in lines]
    declared = {canonicalize_name(Requirement(line).name) for line in [*project["dependencies"], *extras]}
    nodes = [node for path in SOURCE for node in ast.walk(ast.parse(path.read_text()))]
    imported = {each.name for node in nodes if isinstance(node, ast.Import) for each in node.names}
    imported |= {node.module for node in nodes if isinstance(node, ast.ImportFrom) and not node.level}
    names = {name.partition(".")[0] for name in imported} - {*sys.stdlib_module_names, "tokenloom", "pydantic_core"}
    packages = packages_distributions()
    assert [
        name for name in names if name in packages and declared.isdisjoint(map(canonicalize_name, packages[name]))
    ] == []


def test_the_image_pins_every_dependency_within_its_bounds():
    pins = (line.partition("==") for line in (ROOT / "constraints.txt").read_text().splitlines())
    pinned = {canonicalize_name(name): version for name, _, version in pins}
    for each in map(Requirement, tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]):
        assert pinned[canonicalize_name(each.name)] in each.specifier


def test_pytorchs_private_kernels_compute_what_its_public_ones_do():
    query, key, value, upstream = (torch.randn(1, 2, 5, 8, requires_grad=True) for _ in range(4))
    wanted = F.scaled_dot_product_attention(query, key, value, torch.ones(5, 5, dtype=torch.bool).tril())
    output, logsumexp = internals.cpu_attention(query, key, value, is_causal=True)
    gradients = internals.cpu_attention_backward(upstream, query, key, value, output, logsumexp, 0.0, True)
    torch.testing.assert_close(
        (output, *gradients), (wanted, *torch.autograd.grad(wanted, (query, key, value), upstream))
    )
    if torch.backends.mkldnn.is_available():
        x, weight, bias = torch.randn(3, 8), torch.randn(4, 8), torch.randn(4)
        torch.testing.assert_close(internals.onednn_linear(x, weight, bias), F.linear(x, weight, bias))


def test_a_deployment_sends_the_schema_that_was_changed_in_place():
    deployment = RunnerDeployment.from_flow(repair, name="a")
    del parameter_schema_of(deployment).properties["shards"]
    assert list(parameter_schema_of(deployment).properties) == ["name", "recipe"]
