"""The commands that run stages, and the summary that ends a run. Each stage in the registry gets a command."""

import signal
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Annotated

import typer

from tokenloom.cli.arguments import Overrides, RecipeName, Restart, as_of_now, as_typed, load, program, stage_named
from tokenloom.errors import Remedy, ShardsFailed, TokenloomError
from tokenloom.tasks.stages.registry import REGISTRY, Entry, stage_of

app = typer.Typer()
command = partial(app.command, rich_help_panel="Train")

_SHARDS_NAMED = 50


@command()
def run(recipe: RecipeName, overrides: Overrides = None, restart: Restart = None) -> None:
    """Run every stage of the recipe. Finished work is skipped, and unfinished work resumes."""
    _run(recipe, overrides, None, restart and stage_named(restart))


@command(help=REGISTRY["mixture"].help)
def materialize(
    recipe: RecipeName,
    overrides: Overrides = None,
    workers: Annotated[int | None, typer.Option(min=1, help="Use this many worker processes.")] = None,
    shard: Annotated[list[int] | None, typer.Option(metavar="N", help="Rebuild only this shard.")] = None,
    relist: Annotated[list[str] | None, typer.Option(metavar="SOURCE", help="List this source's files anew.")] = None,
) -> None:
    if workers:
        overrides = [*(overrides or ()), f"mixture.workers={workers}"]
    if relist:
        from tokenloom.tasks.stages.mixture import MixtureStage

        MixtureStage(load(recipe, overrides)).relist(relist)
    _run(recipe, overrides, "mixture", shards=shard or ())


def _add_command(stage: str, entry: Entry) -> None:
    @command(entry.command, help=entry.help)
    def run_stage(recipe: RecipeName, overrides: Overrides = None) -> None:
        defaults = f"{stage}={{}}"
        if entry.block_is_optional and defaults not in (overrides or ())[-1:]:
            overrides = [*(overrides or ()), defaults]
        _run(recipe, overrides, stage)


for _stage, _entry in REGISTRY.items():
    if _entry.command != materialize.__name__:  # which has options of its own
        _add_command(_stage, _entry)


def _run(
    recipe: str, overrides: list[str] | None, stage: str | None, restart: str | None = None, shards: Sequence[int] = ()
) -> None:
    arguments = as_typed(recipe, overrides)

    def again(stage: str | None = stage, shards: Sequence[int] = shards) -> str:
        named = "".join(f" --shard {number}" for number in shards)
        return f"{program()} {REGISTRY[stage].command if stage else 'run'} {arguments}{named}"

    try:
        with _explaining_stops(again):
            from tokenloom import pipeline
            from tokenloom.tasks.reports.summary import summary_lines
            from tokenloom.tasks.stages.latest import settings_naming
            from tokenloom.tasks.stages.resolve import resolve

            loaded = as_of_now(undated := load(recipe, overrides, undated=True))
            arguments = as_typed(recipe, [*(overrides or ()), *settings_naming(loaded, undated)])
            worked = pipeline.run(loaded, stage, restart, shards)
            loaded = resolve(loaded)  # after a restart, the store has other values
    except ShardsFailed as error:
        failed = error.shards
        rebuild = again("mixture", failed if len(failed) <= _SHARDS_NAMED else ())  # without flags, all that is missing
        raise TokenloomError(f"{error}\nThe other shards are kept. Rebuild these with: {rebuild}") from None
    except TokenloomError as error:  # a task knows which command would help, but not how the recipe was given
        error.cause, error.remedy = error.in_command_terms(arguments), Remedy()
        raise
    stages = [stage_of(loaded, name) for name in ([stage] if stage else loaded.stages)]
    if any(each.found_nothing_new() for each in stages):
        return
    if not worked:
        print("Nothing to do: the store already has all of it.")
    print(*summary_lines(stages, program(), arguments), f"Prefect UI:  {program()} ui", sep="\n")
    for notice in (notice for each in stages for notice in each.notices()):
        print(f"\nWarning: {notice.in_command_terms(arguments)}")


@contextmanager
def _explaining_stops(again: Callable[[], str]) -> Iterator[None]:
    """Says how to go on after Ctrl-C or SIGTERM. Prefect sends the latter again once it has ended its flows."""

    def explain() -> None:
        print(f"\nStopped. Finished work is kept. Continue with: {again()}", file=sys.stderr, flush=True)

    def terminate(*_: object) -> None:
        explain()
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        signal.raise_signal(signal.SIGTERM)

    before = signal.signal(signal.SIGTERM, terminate)
    if signal.getsignal(signal.SIGHUP) == signal.SIG_DFL:  # a terminal that closes stops it in the same way
        signal.signal(signal.SIGHUP, lambda *_: signal.raise_signal(signal.SIGTERM))
    try:
        yield
    except KeyboardInterrupt:
        explain()
        raise
    finally:
        signal.signal(signal.SIGTERM, before)
