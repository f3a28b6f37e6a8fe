"""Pretrains a ladder of small models on real code and prose, to measure the default model and training settings.

    python benchmarks/ladder.py CORPUS --peer FILE.py --plot docs/ladder.png

Every run reads a prefix of the same rows, takes the trainer's own steps, and is scored on the same held-out rows. The
rows and each run's loss are kept in CORPUS, so a second call goes on where the first stopped. With the rows in place,
it needs only torch, numpy and pyarrow.

A peer is a file with a function `train` like `tokenloom` below, which spends `trial.flops` on another project's model.
"""

import argparse
import json
import math
import multiprocessing
import runpy
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from dataclasses import astuple, dataclass, replace
from functools import cache
from pathlib import Path

import numpy as np
import torch

from tokenloom.storage.arrays import Ragged
from tokenloom.tasks.model.config import ModelConfig, round_up
from tokenloom.tasks.model.decoder import Decoder
from tokenloom.tasks.model.devices import choose_device
from tokenloom.tasks.train import defaults
from tokenloom.tasks.train.batch import Batch
from tokenloom.tasks.train.config import ComputeConfig, OptimizerConfig, Schedule
from tokenloom.tasks.train.distributed import Ranks
from tokenloom.tasks.train.engine import Engine, RunSize

VOCAB, SEQ_LEN, ROWS, END_OF_TEXT = 4096, 256, 256_000, 0
SHARES = {"code": 0.95, "prose": 0.05}
HELD_OUT_ROWS = 1024
SEEDS = (0, 1, 2)
RUNGS = {  # layers, width, heads and tokens
    "64": (2, 64, 2, 1_000_000),
    "96": (2, 96, 3, 2_400_000),
    "128": (3, 128, 2, 1_600_000),
    "256": (4, 256, 4, 12_800_000),
    "384": (6, 384, 6, 40_000_000),
}


