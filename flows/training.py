"""The flows of the supervised stages. Each launches the ranks, builds their job, and submits one task to run it."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

from tokenloom.configs.schema import Recipe
from tokenloom.flows.runtime.entry import recipe_flow
from tokenloom.flows.runtime.states import Threads
from tokenloom.storage.examples import read_prepared
from tokenloom.storage.runs import train_folder
from tokenloom.tasks.stages.latest import check_anything_new
from tokenloom.tasks.stages.registry import stage_of
from tokenloom.tasks.train import tasks
from tokenloom.tasks.train.config import Topology
from tokenloom.tasks.train.launch import TrainerGroup
from tokenloom.tasks.train.prepare import pretrain_job, settings_of, sft_job, wait_for_rows


@recipe_flow("pretrain", Threads())
def pretrain(recipe: Recipe) -> None:
    """Train on the mixture's rows in their order, from the newest checkpoint."""
    assert recipe.pretrain
    with _ranks(recipe, "pretrain") as ranks:
        tasks.train.submit(recipe.pretrain, ranks, pretrain_job(recipe)).result()


@recipe_flow("sft", Threads())
def sft(recipe: Recipe) -> None:
    """Pack the conversations, and train on their answers."""
    _tune(recipe, "sft")


@recipe_flow("vlm", Threads())
def vlm(recipe: Recipe) -> None:
    """Give the model a vision encoder, and train the projector between them on captions."""
    _tune(recipe, "vlm")


@recipe_flow("vlm_sft", Threads())
def vlm_sft(recipe: Recipe) -> None:
    """Pack the conversations with their images, and train on their answers."""
    _tune(recipe, "vlm_sft")


def _tune(recipe: Recipe, stage: str) -> None:
    block, folder = getattr(recipe, stage), train_folder(recipe, stage)
    with _ranks(recipe, stage) as ranks:
        if not block.leads:
            wait_for_rows(folder)
        elif not read_prepared(folder):
            tasks.pack.submit(recipe, stage).result()
        tasks.train.submit(block, ranks, sft_job(recipe, stage)).result()


@contextmanager
def _ranks(recipe: Recipe, stage: str) -> Iterator[TrainerGroup]:
    """Launches this node's ranks. Of several nodes, the first holds the lock and writes to the store."""
    block = getattr(recipe, stage)
    check_anything_new(recipe, stage)
    held = stage_of(recipe, stage).attempt() if block.leads else nullcontext()
    with held, TrainerGroup(settings_of(Topology, block), tasks.show_log) as ranks:
        yield ranks
