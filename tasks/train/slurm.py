"""Takes a training stage's nodes from the Slurm step that it runs in, for `rendezvous: slurm`."""

import os
import re
from collections.abc import Mapping
from typing import Any

from tokenloom.configs.schema import Recipe
from tokenloom.configs.training import SLURM
from tokenloom.errors import RecipeError

_FIRST_PORT, _PORTS = 20_000, 10_000  # below those that Linux hands out by itself


def placed_by_slurm(recipe: Recipe, environment: Mapping[str, str] = os.environ) -> Recipe:
    """Returns the recipe with each task of `srun` as a node. Outside such a step there is one."""
    stages = [stage for stage in recipe.model_stages if getattr(getattr(recipe, stage), "rendezvous", None) == SLURM]
    tasks = int(environment.get("SLURM_STEP_NUM_TASKS", 1))
    for stage in stages:
        block = getattr(recipe, stage)
        place: dict[str, Any] = {"nodes": 1, "node_rank": 0, "rendezvous": None}
        if tasks > 1:
            # Each try of each step gets a port of its own, since jobs may share a node.
            job, step = (int(environment[name]) for name in ("SLURM_JOB_ID", "SLURM_STEP_ID"))
            port = _FIRST_PORT + (20 * job + step) % _PORTS
            is_alone = environment["SLURM_STEP_NUM_NODES"] == "1"
            host = "127.0.0.1" if is_alone else _first_host(environment["SLURM_STEP_NODELIST"])
            place = {"nodes": tasks, "node_rank": int(environment["SLURM_PROCID"]), "rendezvous": f"{host}:{port}"}
            shares_node = tasks > int(environment["SLURM_STEP_NUM_NODES"])
            if shares_node and "," in environment.get("CUDA_VISIBLE_DEVICES", "") and block.device != "cpu":
                raise RecipeError(
                    f"{stage} has several Slurm tasks on a node, and each would take all of its GPUs. Give srun "
                    "--ntasks-per-node=1, and Tokenloom starts a rank for each GPU."
                )
        recipe = recipe.model_copy(update={stage: block.model_copy(update=place)})
    return recipe


def _first_host(hosts: str) -> str:
    """Reads a list such as `gpu[07-09,12],big3`."""
    return re.sub(r"\[(\d+)[^\]]*\]", r"\1", hosts).partition(",")[0]
