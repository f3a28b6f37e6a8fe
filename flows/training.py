"""The flows of the supervised stages."""

from prefect import flow

from tokenloom.configs.schema import Recipe
from tokenloom.flows.runners import Threads
from tokenloom.storage.examples import read_prepared
from tokenloom.tasks.folders import run_folder
from tokenloom.tasks.processes import Child
from tokenloom.tasks.stages import attempt
from tokenloom.tasks.train import tasks
from tokenloom.tasks.train.prepare import pretrain_job, sft_job

_LOOP = "tokenloom.tasks.train.loop"


@flow(flow_run_name="{recipe.name}-pretrain", task_runner=Threads())
def pretrain(recipe: Recipe) -> None:
    """Train on the mixture's rows in their order, from the newest checkpoint."""
    with attempt(recipe, "pretrain"), Child("trainer", _LOOP) as trainer:
        tasks.train.submit("pretrain", trainer, pretrain_job(recipe)).result()


@flow(flow_run_name="{recipe.name}-sft", task_runner=Threads())
def sft(recipe: Recipe) -> None:
    """Pack the conversations, and train on their answers."""
    with attempt(recipe, "sft"), Child("trainer", _LOOP) as trainer:
        if not read_prepared(run_folder(recipe, "sft")):
            tasks.pack.submit(recipe).result()
        tasks.train.submit("sft", trainer, sft_job(recipe)).result()
