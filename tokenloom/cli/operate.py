"""The commands that schedule, deploy, show, repair and tidy runs."""

import sys
from functools import partial
from typing import Annotated

import typer

from tokenloom.cli.arguments import Overrides, RecipeName, Restart, load, load_existing, stage_named
from tokenloom.tasks.common.text import counted, size_text
from tokenloom.tasks.stages.registry import stage_of

app = typer.Typer()
command = partial(app.command, rich_help_panel="Operate")

Cron = Annotated[str | None, typer.Option(metavar="'M H D M W'", help="When to start a run.")]
Timezone = Annotated[str, typer.Option(metavar="ZONE", help="Of the schedule, and of the date in a name.")]
Notify = Annotated[str | None, typer.Option(metavar="TYPE/NAME", help="A Prefect block to tell of a failed run.")]
Image = Annotated[str | None, typer.Option(metavar="IMAGE", help="For a Docker or Kubernetes pool.")]
Variables = Annotated[list[str] | None, typer.Option(metavar="KEY=VALUE", help="A job variable of the pool.")]
Port = Annotated[int, typer.Option(min=1, max=65535, help="Of the server that starts if none is named.")]


@command()
def serve(
    recipe: RecipeName,
    overrides: Overrides = None,
    cron: Cron = None,
    timezone: Timezone = "UTC",
    notify: Notify = None,
    port: Port = 4200,
) -> None:
    """Run the recipe's flows as deployments on this machine, on a schedule or from the UI."""
    from tokenloom.flows import deployments

    deployments.serve(load(recipe, overrides, undated=True), deployments.Timing(cron, timezone), notify, port)


@command()
def deploy(
    recipe: RecipeName,
    overrides: Overrides = None,
    cpu_pool: Annotated[str, typer.Option(metavar="POOL", help="For the run and the mixture.")] = "tokenloom-cpu",
    gpu_pool: Annotated[str, typer.Option(metavar="POOL", help="For the model's stages.")] = "tokenloom-gpu",
    cpu_image: Image = None,
    gpu_image: Image = None,
    gpus: Annotated[int | None, typer.Option(min=1, metavar="N", help="For each container of the GPU pool.")] = None,
    secret: Annotated[str | None, typer.Option(metavar="NAME", help="A Kubernetes secret of variables.")] = None,
    cpu_variable: Variables = None,
    gpu_variable: Variables = None,
    cron: Cron = None,
    timezone: Timezone = "UTC",
    notify: Notify = None,
) -> None:
    """Put the recipe's flows on work pools."""
    from tokenloom.flows import deployments
    from tokenloom.flows.runtime.containers import Jobs

    cpu = Jobs("cpu", cpu_pool, cpu_image, None, secret, cpu_variable or ())
    gpu = Jobs("gpu", gpu_pool, gpu_image, gpus, secret, gpu_variable or ())
    deployments.deploy(load(recipe, overrides, undated=True), deployments.Timing(cron, timezone), notify, cpu, gpu)


@command()
def start(
    recipe: RecipeName,
    overrides: Overrides = None,
    deployment: Annotated[str | None, typer.Option(metavar="NAME", help="The default is the recipe's name.")] = None,
    restart: Restart = None,
) -> None:
    """Start a run on the recipe's deployment, and follow it to its summary."""
    from tokenloom.flows import deployments

    deployments.start(load(recipe, overrides, undated=True), deployment, restart and stage_named(restart))


@command()
def repair(
    recipe: RecipeName,
    overrides: Overrides = None,
    shard: Annotated[list[int] | None, typer.Option(metavar="N", help="Rebuild this shard, unchecked.")] = None,
) -> None:
    """Find the mixture's damaged and missing shards, and rebuild only those."""
    from tokenloom import pipeline
    from tokenloom.tasks.reports.summary import stage_summary

    loaded, _ = load_existing(recipe, overrides)
    pipeline.repair(loaded, shard or ())
    print("", *stage_summary(stage_of(loaded, "mixture")), sep="\n")


@command()
def ui(port: Port = 4200) -> None:
    """Open the Prefect UI on the history of past runs."""
    from tokenloom.flows.runtime.server import show_ui

    show_ui(port)


@command()
def clean(
    recipe: RecipeName,
    overrides: Overrides = None,
    yes: Annotated[bool, typer.Option("--yes", help="Do not ask.")] = False,
) -> None:
    """Free the tokenized pieces in the recipe's store, after saying what that costs."""
    from tokenloom.storage.store import Store
    from tokenloom.tasks.mixture import clean as cleaning

    store = Store(load(recipe, overrides).store)
    with store.explain_errors("read"):
        plan = cleaning.plan_cleaning(store)
    if plan.spared:
        print(f"This keeps {counted(plan.spared, 'pieces')}, for the unfinished mixtures {', '.join(plan.unfinished)}.")
    if not plan.pieces:
        print(f"{store.url} has no piece to free.")
        return
    tokens, files = sum(piece.tokens for piece in plan.pieces), len({piece.file for piece in plan.pieces})
    used = f", used by {', '.join(plan.finished)}" if plan.finished else ""
    print(
        f"This frees {size_text(plan.size)} in {store.url}: the tokens of "
        f"{counted(len(plan.pieces), 'pieces')}{used}.\n"
        "Shards, training, `verify` and `trace` do not need them.\n"
        f"The cost: to rebuild a shard or make another mixture, up to {tokens:,} tokens are tokenized again from "
        f"{counted(files, 'source files')}. If a file has changed or left the Hub by then, a damaged shard cannot "
        "be rebuilt."
    )
    if yes or (sys.stdin.isatty() and typer.confirm("Free them?")):
        cleaning.clean(store, plan)
        print("Freed.")
    else:
        print("Nothing was deleted. Add --yes to free them.")
