"""The end of `tokenloom plan`: each stage's steps, parameters, FLOPs, GPU hours and memory, on an assumed GPU."""

import math
import textwrap
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

from tokenloom.errors import RecipeError
from tokenloom.tasks.common.text import columns, printable
from tokenloom.tasks.model.flops import MEMORY_GIB, PEAK_TFLOPS, Gpu, Workload
from tokenloom.tasks.model.memory import GIB, TooLarge

if TYPE_CHECKING:
    from tokenloom.tasks.stages.base import Stage

DEFAULT_GPU = "H100"


def assumed_gpu(name: str | None, peak_tflops: float | None, mfu: str) -> Gpu:
    """Reads the options `--gpu`, `--gpu-tflops` and `--mfu`."""
    try:
        share = float(mfu.removesuffix("%")) / (100 if mfu.endswith("%") else 1)
    except ValueError:
        share = math.nan
    if not 0 < share <= 1:
        raise RecipeError(f"--mfu is {printable(mfu)}. Give a share above 0 and up to 1, such as 0.4 or 40%.")
    if peak_tflops is not None:
        if not 0 < peak_tflops < math.inf:
            raise RecipeError(f"--gpu-tflops is {peak_tflops:g}. Give the GPU's dense bf16 peak, such as 989.")
        return Gpu(name or "GPU", peak_tflops, share)
    for known, peak in PEAK_TFLOPS.items():
        if known.lower() == (name or DEFAULT_GPU).lower():
            return Gpu(known, peak, share)
    raise RecipeError(
        f"The peak of --gpu {printable(str(name))} is not known. Add --gpu-tflops, or name one of "
        f"{', '.join(sorted(PEAK_TFLOPS))}."
    )


def assumed_memory(gpu: Gpu, gib: float | None) -> float:
    """Reads the option `--gpu-memory`."""
    if gib is not None and not 0 < gib < math.inf:
        raise RecipeError(f"--gpu-memory is {gib:g}. Give the GPU's memory in GiB, such as 24.")
    return gib or MEMORY_GIB.get(gpu.name, MEMORY_GIB[DEFAULT_GPU])


def memory_lines(stages: Sequence["Stage"], gib: float) -> Iterator[str]:
    """Yields what each stage would do at once on such GPUs, and why one does not fit."""
    from tokenloom.tasks.stages.machines import USUAL_PROMPT, machine_of_gpus
    from tokenloom.tasks.stages.sizes import Unknown

    rows: list[tuple[str, ...]] = [("", "rows at once", "tokens a row", "activation checkpointing", "GiB")]
    notes = []
    for stage in stages:
        try:
            for label, fit in stage.fits(machine_of_gpus(gib)):
                sizes = f"{fit.rows:,}", f"{fit.tokens:,}", "yes" if fit.recomputes else "no"
                rows.append((label, *sizes, f"{fit.bytes / GIB:,.1f}"))
        except Unknown:
            rows.append((stage.name, *"????"))
        except TooLarge as error:
            rows.append((stage.name, "", "", "", "too large"))
            notes.append(str(error))
    if {"sample", "rl", "evaluate"} & {stage.name for stage in stages}:
        notes.append(
            f"Sampling assumes prompts of {USUAL_PROMPT} tokens. RL's includes the trainer, if on the same GPU."
        )
    yield f"Memory, assuming GPUs of {gib:g} GiB with bf16. Change that with --gpu-memory."
    yield columns(rows)
    yield from map(_paragraph, notes)


def _paragraph(text: str) -> str:
    return textwrap.fill(
        printable(text, "\n"), 118, initial_indent="  ", subsequent_indent="    ", break_on_hyphens=False
    )


def compute_lines(workloads: Sequence[Workload], gpu: Gpu) -> Iterator[str]:
    """Yields the table of the stages that train, and their notes."""

    def cost(flops: float | None, more: str = "") -> tuple[str, str]:
        return (f"{flops:.2e}{more}", f"{_rounded(gpu.seconds(flops) / 3600)}{more}") if flops else ("?", "?")

    rows, notes = [("", "parameters", "steps", "FLOPs", "GPU hours")], []
    for work in workloads:
        parameters, steps = ("?" if each is None else f"{each:,}" for each in (work.parameters, work.steps))
        rows.append((work.label, parameters, steps, *cost(work.flops)))
        notes += [f"{work.label}: {note}" for note in work.notes]
        if work.step_flops and work.steps is None:
            notes.append(f"{work.label}: A step takes {_rounded(gpu.seconds(work.step_flops))} GPU seconds.")
        if work.label == "rl":
            notes.append("rl: Sampling reaches a far lower MFU than training, so it takes longer than this.")
    known = [work.flops for work in workloads if work.flops]
    rows.append(("total", "", "", *cost(sum(known), " + ?" if len(known) < len(workloads) else "")))
    yield (
        f"Compute, assuming one {printable(gpu.name)} with a dense bf16 peak of {gpu.peak_tflops:g} TFLOP/s, "
        f"at {gpu.mfu * 100:g}% MFU"
    )
    yield columns(rows)
    yield from map(_paragraph, [*notes, "The MFU is assumed. Change it with --mfu, and the GPU with --gpu."])


def _rounded(number: float) -> str:
    return f"{number:,.0f}" if number >= 100 else f"{number:.3g}"
