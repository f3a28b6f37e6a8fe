"""The commands that look at a recipe, its data and its store, and change nothing."""

import itertools
import json
import re
import sys
from dataclasses import asdict
from functools import partial
from typing import Annotated

import typer

from tokenloom.cli.arguments import AsJson, Overrides, RecipeName, as_typed, load, load_existing, program, stage_named
from tokenloom.errors import DamagedError, RecipeError
from tokenloom.tasks.common.text import columns, printable, some
from tokenloom.tasks.stages.registry import required_stage, stage_of, stages_of

app = typer.Typer()
command = partial(app.command, rich_help_panel="Look")

_IMAGE_TOKENS = re.compile(r"(<\|image\|>){2,}")


@command()
def plan(
    recipe: RecipeName,
    overrides: Overrides = None,
    gpu: Annotated[str | None, typer.Option(metavar="NAME", help="The GPU to assume. The default is H100.")] = None,
    gpu_tflops: Annotated[float | None, typer.Option(metavar="PEAK", help="Its dense bf16 peak, in TFLOP/s.")] = None,
    mfu: Annotated[str, typer.Option(metavar="SHARE", help="The share of that peak to assume, as 0.4 or 40%.")] = "40%",
    gpu_memory: Annotated[
        float | None, typer.Option(metavar="GIB", help="Its memory. The default is the named GPU's.")
    ] = None,
) -> None:
    """Show quotas, shards, storage, and each stage's steps, FLOPs, GPU hours and memory. Downloads nothing."""
    from tokenloom.configs.loader import load_recipe
    from tokenloom.tasks.reports.plan import Gpu, plan_lines

    assumed = Gpu.assumed(gpu, gpu_tflops, mfu, gpu_memory)
    print(*plan_lines(load_recipe(recipe, overrides or ()), assumed), sep="\n")


@command()
def status(recipe: RecipeName, overrides: Overrides = None, as_json: AsJson = False) -> None:
    """Show what is done, missing or failed, and the command that continues it."""
    from tokenloom.storage.store import Store

    loaded, overrides = load_existing(recipe, overrides)
    typed = as_typed(recipe, overrides)
    with Store(loaded.store).explain_errors("read"):
        stages = [stage.status() for stage in stages_of(loaded)]
        notices = [each.in_command_terms(typed) for stage in stages_of(loaded) for each in stage.notices()]
    go_on = None if all(each.state == "done" for each in stages) else f"{program()} run {typed}"
    if changed := [each.stage for each in stages if each.state == "changed"]:
        go_on = f"{go_on} --restart {changed[0]}"
    if as_json:
        by_stage = {each.stage: asdict(each) for each in stages}
        whole = {"name": loaded.name, "store": loaded.store, "stages": by_stage, "next": go_on}
        print(json.dumps(whole | ({"warnings": notices} if notices else {}), indent=2))
        return
    print(f"{loaded.name}, in {loaded.store}")
    print(columns([(each.stage, each.state, each.progress) for each in stages], left=3))
    for each in stages:
        if each.missing_shards and each.state in ("failed", "unfinished"):
            print(f"\nMissing shards: {some(each.missing_shards, 20)}")
        if each.problem:
            print(f"\n{each.stage}: {each.problem}")
    for notice in notices:
        print(f"\nWarning: {notice}")
    if go_on or not notices:
        verb = "Correct that, and only then continue" if any(each.needs_change for each in stages) else "Continue"
        print(f"\n{verb} with: {go_on}" if go_on else "\nEverything is done.")


@command()
def verify(recipe: RecipeName, overrides: Overrides = None) -> None:
    """Recount and rehash what is stored, and name each damaged object."""
    from tokenloom.storage.store import Store
    from tokenloom.tasks.reports.summary import stage_summary
    from tokenloom.tasks.stages.verify import verify as verify_stored

    loaded, overrides = load_existing(recipe, overrides)
    with Store(loaded.store).explain_errors("read"):
        checked, damage = verify_stored(loaded, as_typed(recipe, overrides))
    if not checked:
        raise RecipeError(f"{loaded.store} holds nothing of {loaded.name} to verify. Run it first, or correct `store`.")
    if damage:
        raise DamagedError("\n  ".join([f"{len(damage):,} of {checked:,} objects are damaged.", *damage]))
    if loaded.mixture:
        print("", *stage_summary(stage_of(loaded, "mixture")), sep="\n")
    print(f"All {checked:,} objects are sound.")


@command()
def preview(
    recipe: RecipeName,
    stage: Annotated[str, typer.Argument(help="mixture, pretrain, sample, sft, rl, vlm or vlm_sft.")],
    overrides: Overrides = None,
    limit: Annotated[int, typer.Option(min=1, metavar="N", help="How many examples.")] = 4,
    summary: Annotated[bool | None, typer.Option(help="Read and sum up the whole set. On, unless with --json.")] = None,
    as_json: AsJson = False,
) -> None:
    """Show a stage's first examples as the model gets them, with the supervised text marked, and sum up its set."""
    from tokenloom.tasks.reports.preview import preview_of, tally_table
    from tokenloom.tasks.reports.summary import dropped_lines, stage_summary

    chosen = required_stage(load(recipe, overrides), stage_named(stage))
    found = preview_of(chosen)
    for warning in chosen.file_warnings():
        print(f"Warning: {warning}", file=sys.stderr)
    for example in itertools.islice(found.examples, limit):
        if as_json:
            whole = "".join(text for text, _ in example.stretches)
            print(json.dumps({"text": whole, "supervised": [text for text, trained in example.stretches if trained]}))
            continue
        marked = "".join(f"⟦{text}⟧" if trained else text for text, trained in example.stretches)
        marked = _IMAGE_TOKENS.sub(lambda run: f"{run[1]}[{len(run[0]) // len(run[1])} times]", marked)
        print(f"--- {printable(example.label)} (⟦supervised⟧)")
        print(printable(marked, keep="\n\t"), end="\n\n", flush=True)
    if summary is None:
        summary = not as_json
    if not summary:
        return
    tallies = found.tallies()
    if as_json:
        print(json.dumps({"summary": [{"set": name, **asdict(tally)} for name, tally in tallies.items()]}))
    elif tallies:
        print("--- the whole set", tally_table(tallies), *dropped_lines(tallies), sep="\n")
    else:
        print("", *stage_summary(stage_of(chosen.recipe, "mixture")), sep="\n")


@command()
def audit(recipe: RecipeName, overrides: Overrides = None, as_json: AsJson = False) -> None:
    """Sample the sources: their tokens, downloads, languages and repositories, and what is held out or dropped."""
    from tokenloom.tasks.reports.mixture import audit_lines
    from tokenloom.tasks.stages.mixture import MixtureStage

    loaded = load(recipe, overrides)
    required_stage(loaded, "mixture")
    found = MixtureStage(loaded).audit()
    if as_json:
        print(json.dumps(asdict(found), indent=2))
        return
    for source in found.sources:
        print(*audit_lines(source), "", sep="\n")
    print(f"The sources and their shares allow about {found.largest_total:,} tokens in all.")
    for warning in (warning for source in found.sources for warning in source.profile.warnings):
        print(f"Warning: {warning}")
