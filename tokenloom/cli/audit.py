"""`tokenloom audit`: a sampled look at a mixture's sources, before anything is built."""

import json
import textwrap
from collections.abc import Iterator
from dataclasses import asdict
from typing import TYPE_CHECKING

import typer

from tokenloom.cli.arguments import AsJson, Overrides, RecipeName, load
from tokenloom.tasks.common.text import columns, printable, share_rows, size_text
from tokenloom.tasks.stages.registry import required_stage

if TYPE_CHECKING:
    from tokenloom.tasks.mixture.audit import SourceAudit

app = typer.Typer()

_LANGUAGES_SHOWN = 12


@app.command(rich_help_panel="Look")
def audit(recipe: RecipeName, overrides: Overrides = None, as_json: AsJson = False) -> None:
    """Sample the sources: their tokens, downloads, languages and repositories, and what is held out or dropped."""
    from tokenloom.tasks.stages.mixture import MixtureStage

    loaded = load(recipe, overrides)
    required_stage(loaded, "mixture")
    found = MixtureStage(loaded).audit()
    if as_json:
        print(json.dumps(asdict(found), indent=2))
        return
    for source in found.sources:
        print(*_lines(source), "", sep="\n")
    print(f"The sources and their shares allow about {found.largest_total:,} tokens in all.")
    for warning in (warning for source in found.sources for warning in source.profile.warnings):
        print(f"Warning: {warning}")


def _lines(source: "SourceAudit") -> Iterator[str]:
    from tokenloom.tasks.mixture.duplicates import DUPLICATE, NEAR_DUPLICATE
    from tokenloom.tasks.mixture.manifest import example_text, size_sentence

    profile = source.profile
    download = f"About {size_text(profile.needed_bytes)} to download." if source.is_remote else "Nothing to download."
    summary = f"{size_sentence(profile, source.quota)} {download}"
    if source.read_before:
        summary += f" Earlier runs trained on {source.read_before:,} of its tokens."
    share = source.held_out_tokens / max(1, source.held_out_tokens + profile.available)
    summary += f" A further {source.held_out_tokens:,} tokens ({share:.2%}) are held out."
    if not source.is_read_whole and source.skipped.keys() & {DUPLICATE, NEAR_DUPLICATE}:
        summary += " A sample shows few of a source's duplicates, so fewer tokens may be left."
    yield f"{source.name}, from {source.sampled_files:,} texts or files"
    yield textwrap.fill(summary, 118, initial_indent="  ", subsequent_indent="  ")
    if any(source.languages):
        rows = [(printable(language), *rest) for language, *rest in share_rows(source.languages, _LANGUAGES_SHOWN)]
        yield "\n" + columns([("language", "tokens", "share"), *rows])
    if profile.repositories:
        title = "largest repositories" + ("" if source.is_read_whole else " in the sample")
        rows = [(printable(name), f"{n:,}", f"{n / profile.available:.2%}") for name, n in profile.repositories.items()]
        yield "\n" + columns([(title, "tokens", "share"), *rows])
    for title, held_out in (("held out of", source.held_out_repositories), ("largest held out", source.held_out)):
        if any(held_out):
            rows = [(printable(name), f"{n:,}", f"{n / source.held_out_tokens:.2%}") for name, n in held_out.items()]
            yield "\n" + columns([(title, "tokens", "share"), *rows])
    if not source.skipped:
        yield "\n  Nothing is dropped."
        return
    yield "\n  Dropped texts or files"
    for reason, count in source.skipped.items():
        yield f"  {count:>12,}  {reason}"
        yield from (f"{'':18}{example_text(each)}" for each in profile.examples.get(reason, ()))