@dataclass(frozen=True)
class Trial:
    """A run of the `defaults`, of the `release` 0.1.0 with Muon, or of the `peer`, at a multiple of its rule's rate."""

    kind: str
    rung: str
    multiple: float = 1.0
    seed: int = 0
    share: float = 1.0
    """Of the rung's tokens."""
    decay: float = 0.7

    @property
    def config(self) -> ModelConfig:
        layers, width, heads, _ = RUNGS[self.rung]
        shape = (layers, width, heads, heads, width // heads, round_up(math.ceil(width * 8 / 3), 64))
        config = ModelConfig(VOCAB, SEQ_LEN, *shape)
        return config if self.kind == "release" else replace(config, tie_embeddings=False, family="qwen3")

    @property
    def tokens(self) -> int:
        return round(RUNGS[self.rung][3] * self.share)

    @property
    def flops(self) -> float:
        return self.config.flops_per_token(SEQ_LEN) * self.tokens

    @property
    def batch_rows(self) -> int:
        return defaults.batch_rows(self.tokens, SEQ_LEN)

    @property
    def rate(self) -> float:
        return self.multiple * defaults.pretraining_rate(self.config.width, self.tokens, self.batch_rows * SEQ_LEN)


def build_rows(corpus: Path) -> None:
    from harness import code_source, materialize, scratch, text_source

    from tokenloom import load_recipe
    from tokenloom.storage.mixtures import mixture_folder
    from tokenloom.tasks.train.data import MixtureLoader

    with scratch() as folder:
        code = code_source(SHARES["code"], [corpus / "code"]) | {"fim_span_chars": 400}
        materialize(
            folder,
            total_tokens=ROWS * SEQ_LEN,
            seq_len=SEQ_LEN,
            holdout=0.05,
            unit_bytes=4_000_000,
            tokenizer={"train": {"vocab_size": VOCAB, "sample_chars": 8_000_000}},
            sources={"code": code, "prose": text_source(SHARES["prose"], [corpus / "prose"])},
        )
        mixture = mixture_folder(load_recipe(folder / "recipe.yaml"))
        loader = MixtureLoader(mixture, mixture.finished_manifest(), ROWS, 1, 2)
        held_out = [
            batch.ids[np.linspace(0, len(batch) - 2, round(HELD_OUT_ROWS * SHARES[name])).astype(int)]
            for name, batch in loader.held_out(4000).items()
        ]
        np.save(corpus / "held.npy", np.concatenate(held_out).astype(np.uint16))
        np.save(corpus / "train.npy", loader.batch(0).ids.astype(np.uint16))


def engine_of(trial: Trial, device: torch.device) -> Engine:
    is_release = trial.kind == "release"
    (model := Decoder(trial.config)).initialize(trial.seed, edition=1 if is_release else 2)
    optimizer = OptimizerConfig(trial.rate, "muon", 0.2, embedding_scale=defaults.EMBEDDING_SCALE)
    optimizer = replace(optimizer, weight_decay=0.1, embedding_scale=1, edition=1) if is_release else optimizer
    return Engine(model, Ranks(device), RunSize(trial.batch_rows, SEQ_LEN), optimizer, ComputeConfig(compile=True))


def batch_of(rows: np.ndarray) -> Batch:
    return Batch.of(Ragged.of(list(rows.astype(np.int32))), END_OF_TEXT)


def tokenloom(trial: Trial, rows: np.ndarray, held_out: np.ndarray, device: torch.device) -> float:
    engine, size, schedule = engine_of(trial, device), trial.batch_rows, Schedule(0.01, "wsd", trial.decay)
    for step in range(steps := trial.tokens // (size * SEQ_LEN)):
        batch = engine.split(batch_of(rows[step * size : (step + 1) * size]))
        engine.step(batch, trial.rate * schedule.scale(step, steps))
    return engine.evaluate(batch_of(held_out), np.ones(VOCAB, np.int32))[0]


def start_worker(device: str) -> None:
    torch._dynamo.config.recompile_limit = 256  # it meets many shapes
    choose_device(device, threads=1)


def train(trial: Trial, corpus: Path, device: str, peer: Path | None) -> float:
    rows, held_out = (np.load(corpus / f"{name}.npy", mmap_mode="r") for name in ("train", "held"))
    contender = runpy.run_path(str(peer))["train"] if trial.kind == "peer" else tokenloom
    loss = contender(trial, rows, held_out, choose_device(device))
    with (corpus / "ladder.jsonl").open("a") as file:
        print(json.dumps([astuple(trial), loss]), file=file)
    return loss


class Ladder:
    """Takes each trial's loss from the corpus's record, or else has a worker train it."""

    def __init__(self, corpus: Path, device: str, peer: Path | None, workers: ProcessPoolExecutor) -> None:
        (record := corpus / "ladder.jsonl").touch()
        self.known = {Trial(*trial): loss for trial, loss in map(json.loads, record.read_text().splitlines())}
        self._start = cache(lambda trial: workers.submit(train, trial, corpus, device, peer))
        self.best: dict[tuple[str, str], tuple[Trial, float]] = {}

    def losses(self, trials: Sequence[Trial]) -> list[float]:
        started = {trial: self._start(trial) for trial in trials if trial not in self.known}
        self.known |= {trial: future.result() for trial, future in started.items()}
        return [self.known[trial] for trial in trials]

    def seeds(self, trial: Trial) -> tuple[float, str]:
        losses = self.losses([replace(trial, seed=seed) for seed in SEEDS])
        return statistics.fmean(losses), f"{statistics.fmean(losses):.3f} ± {statistics.stdev(losses):.3f}"

    def swept(self, trial: Trial) -> Trial:
        """Doubles or halves the rate until both neighbours are worse, on the first seed."""
        while True:
            trials = [replace(trial, multiple=trial.multiple * factor) for factor in (1, 0.5, 2)]
            if (best := trials[int(np.nanargmin(self.losses(trials)))]) == trial:
                return trial
            trial = best

    def against_release(self, rung: str) -> Iterator[str]:
        best = self.swept(Trial("release", rung))
        decays = [replace(best, decay=decay) for decay in (best.decay, 0.4, 1.0)]
        best = decays[int(np.argmin(self.losses(decays)))]
        (theirs, text), (ours, shorter) = self.seeds(best), self.seeds(Trial("defaults", rung, share=0.75))
        self.best["release", rung] = best, theirs
        yield f"0.1.0 at {best.rate:.2g} with a decay of {best.decay}: {text}"
        yield f"The defaults on 0.75 of its tokens: {shorter} ({verdict(ours <= theirs)})"

    def against_peer(self, rung: str) -> Iterator[str]:
        best = self.swept(Trial("peer", rung))
        (theirs, text), (ours, _) = self.seeds(best), self.seeds(Trial("defaults", rung))
        self.best["peer", rung] = best, theirs
        yield f"The peer at {best.multiple:g} times its rates: {text} ({verdict(ours <= theirs)})"

    def against_sweep(self, rung: str) -> Iterator[str]:
        best, (ours, _) = self.swept(default := Trial("defaults", rung)), self.seeds(default)
        around = self.losses([replace(best, multiple=best.multiple * factor) for factor in (0.5, 1, 2)])
        gap = ours / self.seeds(best)[0] - 1
        sweep = ", ".join(f"{loss:.3f}" for loss in around)
        yield f"The best rate is {best.multiple:g} times the default ({sweep}), by {gap:.2%} ({verdict(gap <= 0.01)})"

    def of_defaults(self, rung: str) -> Iterator[str]:
        loss, text = self.seeds(trial := Trial("defaults", rung))
        self.best["defaults", rung] = trial, loss
        yield f"The defaults, {trial.batch_rows} rows at {trial.rate:g}, {trial.flops:.2g} FLOPs: {text}"

    def plot(self, path: Path, peer: str) -> None:
        from matplotlib.figure import Figure

        axes = (figure := Figure(figsize=(7, 4), dpi=90, layout="constrained")).subplots()
        labels = {
            "release": "0.1.0, best rate and decay",
            "peer": f"{peer}, best rates",
            "defaults": "The defaults",
        }
        for kind, label in labels.items():
            if points := sorted((trial.flops, loss) for trial, loss in self.best.values() if trial.kind == kind):
                axes.plot(*zip(*points, strict=True), marker="o", label=label)
        axes.set(xscale="log", xlabel="Training FLOPs", ylabel="Held-out loss, nats a token")
        axes.legend()
        figure.savefig(path)


def verdict(met: bool) -> str:
    return "met" if met else "MISSED"


def step_times(rung: str, corpus: Path, device: str) -> str:
    """Times the two models' steps in turn, so that both meet the same noise."""
    engines = [engine_of(Trial(kind, rung), choose_device(device, threads=1)) for kind in ("defaults", "release")]
    rows, times = np.load(corpus / "train.npy", mmap_mode="r"), []
    for part in np.split(rows[: 110 * (size := Trial("defaults", rung).batch_rows)], 110):
        for engine in engines:
            batch, start = engine.split(batch_of(part)), time.perf_counter()
            engine.step(batch, 1e-3).wait()
            times.append(time.perf_counter() - start)
    ours, theirs = np.median(np.reshape(times, (-1, 2))[10:], axis=0)
    return f"A step of {size} rows: {ours * 1e3:.1f} ms against {theirs * 1e3:.1f} ({verdict(ours <= 1.05 * theirs)})"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("corpus", type=Path, help="a folder that corpus.py made")
    parser.add_argument("--rungs", nargs="*", default=["64", "128"], choices=RUNGS, help="to train on, by width")
    parser.add_argument("--released", nargs="*", default=["64"], choices=RUNGS, help="to compare with 0.1.0 on")
    parser.add_argument("--swept", nargs="*", default=["96"], choices=RUNGS, help="to sweep the default rate on")
    parser.add_argument("--timed", nargs="*", default=["128"], choices=RUNGS, help="to time a step on")
    parser.add_argument("--peer", type=Path, help="a Python file that trains another project's model")
    parser.add_argument("--plot", type=Path, help="a PNG to write")
    parser.add_argument("--device", default="auto")
    parser.add_argument("--jobs", type=int, default=2, help="runs at once")
    options = parser.parse_args()
    corpus, spawn = options.corpus.resolve(), multiprocessing.get_context("spawn")
    if not (corpus / "train.npy").exists():
        build_rows(corpus)
    with ProcessPoolExecutor(options.jobs, spawn, start_worker, (options.device,)) as workers:
        ladder = Ladder(corpus, options.device, options.peer, workers)
        peers = [ladder.of_defaults, *[ladder.against_peer] * bool(options.peer)]
        parts: list[tuple[Callable[[str], Iterator[str]], str]] = [(one, at) for at in options.rungs for one in peers]
        parts += [(ladder.against_release, rung) for rung in options.released]
        parts += [(ladder.against_sweep, rung) for rung in options.swept]
        with ThreadPoolExecutor(len(parts) or 1) as threads:
            for (_, rung), lines in zip(parts, threads.map(lambda part: [*part[0](part[1])], parts), strict=True):
                print(*(f"Width {rung}. {line}" for line in lines), sep="\n", flush=True)
    for rung in options.timed:
        print(f"Width {rung}. {step_times(rung, corpus, options.device)}")
    if options.plot:
        ladder.plot(options.plot, options.peer.stem if options.peer else "")


if __name__ == "__main__":
    main()
