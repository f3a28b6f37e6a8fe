"""`tokenloom plan`: a recipe's sizes, and an estimate of its compute and memory on an assumed GPU.

Nothing is downloaded or stored, so a figure that needs data or a model that is not here yet is shown as `?`.
"""

import math
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from tempfile import TemporaryDirectory
from typing import Self

from tokenloom.configs.quotas import total_quotas
from tokenloom.configs.schema import Recipe
from tokenloom.errors import RecipeError, TokenloomError
from tokenloom.storage.examples import read_prepared
from tokenloom.storage.runs import train_folder
from tokenloom.storage.store import Store
from tokenloom.tasks.common.text import columns, counted, paragraph, printable, size_text
from tokenloom.tasks.model.config import ModelConfig
from tokenloom.tasks.model.memory import GIB, MEMORY_GIB, PEAK_TFLOPS, Device, TooLarge, first_gpu
from tokenloom.tasks.reports.mixture import phase_table
from tokenloom.tasks.stages.checks import changed_stages
from tokenloom.tasks.stages.memory import (
    USUAL_PROMPT,
    Unknown,
    memory_estimates,
    planned_block,
    planned_model,
    row_tokens,
)
from tokenloom.tasks.stages.mixture import MixtureStage
from tokenloom.tasks.stages.registry import REGISTRY
from tokenloom.tasks.stages.resolve import resolve
from tokenloom.tasks.train.start import mixture_rows

_STORED_BYTES_PER_TOKEN = 1.2
_CHECKPOINT_BYTES_PER_PARAMETER = 12  # fp32 weights and AdamW's two moments. Muon keeps one.


@dataclass(frozen=True)
class Gpu:
    name: str
    peak_tflops: float
    mfu: float
    gib: float

    @classmethod
    def assumed(cls, name: str | None, peak_tflops: float | None, mfu: str, gib: float | None) -> Self:
        """Reads the options `--gpu`, `--gpu-tflops`, `--mfu` and `--gpu-memory`. An H100 stands in for the unnamed."""
        try:
            share = float(mfu.removesuffix("%")) / (100 if mfu.endswith("%") else 1)
        except ValueError:
            share = math.nan
        if not 0 < share <= 1:
            raise RecipeError(f"--mfu is {mfu}. Give a share above 0 and up to 1, such as 0.4 or 40%.")
        for flag, value in (("--gpu-tflops", peak_tflops), ("--gpu-memory", gib)):
            if value is not None and not 0 < value < math.inf:
                raise RecipeError(f"{flag} is {value:g}. Give a number above 0.")
        name = name or ("GPU" if peak_tflops else "H100")
        name = next((known for known in PEAK_TFLOPS if known.lower() == name.lower()), name)
        if not (peak := peak_tflops or PEAK_TFLOPS.get(name)):
            known = ", ".join(sorted(PEAK_TFLOPS))
            raise RecipeError(f"The peak of --gpu {name} is not known. Add --gpu-tflops, or name one of {known}.")
        return cls(printable(name), peak, share, gib or MEMORY_GIB.get(name, MEMORY_GIB["H100"]))

    def seconds(self, flops: float) -> float:
        return flops / (self.peak_tflops * 1e12 * self.mfu)

    def machine(self, name: str, ranks: int | None, precision: str, memory_gb: float | None) -> tuple[Device, int]:
        """Is a `Machine` with as many of these GPUs as a recipe asks for, whatever device it names."""
        size = 4 if precision == "fp32" else 2
        return Device(f"cuda:{first_gpu(name)}", int((memory_gb or self.gib) * GIB), size, size == 2), ranks or 1


def plan_lines(recipe: Recipe, gpu: Gpu) -> Iterator[str]:
    yield f"{recipe.name}: {', '.join(recipe.stages)}, stored in {recipe.store}"
    try:
        with (store := Store(recipe.store)).explain_errors("read"):
            store.exists("runs")
    except TokenloomError as error:
        yield paragraph(f"Warning: this plan is for an empty store. {error}")
        with TemporaryDirectory() as empty:
            yield from _sections(recipe.filled(store=empty), gpu)
        return
    recipe = resolve(recipe)
    if changed := changed_stages(recipe):  # what the store has from there on says nothing of this recipe
        recipe = recipe.filled(restarting=recipe.stages[recipe.stages.index(changed[0]) :])
    yield from _sections(recipe, gpu)


