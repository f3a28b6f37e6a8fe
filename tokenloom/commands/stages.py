"""The commands that run stages."""

from functools import partial
from typing import Annotated

import typer

from tokenloom.commands.shared import Overrides, RecipeName, stage_named, work

app = typer.Typer()
command = partial(app.command, rich_help_panel="Train")


@command()
def run(
    recipe: RecipeName,
    overrides: Overrides = None,
    restart: Annotated[str | None, typer.Option(metavar="STAGE", help="Set it and its dependants aside first.")] = None,
) -> None:
    """Run every stage of the recipe. Finished work is skipped, and unfinished work resumes."""
    work(recipe, overrides, None, restart and stage_named(restart))


@command()
def materialize(
    recipe: RecipeName,
    overrides: Overrides = None,
    workers: Annotated[int | None, typer.Option(min=1, help="Worker processes.")] = None,
    shard: Annotated[list[int] | None, typer.Option(metavar="N", help="Rebuild only this shard.")] = None,
    relist: Annotated[list[str] | None, typer.Option(metavar="SOURCE", help="List its files anew first.")] = None,
) -> None:
    """Build the mixture's shards."""
    work(
        recipe,
        [*(overrides or ()), *([f"mixture.workers={workers}"] if workers else [])],
        "mixture",
        shards=shard,
        relisted=relist,
    )


@command()
def pretrain(recipe: RecipeName, overrides: Overrides = None) -> None:
    """Pretrain on the mixture."""
    work(recipe, overrides, "pretrain")


@command()
def sft(recipe: RecipeName, overrides: Overrides = None) -> None:
    """Fine-tune on conversations."""
    work(recipe, overrides, "sft")


@command()
def rl(recipe: RecipeName, overrides: Overrides = None) -> None:
    """Train on programming problems, rewarded by their tests or by your own function."""
    work(recipe, overrides, "rl")


@command()
def vlm(recipe: RecipeName, overrides: Overrides = None) -> None:
    """Add a vision encoder, and align its projector on images with captions."""
    work(recipe, overrides, "vlm")


@command()
def vlm_sft(recipe: RecipeName, overrides: Overrides = None) -> None:
    """Fine-tune on conversations with images."""
    work(recipe, overrides, "vlm_sft")


@command()
def evaluate(recipe: RecipeName, overrides: Overrides = None) -> None:
    """Score the recipe's models on HumanEval, MBPP and held-out text, and write their cards."""
    work(recipe, [*(overrides or ()), "evaluate={}"], "evaluate")  # so a recipe without the block gets its defaults
