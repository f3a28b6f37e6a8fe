"""Whether a training stage can start: its model, its records, its device and its sandbox."""

from collections.abc import Sequence

from tokenloom.configs.errors import DataError, RecipeError, blaming
from tokenloom.configs.schema import Recipe
from tokenloom.configs.training import RlBlock, SftBlock
from tokenloom.tasks.data.factory import DatasetFactory
from tokenloom.tasks.data.holdout import is_held_out
from tokenloom.tasks.folders import mixture_folder, run_folder, start_folder
from tokenloom.tasks.processes import Child
from tokenloom.tasks.sandbox.grader import check_isolation
from tokenloom.tasks.stages import is_done
from tokenloom.tasks.train.prepare import check_same_tokenizer, context_of


def check_training(recipe: Recipe, stage: str, pending: Sequence[str], anew: bool) -> None:
    block, start = getattr(recipe, stage), recipe.start_of(stage)
    if stage == "pretrain" and "mixture" not in pending and not is_done(recipe, "mixture"):
        raise RecipeError("pretrain needs the mixture, which is not finished. Run `tokenloom materialize` or `run`.")
    if start and not _will_be_made(recipe, start, pending):
        folder = start_folder(recipe, stage)
        assert folder
        if not folder.model():
            raise RecipeError(
                f"{stage} starts from {'/'.join(start)}, but {folder.location} has no finished "
                f"model. Run that stage first, or correct `{stage}.from`."
            )
        if stage == "pretrain":
            mixture = mixture_folder(recipe)
            remade = anew and "mixture" in pending
            check_same_tokenizer(recipe, stored=not remade and mixture.store.exists(mixture.tokenizer_key))
    if isinstance(block, SftBlock | RlBlock):
        _check_records(stage, block)
    if isinstance(block, RlBlock):
        _check_rl(recipe, block, pending, 0 if anew else run_folder(recipe, stage).newest_step())
    if block.device.startswith("cuda"):
        with Child("device check", "tokenloom.tasks.model.devices") as child:
            child.call("check_device", block.device)


def _will_be_made(recipe: Recipe, start: tuple[str, str], pending: Sequence[str]) -> bool:
    return start[0] == recipe.name and start[1] in pending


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
    if block.max_new_tokens >= (context := context_of(recipe, "rl", pending)):
        raise RecipeError(
            f"rl.max_new_tokens is {block.max_new_tokens:,}, which leaves no room for a prompt in the model's context "
            f"of {context:,} tokens. Lower it."
        )
    if block.sandbox.isolation == "kernel":
        check_isolation()
