"""The command line. Each command imports what it needs, so that `--help` and the reading commands start quickly."""

import re
import shlex
import sys
from typing import TYPE_CHECKING, Annotated, Literal

import typer

from tokenloom.configs.errors import RecipeError, ShardsFailed, TokenloomError

if TYPE_CHECKING:
    from tokenloom.configs.schema import Recipe

app = typer.Typer(
    help="Exact token mixtures, pretraining, SFT and RL for small code models, on Prefect.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)

_SHARDS_NAMED = 50

RecipeName = Annotated[
    str, typer.Argument(metavar="RECIPE", help="A YAML file, or quickstart, nanocoder or minicoder.")
]
Overrides = Annotated[list[str] | None, typer.Option("--set", metavar="KEY=VALUE", help="Override a dotted key.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]


def _load(recipe: str, overrides: list[str] | None) -> "Recipe":
    from tokenloom.configs.loader import load_recipe

    return load_recipe(recipe, overrides or ())


def _stage(typed: str) -> str:
    """A stage also goes by the name of its command."""
    return "mixture" if typed == "materialize" else typed.replace("-", "_")


def _arguments(recipe: str, overrides: list[str] | None) -> str:
    """The recipe as typed, for the commands that a report suggests."""
    return shlex.join([recipe, *(word for each in overrides or () for word in ("--set", each))])


def _work(
    recipe: str,
    overrides: list[str] | None,
    stage: str | None,
    restart: str | None = None,
    shards: list[int] | None = None,
    relisted: list[str] | None = None,
) -> None:
    from tokenloom import pipeline
    from tokenloom.reports.summary import print_summary
    from tokenloom.reports.text import program
    from tokenloom.tasks.relist import relist

    loaded, arguments = _load(recipe, overrides), _arguments(recipe, overrides)
    if relisted:
        relist(loaded, relisted)
    try:
        if not pipeline.run(loaded, stage, restart, shards or ()):
            print("Nothing to do: the store already has all of it.")
    except ShardsFailed as error:
        flags = " ".join(f"--shard {number}" for number in error.args[1])
        every = len(error.args[1]) > _SHARDS_NAMED  # without flags it builds what is missing
        command = f"{program()} materialize {arguments} {'' if every else flags}"
        raise TokenloomError(f"{error}\nThe other shards are kept. Rebuild these with: {command.strip()}") from None
    except TokenloomError as error:  # a task knows which command would help, but not how the recipe was given
        error.args = (re.sub(r"(`tokenloom \w+) RECIPE", lambda at: f"{at[1]} {arguments}", str(error)),)
        raise
    print_summary(loaded, [stage] if stage else loaded.stages, arguments)


@app.command()
def run(
    recipe: RecipeName,
    overrides: Overrides = None,
    restart: Annotated[str | None, typer.Option(metavar="STAGE", help="Set it and its dependants aside first.")] = None,
) -> None:
    """Run every stage of the recipe. Finished work is skipped, and unfinished work resumes."""
    _work(recipe, overrides, None, restart and _stage(restart))


@app.command()
def materialize(
    recipe: RecipeName,
    overrides: Overrides = None,
    workers: Annotated[int | None, typer.Option(min=1, help="Worker processes.")] = None,
    shard: Annotated[list[int] | None, typer.Option(metavar="N", help="Rebuild only this shard.")] = None,
    relist: Annotated[list[str] | None, typer.Option(metavar="SOURCE", help="List its files anew first.")] = None,
) -> None:
    """Build the mixture's shards."""
    _work(
        recipe,
        [*(overrides or ()), *([f"mixture.workers={workers}"] if workers else [])],
        "mixture",
        shards=shard,
        relisted=relist,
    )


@app.command()
def pretrain(recipe: RecipeName, overrides: Overrides = None) -> None:
    """Pretrain on the mixture."""
    _work(recipe, overrides, "pretrain")


@app.command()
def sft(recipe: RecipeName, overrides: Overrides = None) -> None:
    """Fine-tune on conversations."""
    _work(recipe, overrides, "sft")


@app.command()
def rl(recipe: RecipeName, overrides: Overrides = None) -> None:
    """Train on programming problems, rewarded by their tests or by your own function."""
    _work(recipe, overrides, "rl")


@app.command()
def vlm(recipe: RecipeName, overrides: Overrides = None) -> None:
    """Add a vision encoder, and align its projector on images with captions."""
    _work(recipe, overrides, "vlm")


@app.command()
def vlm_sft(recipe: RecipeName, overrides: Overrides = None) -> None:
    """Fine-tune on conversations with images."""
    _work(recipe, overrides, "vlm_sft")


@app.command()
def datasets(as_json: AsJson = False) -> None:
    """List the pairs of mode and backend that can be read."""
    from tokenloom.reports.datasets import print_pairs

    print_pairs(as_json)


@app.command()
def plan(recipe: RecipeName, overrides: Overrides = None) -> None:
    """Show quotas, rows, shards, steps, parameters and storage. Reads no data."""
    from tokenloom.reports.plan import print_plan

    print_plan(_load(recipe, overrides))


@app.command()
def status(
    recipe: RecipeName,
    overrides: Overrides = None,
    as_json: AsJson = False,
) -> None:
    """Show what is done, missing or failed, and the command that continues it."""
    from tokenloom.reports.status import print_status

    print_status(_load(recipe, overrides), _arguments(recipe, overrides), as_json)


@app.command()
def verify(recipe: RecipeName, overrides: Overrides = None) -> None:
    """Recount and rehash what is stored, and name each damaged object."""
    from tokenloom.reports.status import print_verification

    print_verification(_load(recipe, overrides), _arguments(recipe, overrides))


@app.command()
def trace(
    recipe: RecipeName,
    overrides: Overrides = None,
    step: Annotated[int | None, typer.Option(min=0, metavar="N", help="A pretraining step, from 0.")] = None,
    row: Annotated[int | None, typer.Option(min=0, metavar="N", help="A row of the mixture, from 0.")] = None,
    document: Annotated[str | None, typer.Option(metavar="NAME", help="A repository, URL or id.")] = None,
    batch: Annotated[int | None, typer.Option(min=0, metavar="N", help="An RL batch, from 0.")] = None,
    as_json: AsJson = False,
) -> None:
    """Show the documents behind a step or a row, the rows that hold a document, or the samples behind an update."""
    from tokenloom.reports.trace import print_document, print_rows

    match step, row, document, batch:
        case (int(number), None, None, None) | (None, int(number), None, None):
            print_rows(_load(recipe, overrides), number, step is not None, as_json)
        case None, None, str(name), None:
            print_document(_load(recipe, overrides), name, as_json)
        case None, None, None, int(number):
            from tokenloom.reports.rl import print_batch

            print_batch(_load(recipe, overrides), number, as_json)
        case _:
            raise RecipeError("Give exactly one of --step N, --row N, --document NAME and --batch N.")


@app.command()
def probe(
    recipe: RecipeName,
    overrides: Overrides = None,
    problems: Annotated[int, typer.Option(min=1, metavar="N", help="The most problems to pose.")] = 64,
    as_json: AsJson = False,
) -> None:
    """Show how often the model that RL starts from solves its problems. Stores nothing."""
    from tokenloom.reports.rl import print_probe

    print_probe(_load(recipe, overrides), problems, as_json)


@app.command()
def preview(
    recipe: RecipeName,
    stage: Annotated[str, typer.Argument(help="mixture, pretrain, sft, rl, vlm or vlm_sft.")],
    overrides: Overrides = None,
    limit: Annotated[int, typer.Option(min=1, metavar="N", help="How many examples.")] = 4,
    summary: Annotated[bool | None, typer.Option(help="Read and sum up the whole set. On, unless with --json.")] = None,
    as_json: AsJson = False,
) -> None:
    """Show a stage's first examples as the model gets them, with the supervised text marked, and sum up its set."""
    from tokenloom.reports.preview import print_preview

    print_preview(_load(recipe, overrides), _stage(stage), limit, as_json, not as_json if summary is None else summary)


@app.command()
def clean(
    recipe: RecipeName,
    overrides: Overrides = None,
    yes: Annotated[bool, typer.Option("--yes", help="Do not ask.")] = False,
) -> None:
    """Free the tokenized pieces in the recipe's store, after saying what that costs."""
    from tokenloom.reports.clean import print_cost
    from tokenloom.storage.store import Store
    from tokenloom.tasks import clean as cleaning

    store = Store(_load(recipe, overrides).store)
    with store.explained("read"):
        planned = cleaning.plan_cleaning(store)
    print_cost(store, planned)
    if planned.pieces and (yes or (sys.stdin.isatty() and typer.confirm("Free them?"))):
        cleaning.clean(store, planned)
        print("Freed.")
    elif planned.pieces:
        print("Nothing was deleted. Add --yes to free them.")


@app.command()
def generate(
    recipe: RecipeName,
    prompt: Annotated[str, typer.Argument(help="A request after SFT. Before SFT, a text to continue.")],
    overrides: Overrides = None,
    stage: Annotated[str | None, typer.Option(help="Use this stage's model.")] = None,
    image: Annotated[list[str] | None, typer.Option(metavar="FILE", help="An image for a vision model.")] = None,
    max_new_tokens: Annotated[int, typer.Option(min=1)] = 256,
    temperature: Annotated[float, typer.Option(min=0, help="0 takes the likeliest token.")] = 0.0,
    seed: int = 0,
) -> None:
    """Sample from the recipe's newest model."""
    from tokenloom.tasks.generate import generate_text

    loaded, stage = _load(recipe, overrides), stage and _stage(stage)
    print(generate_text(loaded, prompt, stage, max_new_tokens, temperature, seed, image or ()))


@app.command()
def grade(
    problems: Annotated[str, typer.Argument(help="In the layout of HumanEval, MBPP, APPS or GSM8K.")],
    samples: Annotated[str, typer.Argument(help="Lines with task_id and completion.")],
    share: Annotated[bool, typer.Option("--share", help="Also give the share of tests that pass.")] = False,
    cpu_seconds: Annotated[float, typer.Option(help="CPU time of one run of a program.")] = 3.0,
    memory_mb: Annotated[int, typer.Option(min=64, max=2**30, help="Memory of a program.")] = 512,
    workers: Annotated[int | None, typer.Option(min=1, max=4096, help="Samples graded at once.")] = None,
    isolation: Annotated[Literal["kernel", "none"], typer.Option(help="none runs code with your rights.")] = "kernel",
) -> None:
    """Run samples against their problems' tests, and print a JSON line for each."""
    from tokenloom.configs.rewards import RewardBlock, SandboxBlock
    from tokenloom.reports.grades import print_grades
    from tokenloom.tasks import grade as grading

    if not 0 < cpu_seconds <= 86_400:
        raise RecipeError(f"--cpu-seconds is {cpu_seconds:g}. Give a number above 0 and up to 86400.")
    sandbox = SandboxBlock(isolation=isolation, cpu_seconds=cpu_seconds, memory_mb=memory_mb, workers=workers)
    print_grades(grading.grade(problems, samples, RewardBlock(tests="share" if share else "all"), sandbox), share)


@app.command()
def ui(port: Annotated[int, typer.Option(min=1, max=65535)] = 4200) -> None:
    """Open the Prefect UI on the history of past runs."""
    from tokenloom.server import show_ui

    show_ui(port)


def main() -> None:
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    try:
        app()
    except TokenloomError as error:
        print(f"Error: {error}", file=sys.stderr)
        sys.exit(error.exit_status)
    except OSError as error:
        print(f"Error: {error}. Finished work is kept: mend that and run the command again.", file=sys.stderr)
        sys.exit(1)
