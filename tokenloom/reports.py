"""What the commands print: the plan, the status, the verification and a run's summary."""

import json
import os
import shlex
import shutil
import sys
from collections.abc import Sequence
from dataclasses import asdict

from tokenloom.configs.errors import DamagedError, RecipeError
from tokenloom.configs.schema import Recipe
from tokenloom.storage.batches import BatchFolder
from tokenloom.storage.examples import read_prepared
from tokenloom.storage.store import Store
from tokenloom.tasks.data.quickstart import PROTOCOL
from tokenloom.tasks.folders import mixture_folder, run_folder
from tokenloom.tasks.mixture.plan import row_counts, shard_count
from tokenloom.tasks.progress import short
from tokenloom.tasks.status import stage_status
from tokenloom.tasks.train.prepare import fresh_shape
from tokenloom.tasks.verify import verify

_BYTES_PER_TOKEN = 1.2
_CHECKPOINT_BYTES_PER_PARAMETER = 12  # fp32 weights and AdamW's two moments


def _program() -> str:
    """This command as the user can type it. After `make run` it is not on the PATH."""
    script = os.path.join(os.path.dirname(sys.executable), "tokenloom")
    if shutil.which("tokenloom") or not os.path.exists(script):
        return "tokenloom"
    return shlex.quote(min(script, os.path.relpath(script), key=len))


