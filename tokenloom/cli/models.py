"""The commands that sample from a model, grade samples, or export in another tool's format."""

import json
import shlex
import statistics
import sys
from collections import Counter
from dataclasses import asdict
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import typer

from tokenloom.cli.arguments import AsJson, Overrides, RecipeName, load, load_existing, stage_named
from tokenloom.errors import RecipeError
from tokenloom.tasks.common.text import columns, counted, printable, size_text
from tokenloom.tasks.stages.registry import stage_of

if TYPE_CHECKING:
    from tokenloom.configs.schema import Recipe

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


@command()
def export(
    recipe: RecipeName,
    overrides: Overrides = None,
    gguf: Annotated[str | None, typer.Option(metavar="FILE", help="Write the newest model for llama.cpp.")] = None,
    stage: Annotated[str | None, typer.Option(help="Write this stage's model, or `loaded` for model.load.")] = None,
    megatron: Annotated[str | None, typer.Option(metavar="FOLDER", help="Write each source as .bin and .idx.")] = None,
) -> None:
    """Write the newest model as GGUF, or the mixture's sources for Megatron."""
    if gguf is None and (megatron is None or stage):
        raise RecipeError("Give --gguf FILE for a model, or --megatron FOLDER without --stage for the mixture.")
    loaded, _ = load_existing(recipe, overrides)
    if gguf is not None:
        _export_model(loaded, stage and stage_named(stage), gguf)
    if megatron is not None:
        _export_mixture(loaded, megatron)


def _local_path(option: str, given: str) -> Path:
    if not given or "://" in given:
        raise RecipeError(f"{option} is {given!r}. Give a path on this machine.")
    return Path(given).expanduser().absolute()


def _export_model(recipe: "Recipe", stage: str | None, file: str) -> None:
    from tokenloom.configs.schema import VISION_STAGES
    from tokenloom.storage.runs import train_folder
    from tokenloom.tasks.model.sources import Pretrained
    from tokenloom.tasks.train.start import Start, finished_stage
    from tokenloom.tasks.train.tokenizer_files import start_prompter

    if not find_spec("gguf"):
        raise RecipeError("--gguf needs the package `gguf`. Install Tokenloom with its extra `gguf`.")
    path = _local_path("--gguf", file)
    source: Start
    if recipe.model.load and (stage == "loaded" or not (stage or recipe.model_stages)):
        stage, source = "loaded", Pretrained(recipe.model.load, recipe.model.revision)
    elif (stage := finished_stage(recipe, stage)) in VISION_STAGES:
        raise RecipeError(f"The {stage} model has a vision encoder, which --gguf cannot write. Export a text model.")
    else:
        source = train_folder(recipe, stage)
    from tokenloom.tasks.export.gguf import export_gguf, modelfile_of

    prompter = start_prompter(source)
    for warning in export_gguf(source, prompter, f"{recipe.name}-{stage}", path):
        print(f"Warning: {warning}", file=sys.stderr)
    print(f"Wrote the {stage} model to {path}, of {size_text(path.stat().st_size)}. To serve it:")
    print(f"  llama-server -m {shlex.quote(str(path))}{' --spm-infill' * prompter.vocabulary.suffix_first}")
    print(f"  ollama create {recipe.name} -f {shlex.quote(str(modelfile_of(path)))}")


def _export_mixture(recipe: "Recipe", folder: str) -> None:
    from tokenloom.storage.mixtures import mixture_folder
    from tokenloom.tasks.export.megatron import export_megatron
    from tokenloom.tasks.stages.registry import required_stage

    required_stage(recipe, "mixture")
    tokens = export_megatron(mixture_folder(recipe), path := _local_path("--megatron", folder))
    total = sum(tokens.values())
    blend = [word for prefix, count in tokens.items() for word in (f"{count / total:g}", str(prefix))]
    print(f"Wrote {total:,} tokens and their tokenizer to {folder}. To blend them as the mixture does, give Megatron:")
    print(f"  --data-path {shlex.join(blend)}")
    print(f"  --tokenizer-type HuggingFaceTokenizer --tokenizer-model {shlex.quote(str(path))}")
