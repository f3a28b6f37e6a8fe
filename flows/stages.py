"""Finds a stage's flow. Each is imported on first use, so that a training job does not wait for Dask to load."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from tokenloom.configs.blocks import MODEL_STAGES
from tokenloom.tasks.stages.registry import REGISTRY

if TYPE_CHECKING:
    from prefect import Flow


def flow_of(stage: str) -> "Flow[..., Any]":
    """Returns the flow that is named after the stage's command. The supervised stages share one module."""
    module = "training" if stage in MODEL_STAGES and stage != "rl" else stage
    return getattr(import_module(f"tokenloom.flows.{module}"), REGISTRY[stage].command.replace("-", "_"))
