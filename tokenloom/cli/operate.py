"""The commands that schedule, deploy, show, repair and tidy runs."""

import signal
import sys
from contextlib import suppress
from functools import partial
from typing import Annotated

import typer

from tokenloom.cli.arguments import Overrides, RecipeName, Restart, load, load_existing, stage_named
from tokenloom.tasks.common.text import counted, size_text
from tokenloom.tasks.stages.registry import stage_of

app = typer.Typer()
command = partial(app.command, rich_help_panel="Operate")

Cron = Annotated[str | None, typer.Option(metavar="'M H D M W'", help="Start a run on this cron schedule.")]
Timezone = Annotated[str, typer.Option(metavar="ZONE", help="Read the schedule and a name's date in this zone.")]
Notify = Annotated[str | None, typer.Option(metavar="TYPE/NAME", help="Report failed runs through this Prefect block.")]
Image = Annotated[str | None, typer.Option(metavar="IMAGE", help="Run the pool's jobs in this container image.")]
Variables = Annotated[list[str] | None, typer.Option(metavar="KEY=VALUE", help="Set a job variable of the pool.")]
Port = Annotated[int, typer.Option(min=1, max=65535, help="If no Prefect server is named, start one at this port.")]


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
    cpu_pool: Annotated[str, typer.Option(metavar="POOL", help="Build the mixture in this pool.")] = "tokenloom-cpu",
    gpu_pool: Annotated[str, typer.Option(metavar="POOL", help="Run models in this pool.")] = "tokenloom-gpu",
    cpu_image: Image = None,
    gpu_image: Image = None,
    gpus: Annotated[int | None, typer.Option(min=1, metavar="N", help="Give each GPU job this many GPUs.")] = None,
    secret: Annotated[str | None, typer.Option(metavar="NAME", help="Give jobs this Kubernetes secret.")] = None,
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
    deployment: Annotated[str | None, typer.Option(metavar="NAME", help="Use this one, not the recipe's.")] = None,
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
    from prefect.settings import get_current_settings

    from tokenloom.flows.runtime.server import long_lived_api

    if (settings := get_current_settings()).api.url:
        print(f"Runs go to the Prefect server at {settings.api.url}. Its UI is at {settings.ui_url}.")
        return
    with suppress(KeyboardInterrupt), long_lived_api(port):
        print(f"The Prefect UI is at http://127.0.0.1:{port}. Stop it with Ctrl-C.", flush=True)
        signal.pause()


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