def _sections(recipe: Recipe, gpu: Gpu) -> Iterator[str]:
    if recipe.mixture:
        yield from ("", *_mixture(MixtureStage(recipe)))
    for stage in recipe.model_stages:
        yield from ("", REGISTRY[stage].title, *_training(recipe, stage))
    if recipe.model_stages:
        yield from ("", *_compute(recipe, gpu))
    if set(recipe.stages) != {"mixture"}:
        yield from ("", *_memory(recipe, gpu))


def _mixture(stage: MixtureStage) -> Iterator[str]:
    block, phases = stage.block, stage.phases
    yield f"Mixture {stage.owner}"
    if not phases:
        yield columns([("source", "share"), *((name, f"{each.share:.2%}") for name, each in block.sources.items())])
        yield "  Its size is all that the sources allow, which `tokenloom audit` estimates."
        return
    quotas = total_quotas(phases)
    rows = {name: sum(math.ceil(each[name] / block.seq_len) for each in phases) for name in quotas}
    total = sum(quotas.values())
    sources = [(name, f"{quotas[name] / total:.2%}", f"{quotas[name]:,}", f"{rows[name]:,}") for name in quotas]
    totals = ("total", "", f"{total:,}", f"{sum(rows.values()):,}")
    yield columns([("source", "share", "tokens", "rows"), *sources, totals])
    if block.phases:
        yield columns(list(phase_table(phases, block.seq_len)))
    shards = f"{counted(stage.shards, 'shards')} of up to {counted(block.shard_rows, 'rows')}"
    yield f"  {shards}, each row with {block.seq_len:,} tokens"
    yield f"  Storage: about {size_text(total * _STORED_BYTES_PER_TOKEN)} of shards, and as much again of pieces"


def _training(recipe: Recipe, stage: str) -> Iterator[str]:
    """Yields the batch and the optimizer, most of which a recipe leaves to the defaults."""
    if stage == "rl" and (rl := recipe.rl):
        yield f"  Batches of {counted(rl.groups, 'groups')} of {rl.group_size} samples, lag up to {rl.max_lag}"
        return
    block, steps = planned_block(recipe, stage), planned_steps(recipe, stage)
    if stage == "pretrain" and recipe.mixture and recipe.pretrain:
        tokens = block.batch_rows * recipe.mixture.seq_len
        yield f"  {counted(steps, 'steps') if steps else 'Steps'} of {tokens:,} tokens"
        if not (steps or recipe.pretrain.batch_rows):
            yield "  The batch and the rate will follow from the mixture's size. These are for 30B tokens."
        if recipe.pretrain.from_step and not (recipe.pretrain.batch_rows or block.optimizer):
            yield "  That is a guess. The batch will be that of the checkpoint, which is not in the store yet."
        with suppress(Unknown):
            parameters = planned_model(recipe, stage).parameters
            checkpoint, model = size_text(parameters * _CHECKPOINT_BYTES_PER_PARAMETER), size_text(parameters * 4)
            yield f"  Storage: {block.keep_checkpoints} checkpoints of up to {checkpoint}, and a model of {model}"
    else:
        yield f"  {counted(block.epochs, 'epochs')}, in steps of {counted(block.batch_rows, 'packed rows')}"
    rate = f"of {block.learning_rate:g}" if block.learning_rate else "that follows from the model's width"
    scale = f" (embeddings {block.embedding_scale:g} times that)" if (block.embedding_scale or 1) != 1 else ""
    decay = f"linear decay over the last {block.decay:.0%}" if block.schedule == "wsd" else "cosine decay"
    unknown = "The starting model's optimizer" if stage == "pretrain" and block.start else "AdamW"
    optimizer = {"muon": "Muon", "adamw": "AdamW"}.get(block.optimizer, unknown)
    yield f"  {optimizer}, at a peak learning rate {rate}{scale}"
    yield f"  Warm-up over {block.warmup:.0%} of the steps, {decay}, weight decay {block.weight_decay:g}"


