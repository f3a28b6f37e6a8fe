"""The commands that look at a recipe, its data and its store, and change nothing."""

import itertools
import json
import re
import sys
from collections.abc import Mapping
from dataclasses import asdict
from functools import partial
from typing import TYPE_CHECKING, Annotated

import typer

from tokenloom.cli.arguments import AsJson, Overrides, RecipeName, as_typed, load, load_existing, program, stage_named
from tokenloom.cli.compute import DEFAULT_GPU, assumed_gpu, assumed_memory, compute_lines, memory_lines
from tokenloom.errors import DamagedError, RecipeError
from tokenloom.tasks.common.text import columns, printable
from tokenloom.tasks.stages.registry import required_stage, stage_of, stages_of

if TYPE_CHECKING:
    from tokenloom.storage.runs import Tally

app = typer.Typer()
command = partial(app.command, rich_help_panel="Look")

_SHARDS_SHOWN = 20
_IMAGE_TOKENS = re.compile(r"(<\|image\|>){2,}")


@command()
def plan(
    recipe: RecipeName,
    overrides: Overrides = None,
    gpu: Annotated[
        str | None, typer.Option(metavar="NAME", help=f"The GPU to assume. {DEFAULT_GPU} unless given.")
    ] = None,
    gpu_tflops: Annotated[float | None, typer.Option(metavar="PEAK", help="Its dense bf16 peak, in TFLOP/s.")] = None,
    mfu: Annotated[str, typer.Option(metavar="SHARE", help="The share of that peak to assume, as 0.4 or 40%.")] = "40%",
    gpu_memory: Annotated[
        float | None, typer.Option(metavar="GIB", help="Its memory. The default is the named GPU's.")
    ] = None,
) -> None:
    """Show quotas, shards, storage, and each stage's steps, FLOPs, GPU hours and memory. Downloads nothing."""
    from tokenloom.configs.loader import load_recipe
    from tokenloom.tasks.stages.sizes import as_far_as_known

    assumed, loaded = assumed_gpu(gpu, gpu_tflops, mfu), as_far_as_known(load_recipe(recipe, overrides or ()))
    memory = assumed_memory(assumed, gpu_memory)
    print(f"{loaded.name}: {', '.join(loaded.stages)}, stored in {loaded.store}")
    for stage in stages_of(loaded):
        print("", *stage.plan(), sep="\n")
    if workloads := [each for stage in stages_of(loaded) if (each := stage.workload())]:
        print("", *compute_lines(workloads, assumed), sep="\n")
    if loaded.model_stages or loaded.scored_models:
        print("", *memory_lines(stages_of(loaded), memory), sep="\n")


@command()
def status(recipe: RecipeName, overrides: Overrides = None, as_json: AsJson = False) -> None:
    """Show what is done, missing or failed, and the command that continues it."""
    from tokenloom.storage.store import Store

    loaded, overrides = load_existing(recipe, overrides)
    with Store(loaded.store).explain_errors("read"):
        stages = [stage.status() for stage in stages_of(loaded)]
        notices = [str(each) for stage in stages_of(loaded) for each in stage.notices(as_typed(recipe, overrides))]
    go_on = None if all(each.state == "done" for each in stages) else f"{program()} run {as_typed(recipe, overrides)}"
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
            more = " and more" if len(each.missing_shards) > _SHARDS_SHOWN else ""
            print(f"\nMissing shards: {', '.join(map(str, each.missing_shards[:_SHARDS_SHOWN]))}{more}")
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
    from tokenloom.tasks.stages import checks

    loaded, overrides = load_existing(recipe, overrides)
    with Store(loaded.store).explain_errors("read"):
        checked, damage = checks.verify(loaded, as_typed(recipe, overrides))
    if not checked:
        raise RecipeError(f"{loaded.store} holds nothing of {loaded.name} to verify. Run it first, or correct `store`.")
    if damage:
        raise DamagedError("\n  ".join([f"{len(damage):,} of {checked:,} objects are damaged.", *damage]))
    if loaded.mixture:
        print("", *stage_of(loaded, "mixture").summary(), sep="\n")
    print(f"All {checked:,} objects are sound.")


@command()
def preview(
    recipe: RecipeName,
    stage: Annotated[str, typer.Argument(help="mixture, pretrain, sft, rl, vlm or vlm_sft.")],
    overrides: Overrides = None,
    limit: Annotated[int, typer.Option(min=1, metavar="N", help="How many examples.")] = 4,
    summary: Annotated[bool | None, typer.Option(help="Read and sum up the whole set. On, unless with --json.")] = None,
    as_json: AsJson = False,
) -> None:
    """Show a stage's first examples as the model gets them, with the supervised text marked, and sum up its set."""
    chosen = required_stage(load(recipe, overrides), stage_named(stage))
    found = chosen.preview()
    for warning in chosen.file_warnings():
        print(f"Warning: {warning}", file=sys.stderr)
    for example in itertools.islice(found.examples, limit):
        if as_json:
            whole = "".join(text for text, _ in example.stretches)
            print(json.dumps({"text": whole, "supervised": [text for text, trained in example.stretches if trained]}))
            continue
        marked = "".join(f"⟦{text}⟧" if trained else text for text, trained in example.stretches)
        if found.has_images:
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
        _print_tallies(tallies)
    else:
        print("", *stage_of(chosen.recipe, "mixture").summary(), sep="\n")


def _print_tallies(tallies: Mapping[str, "Tally"]) -> None:
    """Prints a column for each set. A line that is zero in all of them is left out."""
    from tokenloom.tasks.stages.supervised import loss_lines

    counts = [_counts(tally) for tally in tallies.values()]
    labels = dict.fromkeys(label for column in counts for label in column)
    records, *others = [(label, *(f"{column.get(label, 0):,}" for column in counts)) for label in labels]
    header = [("", *tallies)] if any(tallies) else []
    table = columns([*header, records, *(row for row in others if set(row[1:]) != {"0"})])
    print("--- the whole set", table, *loss_lines(tallies), sep="\n")


def _counts(tally: "Tally") -> dict[str, int]:
    return {
        "records": tally.records,
        "dropped": sum(tally.dropped.values()),
        "held out": tally.held_out,
        "trained on": tally.training,
        "repeats in an epoch": tally.in_epoch - tally.training,
        "images": tally.images,
        "tokens": tally.tokens,
        "supervised tokens": tally.supervised,
        **{f"length, {name}": length for name, length in tally.lengths.items()},
    }
