"""Whether a training stage can start: its model, its records, its device and its reward."""

from collections.abc import Sequence
from importlib.util import find_spec

from tokenloom.configs.errors import DataError, RecipeError, blaming
from tokenloom.configs.rl import RlBlock
from tokenloom.configs.schema import Recipe
from tokenloom.configs.training import SftBlock, SupervisedBlock
from tokenloom.storage.runs import Checkpoint
from tokenloom.tasks.data.factory import DatasetFactory
from tokenloom.tasks.data.holdout import is_held_out
from tokenloom.tasks.folders import mixture_folder, run_folder
from tokenloom.tasks.model.sources import Pretrained, read_shape
from tokenloom.tasks.processes import Child
from tokenloom.tasks.rl.reward_function import check_reward_function
from tokenloom.tasks.sandbox.grader import check_isolation
from tokenloom.tasks.stages import is_done
from tokenloom.tasks.train.start import check_same_tokenizer, shape_of, start_of, start_prompter


def check_training(recipe: Recipe, stage: str, pending: Sequence[str], anew: bool) -> None:
    block, before = getattr(recipe, stage), recipe.start_of(stage)
    if stage == "pretrain" and "mixture" not in pending and not is_done(recipe, "mixture"):
        raise RecipeError("pretrain needs the mixture, which is not finished. Run `tokenloom materialize` or `run`.")
    if not (before and before[0] == recipe.name and before[1] in pending):
        _check_start(recipe, stage)
    if stage == "pretrain":
        mixture, remade = mixture_folder(recipe), anew and "mixture" in pending
        check_same_tokenizer(recipe, stored=not remade and mixture.store.exists(mixture.tokenizer_key))
    if isinstance(block, SftBlock | RlBlock):
        _check_records(stage, block)
    if isinstance(block, RlBlock):
        _check_rl(recipe, block, pending, 0 if anew else run_folder(recipe, stage).newest_step())
    elif block.wandb and not find_spec("wandb"):
        raise RecipeError(f"{stage}.wandb needs Weights & Biases. Install tokenloom[wandb], or remove the key.")
    _check_devices(block)


def _check_devices(block: SupervisedBlock | RlBlock) -> None:
    if isinstance(block, RlBlock):
        wanted = {(each.device or block.device, each.ranks) for each in (block.sampler, block.trainer)}
    else:
        wanted = {(block.device, block.ranks or 1)}
    if gpus := sorted((device, ranks) for device, ranks in wanted if device.startswith("cuda")):
        with Child("device check", "tokenloom.tasks.model.devices") as child:
            for device, ranks in gpus:
                child.call("check_device", device, ranks)


def _check_start(recipe: Recipe, stage: str) -> None:
    start = start_of(recipe, stage)
    if isinstance(start, Pretrained):
        with blaming("model.load"):
            read_shape(start)
            start.digest()
            start_prompter(start)
    elif isinstance(start, Checkpoint):
        _check_branch(recipe, start)
    elif start and not start.model():
        raise RecipeError(
            f"{stage} starts from {start.folder.removeprefix('runs/')}, but {start.location} has no finished "
            f"model. Run that stage first, or correct `{stage}.from`."
        )


def _check_branch(recipe: Recipe, start: Checkpoint) -> None:
    assert recipe.pretrain
    if not start.model():
        steps = ", ".join(map(str, start.run.checkpoint_steps())) or "none"
        raise RecipeError(
            f"pretrain.from_step is {start.step}, but the checkpoints of {start.run.location} are: {steps}. Name one "
            "of those. A run keeps more of them with `keep_every`."
        )
    binding = start.run.binding()
    theirs = binding and binding.settings.get(f"{start.run.stage}.optimizer")
    if theirs and theirs != recipe.pretrain.optimizer:
        raise RecipeError(f"{start.location} holds the state of {theirs}. Set pretrain.optimizer to that, to branch.")


def _check_records(stage: str, block: SftBlock | RlBlock) -> None:
    """Reads every record, so that a bad one is named now and not after pretraining."""
    with blaming(stage):
        held_out = [is_held_out(example, block.holdout) for example in DatasetFactory.create_dataset(block)]
        if all(held_out):
            raise DataError(
                f"its files hold {len(held_out)} records, and none is left to train on. "
                f"Add records{f', or lower {stage}.holdout' if held_out else ''}."
            )


def _check_rl(recipe: Recipe, block: RlBlock, pending: Sequence[str], version: int) -> None:
    if version > block.batches:
        raise RecipeError(
            f"rl.batches is {block.batches}, but {version} are trained already. "
            f"Set it to {version} or more, or use `tokenloom run` with --restart rl."
        )
    if block.max_new_tokens >= (context := shape_of(recipe, "rl", pending=pending).context):
        raise RecipeError(
            f"rl.max_new_tokens is {block.max_new_tokens:,}, which leaves no room for a prompt in the model's context "
            f"of {context:,} tokens. Lower it."
        )
    if block.reward.function:
        check_reward_function(block.reward.function, block.reward.timeout_seconds)
    elif block.sandbox.isolation == "kernel" and any(
        problem.asks_for_code for problem in DatasetFactory.create_dataset(block)
    ):
        check_isolation()
