"""Refuses, before any work starts, whatever can be known to fail in any stage that will run."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from tokenloom.configs.errors import DataError, RecipeError
from tokenloom.configs.schema import Recipe, RlBlock, SftBlock
from tokenloom.storage.store import Store
from tokenloom.tasks.bindings import check_binding
from tokenloom.tasks.data.factory import DatasetFactory
from tokenloom.tasks.data.holdout import is_held_out
from tokenloom.tasks.folders import mixture_folder, run_folder, start_folder
from tokenloom.tasks.mixture.plan import shard_count
from tokenloom.tasks.mixture.tokenizer import load_tokenizer
from tokenloom.tasks.model.shape import read_shape
from tokenloom.tasks.processes import Child
from tokenloom.tasks.sandbox.grader import check_isolation
from tokenloom.tasks.stages import dependants, is_done
from tokenloom.tasks.train.prepare import check_same_tokenizer


def preflight(
    recipe: Recipe, stages: Sequence[str], restart: str | None = None, shards: Sequence[int] = ()
) -> list[str]:
    """Check the recipe against its data, its store and this machine. Returns the stages that have work to do."""
    for stage in [*stages, *([restart] if restart else [])]:
        if stage not in recipe.stages:
            raise RecipeError(f"The recipe has no stage `{stage}`. Add it, or name one of {', '.join(recipe.stages)}.")
    _check_shards(recipe, shards)
    store, anew = Store(recipe.store), dependants(recipe, restart) if restart else []
    with store.explained("read"):
        for stage in recipe.stages[: recipe.stages.index(stages[-1]) + 1]:
            if stage not in anew:
                # Data is looked at only for the stages asked for: a GPU machine may lack the mixture's sources.
                check_binding(recipe, stage, inputs=stage in stages)
        pending = [stage for stage in stages if stage in anew or shards or not is_done(recipe, stage)]
        for stage in pending:
            if stage == "mixture":
                _check_mixture(recipe, frozen=stage not in anew and mixture_folder(recipe).file_lists() is not None)
            else:
                _check_training(recipe, stage, pending, stage in anew)
    if pending:
        store.check_writable()
    return pending


def _check_shards(recipe: Recipe, shards: Sequence[int]) -> None:
    if mixture := recipe.mixture:
        count = shard_count(mixture.quotas, mixture.seq_len, mixture.shard_rows)
        if strays := [number for number in shards if not 0 <= number < count]:
            raise RecipeError(f"There is no shard {strays[0]}. Give --shard a number from 0 to {count - 1}.")


def _check_mixture(recipe: Recipe, frozen: bool) -> None:
    assert recipe.mixture
    if frozen:
        return
    if recipe.mixture.tokenizer.load:
        load_tokenizer(recipe.mixture.tokenizer.load)
    for name, source in recipe.mixture.sources.items():
        with _blaming(f"mixture.sources.{name}"):
            if next(iter(DatasetFactory.create_dataset(source)), None) is None:
                raise DataError("its files hold no record. Name other files.")


def _check_training(recipe: Recipe, stage: str, pending: Sequence[str], anew: bool) -> None:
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
        if stage == "pretrain" and "mixture" not in pending:
            check_same_tokenizer(recipe)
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
    with _blaming(stage):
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
    if block.max_new_tokens >= (context := _context(recipe, "rl", pending)):
        raise RecipeError(
            f"rl.max_new_tokens is {block.max_new_tokens:,}, which leaves no room for a prompt in the model's context "
            f"of {context:,} tokens. Lower it."
        )
    if block.sandbox.isolation == "kernel":
        check_isolation()


def _context(recipe: Recipe, stage: str, pending: Sequence[str]) -> int:
    """The context of the model that the stage will start from."""
    start, folder = recipe.start_of(stage), start_folder(recipe, stage)
    if start and folder:
        return (
            _context(recipe, start[1], pending) if _will_be_made(recipe, start, pending) else read_shape(folder).context
        )
    assert recipe.mixture
    return recipe.mixture.seq_len


@contextmanager
def _blaming(key: str) -> Iterator[None]:
    try:
        yield
    except RecipeError as error:
        raise type(error)(f"{key}: {error}") from None