def planned_steps(recipe: Recipe, stage: str) -> int | None:
    """Returns a stage's steps, or None if they follow from data that is not tokenized yet."""
    block = getattr(recipe, stage)
    if stage == "rl":
        return block.batches
    if stage == "pretrain" and recipe.mixture:
        rows = mixture_rows(recipe)
        return rows and planned_block(recipe, stage).steps(rows, recipe.mixture.seq_len)
    if stage in recipe.restarting or not (prepared := read_prepared(train_folder(recipe, stage))):
        return block.max_steps
    steps = block.epochs * math.ceil(prepared.rows / block.batch_rows)
    return min(steps, block.max_steps or steps)


def _step_flops(recipe: Recipe, stage: str, config: ModelConfig) -> float:
    """Returns the FLOPs of a full step, as MFU counts them."""
    tokens = row_tokens(recipe, stage, config)
    row = tokens * config.flops_per_token(tokens)
    if stage == "rl" and (rl := recipe.rl):
        # A forward pass, which is a third of an update, draws each sample. With `kl` the reference model takes another.
        return rl.groups * rl.group_size * row * (5 / 3 if rl.kl else 4 / 3)
    return planned_block(recipe, stage).batch_rows * row


def _compute(recipe: Recipe, gpu: Gpu) -> Iterator[str]:
    def cost(flops: float, more: str = "") -> tuple[str, str]:
        return (f"{flops:.2e}{more}", f"{_rounded(gpu.seconds(flops) / 3600)}{more}") if flops else ("?", "?")

    rows, notes, flops = [("", "parameters", "steps", "GPU seconds a step", "FLOPs", "GPU hours")], [], []
    for stage in recipe.model_stages:
        if not (steps := planned_steps(recipe, stage)):
            notes.append(f"{stage}: The steps are known once its data is tokenized.")
        try:
            config = planned_model(recipe, stage)
        except Unknown as reason:
            notes.append(f"{stage}: The model's size is unknown, since {reason}.")
            parameters, seconds, step = "?", "?", 0.0
        else:
            step = _step_flops(recipe, stage, config)
            parameters, seconds = f"{config.parameters:,}", _rounded(gpu.seconds(step))
            if not config.vocab_size:
                notes.append(f"{stage}: The embeddings are left out, since the tokenizer is not on this machine.")
        flops.append(step * (steps or 0))
        rows.append((stage, parameters, f"{steps:,}" if steps else "?", seconds, *cost(flops[-1])))
    if recipe.rl:
        notes.append("rl: Sampling reaches a far lower MFU than training, so it takes longer than this.")
    speed = f"a dense bf16 peak of {gpu.peak_tflops:g} TFLOP/s, at {gpu.mfu * 100:g}% MFU"
    yield f"Compute, assuming one {gpu.name} with {speed}"
    yield columns([*rows, ("total", "", "", "", *cost(sum(flops), "" if all(flops) else " + ?"))])
    yield from map(paragraph, [*notes, "The MFU is assumed. Change it with --mfu, and the GPU with --gpu."])


def _memory(recipe: Recipe, gpu: Gpu) -> Iterator[str]:
    rows, notes = [("", "rows at once", "tokens a row", "activation checkpointing", "GiB")], []
    for stage in recipe.stages:
        try:
            for label, fit in memory_estimates(recipe, stage, gpu.machine).items():
                sizes = f"{fit.rows:,}", f"{fit.tokens:,}", "yes" if fit.recomputes else "no"
                rows.append((label, *sizes, f"{fit.bytes / GIB:,.1f}"))
        except Unknown:
            rows.append((stage, "?", "?", "?", "?"))
        except TooLarge as error:
            rows.append((stage, "", "", "", "too large"))
            notes.append(str(error))
    if {"sample", "rl", "evaluate"} & set(recipe.stages):
        notes.append(
            f"Sampling assumes prompts of {USUAL_PROMPT} tokens. RL's includes the trainer, if on the same GPU."
        )
    yield f"Memory, assuming GPUs of {gpu.gib:g} GiB with bf16. Change that with --gpu-memory."
    yield from (columns(rows), *map(paragraph, notes))


def _rounded(number: float) -> str:
    return f"{number:,.0f}" if number >= 100 else f"{number:.3g}"