def _table(rows: Sequence[Sequence[str]], left: int = 1) -> None:
    """Plain columns, which no terminal width can cut or fold. The first `left` are aligned left."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        cells = (
            cell.ljust(width) if at < left else cell.rjust(width)
            for at, (cell, width) in enumerate(zip(row, widths, strict=True))
        )
        print("  " + "  ".join(cells).rstrip())


def _size(size: float) -> str:
    return f"{size / 1e9:,.1f} GB" if size >= 1e9 else f"{size / 1e6:,.1f} MB"


def print_plan(recipe: Recipe) -> None:
    print(f"{recipe.name}: {', '.join(recipe.stages)}, stored in {recipe.store}")
    if mixture := recipe.mixture:
        quotas, total = mixture.quotas, mixture.total_tokens
        rows = row_counts(quotas, mixture.seq_len)
        print(f"\nMixture {recipe.mixture_name}")
        _table(
            [
                ("source", "share", "tokens", "rows"),
                *((name, f"{quotas[name] / total:.2%}", f"{quotas[name]:,}", f"{rows[name]:,}") for name in quotas),
                ("total", "", f"{total:,}", f"{sum(rows.values()):,}"),
            ]
        )
        shards = shard_count(quotas, mixture.seq_len, mixture.shard_rows)
        print(f"  {shards:,} shards of up to {mixture.shard_rows:,} rows, each row with {mixture.seq_len:,} tokens")
        print(f"  Storage: about {_size(total * _BYTES_PER_TOKEN)} of shards, and as much again of pieces")
        if pretrain := recipe.pretrain:
            steps = -(-sum(rows.values()) // pretrain.batch_rows)
            print(f"\nPretraining\n  {steps:,} steps of {pretrain.batch_rows * mixture.seq_len:,} tokens")
            if not pretrain.start:
                trained = mixture.tokenizer.train
                parameters = fresh_shape(recipe, trained.vocab_size if trained else 0).parameters
                print(f"  {parameters:,} parameters" + ("" if trained else ", and embeddings for the loaded tokenizer"))
                size, model = _size(parameters * _CHECKPOINT_BYTES_PER_PARAMETER), _size(parameters * 4)
                print(f"  Storage: {pretrain.keep_checkpoints} checkpoints of {size}, and a model of {model}")
    if sft := recipe.sft:
        print(f"\nSFT\n  {sft.epochs:,} epochs, in steps of {sft.batch_rows:,} packed rows")
    if rl := recipe.rl:
        print(
            f"\nRL\n  {rl.batches:,} batches of {rl.groups:,} groups of {rl.group_size} samples, lag up to {rl.max_lag}"
        )


def print_status(recipe: Recipe, arguments: str, as_json: bool) -> None:
    with Store(recipe.store).explained("read"):
        stages = [stage_status(recipe, stage) for stage in recipe.stages]
    command = None if all(each.state == "done" for each in stages) else f"{_program()} run {arguments}"
    if changed := [each.stage for each in stages if each.state == "changed"]:
        command = f"{command} --restart {changed[0]}"
    if as_json:
        by_stage = {each.stage: asdict(each) for each in stages}
        print(json.dumps({"name": recipe.name, "store": recipe.store, "stages": by_stage, "next": command}, indent=2))
        return
    print(f"{recipe.name}, in {recipe.store}")
    _table([(each.stage, each.state, each.progress) for each in stages], left=3)
    for each in stages:
        if each.missing_shards and each.state in ("failed", "unfinished"):
            more = " and more" if len(each.missing_shards) > 20 else ""
            print(f"\nMissing shards: {', '.join(map(str, each.missing_shards[:20]))}{more}")
        if each.problem:
            print(f"\n{each.stage}: {each.problem}")
    print(f"\nContinue with: {command}" if command else "\nEverything is done.")


def print_verification(recipe: Recipe, arguments: str) -> None:
    with Store(recipe.store).explained("read"):
        checked, damage = verify(recipe, arguments)
    if not checked:
        raise RecipeError(f"{recipe.store} holds nothing of {recipe.name} to verify. Run it first, or correct `store`.")
    if damage:
        raise DamagedError("\n  ".join([f"{len(damage):,} of {checked:,} objects are damaged.", *damage]))
    if recipe.mixture:
        _print_mixture(recipe)
    print(f"All {checked:,} objects are sound.")


def print_summary(recipe: Recipe, stages: Sequence[str], arguments: str) -> None:
    model = None
    for stage in stages:
        if stage == "mixture":
            _print_mixture(recipe)
        else:
            _print_training(recipe, stage)
            model = f"{Store(recipe.store).location(run_folder(recipe, stage).key('model'))}"
    toys = any(
        pattern.startswith(f"{PROTOCOL}://")
        for block in (recipe.sft, recipe.rl)
        for pattern in (block.dataset.files or () if block else ())
    )
    if toys and model:
        print(
            "\nThis model is a toy, and so are its SFT and RL problems: generated one-line functions.\n"
            "Half of the SFT answers carry a planted bug, a wrong operator, so that RL has something to mend."
        )
    print()
    if model:
        prompt = '"Write f(x) to return x plus 7."' if toys and stages[-1] != "pretrain" else "PROMPT"
        print(f"Model:       {model}\nTry it:      {_program()} generate {arguments} {prompt}")
    print(f"Prefect UI:  {_program()} ui")


def _print_mixture(recipe: Recipe) -> None:
    folder = mixture_folder(recipe)
    if not (manifest := folder.manifest()):
        print(f"\nMixture {recipe.mixture_name}: {len(folder.built_shards()):,} shards so far, and not finished")
        return
    print(f"\nMixture: {manifest.rows:,} rows in {len(manifest.shards):,} shards, in {folder.location}")
    _table(
        [
            ("source", "tokens", "quota", "documents", "held out"),
            *(
                (name, *(f"{count:,}" for count in (each.tokens, each.quota, each.documents, each.held_out_documents)))
                for name, each in manifest.sources.items()
            ),
        ]
    )
    for name, source in manifest.sources.items():
        if source.skipped:
            print(
                f"  Skipped in {name}: {', '.join(f'{reason} {count:,}' for reason, count in source.skipped.items())}"
            )


def _print_training(recipe: Recipe, stage: str) -> None:
    folder = run_folder(recipe, stage)
    standing = folder.finished_model().standing
    title, steps = {"pretrain": ("Pretraining", "steps"), "sft": ("SFT", "steps"), "rl": ("RL", "batches")}[stage]
    print(f"\n{title}: {standing.step:,} {steps} on {short(sum(standing.tokens.values()))} tokens")
    before, after = standing.held_out[0].values, standing.held_out[-1].values
    if stage == "rl":
        rows = [(f"held-out {name}", f"{before[name]:.1%}", f"{after[name]:.1%}") for name in after]
        updates = [BatchFolder.training(folder, batch).update() for batch in (0, standing.step - 1)]
        rows.append(("reward, first and last batch", *(f"{each.reward:.2f}" if each else "" for each in updates)))  # type: ignore[arg-type]
    else:
        rows = [(f"held-out loss, {name}", f"{before[name]:.3f}", f"{after[name]:.3f}") for name in after]
    if rows:
        _table([("", "before", "after"), *rows])
    if not after:
        print("  Nothing was held out to measure. Raise `holdout`, or add data.")
    if (prepared := read_prepared(folder)) and prepared.overlong:
        print(
            f"  {prepared.overlong:,} of {prepared.conversations:,} conversations were longer than a row, and left out."
        )
