"""The commands that sample from a model or grade samples."""

import json
import statistics
import sys
from collections import Counter
from dataclasses import asdict
from functools import partial
from typing import Annotated, Literal

import typer

from tokenloom.cli.arguments import AsJson, Overrides, RecipeName, load, load_existing, stage_named
from tokenloom.errors import RecipeError
from tokenloom.tasks.common.text import columns, counted, printable
from tokenloom.tasks.stages.registry import stage_of

app = typer.Typer()
command = partial(app.command, rich_help_panel="Use a model")


@command()
def generate(
    recipe: RecipeName,
    prompt: Annotated[str, typer.Argument(help="A request after SFT. Before SFT, a text to continue.")],
    overrides: Overrides = None,
    stage: Annotated[str | None, typer.Option(help="Use this stage's model.")] = None,
    image: Annotated[list[str] | None, typer.Option(metavar="FILE", help="An image for a vision model.")] = None,
    suffix: Annotated[str | None, typer.Option(help="The code after the cursor. The middle is printed.")] = None,
    max_new_tokens: Annotated[int, typer.Option(min=1)] = 256,
    temperature: Annotated[float, typer.Option(min=0, help="0 takes the likeliest token.")] = 0.0,
    seed: int = 0,
) -> None:
    """Sample from the recipe's newest model."""
    from tokenloom.tasks.evaluate.generate import generate_text

    loaded, stage = load_existing(recipe, overrides)[0], stage and stage_named(stage)
    print(generate_text(loaded, prompt, stage, max_new_tokens, temperature, seed, image or (), suffix))


@command()
def probe(
    recipe: RecipeName,
    overrides: Overrides = None,
    problems: Annotated[int, typer.Option(min=1, metavar="N", help="The most problems to pose.")] = 64,
    as_json: AsJson = False,
) -> None:
    """Show how often the model that RL starts from solves its problems. Stores nothing."""
    from tokenloom.tasks.rl import grpo

    loaded = load(recipe, overrides)
    if not loaded.rl:
        raise RecipeError("The recipe has no `rl`, and so no problems to probe. Add that stage.")
    stage_of(loaded.filled(restarting=("rl",)), "rl").preflight(pending=())
    found = grpo.probe(loaded, problems)
    if as_json:
        print(json.dumps(asdict(found) | {"pass_rate": found.pass_rate._asdict(), "warnings": found.warnings}))
        return
    print(f"The starting model passes {found.pass_rate} of {counted(found.samples, 'samples')}, with a 95% interval.")
    print(f"Its mean reward is {found.reward:.3f}.\n")
    counts = {"never solved": found.never_solved, "always solved": found.always_solved, "rewards differ": found.mixed}
    for title, whole, parts in (("problems", found.problems, counts), ("samples", found.samples, found.reasons)):
        rows = [(printable(name), f"{count:,}", f"{count / whole:.0%}") for name, count in parts.items()]
        print(columns([(title, f"{whole:,}", ""), *rows]), end="\n\n")
    print("\n".join(found.warnings) or "These problems suit this model: RL learns from those whose rewards differ.")


@command()
def grade(
    problems: Annotated[str, typer.Argument(help="In a layout such as that of HumanEval, MBPP, APPS or GSM8K.")],
    samples: Annotated[str, typer.Argument(help="Lines with task_id and completion.")],
    share: Annotated[bool, typer.Option("--share", help="Also give the share of tests that pass.")] = False,
    cpu_seconds: Annotated[float | None, typer.Option(help="CPU time of one run. Else the reference sets it.")] = None,
    memory_mb: Annotated[int | None, typer.Option(min=64, max=2**30, help="Memory of a program, likewise.")] = None,
    workers: Annotated[int | None, typer.Option(min=1, max=4096, help="Samples graded at once.")] = None,
    isolation: Annotated[Literal["kernel", "none"], typer.Option(help="none runs code with your rights.")] = "kernel",
    package: Annotated[
        list[str] | None, typer.Option(metavar="NAME", help="A package that answers may import, besides NumPy.")
    ] = None,
    float_tolerance: Annotated[float, typer.Option(min=0, max=1, help="How far a printed float may be off.")] = 0.0,
    skip_bad_records: Annotated[bool, typer.Option("--skip-bad-records", help="Leave out bad problems.")] = False,
    fields: Annotated[str, typer.Option("--columns", help="As in a recipe: '{prompt: task, unused: [a]}'.")] = "{}",
) -> None:
    """Run samples against their problems' tests, and print a JSON line for each."""
    from tokenloom.configs.loader import parse_setting
    from tokenloom.configs.rl import RewardBlock, SandboxBlock
    from tokenloom.tasks.rewards import grade as grading
    from tokenloom.tasks.sandbox.judge import PASSED

    if cpu_seconds is not None and not 0 < cpu_seconds <= 86_400:
        raise RecipeError(f"--cpu-seconds is {cpu_seconds:g}. Give a number above 0 and up to 86400.")
    if strays := [name for name in package or () if not name.isidentifier()]:
        raise RecipeError(f"--package is {strays[0]!r}. Give the name that `import` takes, such as sympy.")
    packages = [*SandboxBlock().packages, *(package or ())]
    sandbox = SandboxBlock(
        isolation=isolation, cpu_seconds=cpu_seconds, memory_mb=memory_mb, packages=packages, workers=workers
    )
    block = RewardBlock(tests="share" if share else "all")
    settings = {"float_tolerance": float_tolerance, "skip_bad_records": skip_bad_records}
    settings |= parse_setting(f"columns={fields}")
    rewards = []
    for sample, reward in grading.grade(problems, samples, block, sandbox, **settings):
        line = {"task_id": sample.task_id, "passed": reward.reason == PASSED, "reason": reward.reason}
        print(json.dumps(line | {"share": reward.value} if share else line), flush=True)
        rewards.append(reward)
    reasons = Counter(reward.reason for reward in rewards)
    passed = reasons.pop(PASSED, 0)
    total = f"{passed:,} of {len(rewards):,} passed ({passed / len(rewards):.1%})."
    if share:
        total += f" Mean share of tests: {statistics.fmean(reward.value for reward in rewards):.3f}."
    if reasons:
        total += f" Failed: {', '.join(f'{reason} {count:,}' for reason, count in reasons.most_common())}."
    print(total, file=sys.stderr)
