"""Pretrains a ladder of small models on real code and prose, to measure the default model and training settings.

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
from collections.abc import Sequence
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
    """A run of the `defaults` or of the `peer`, at a multiple of its rule's rate."""

    kind: str
    rung: str
    multiple: float = 1.0
    seed: int = 0

    @property
    def config(self) -> ModelConfig:
        layers, width, heads, _ = RUNGS[self.rung]
        shape = (layers, width, heads, heads, width // heads, round_up(math.ceil(width * 8 / 3), 64))
        return ModelConfig(VOCAB, SEQ_LEN, *shape, tie_embeddings=False, family="qwen3")

    @property
    def tokens(self) -> int:
        return RUNGS[self.rung][3]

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
    from benchmarks.harness import code_source, materialize, scratch, text_source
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


def batch_of(rows: np.ndarray) -> Batch:
    return Batch.of(Ragged.of(list(rows.astype(np.int32))), END_OF_TEXT)


def tokenloom(trial: Trial, rows: np.ndarray, held_out: np.ndarray, device: torch.device) -> float:
    (model := Decoder(trial.config)).initialize(trial.seed, edition=2)
    optimizer = OptimizerConfig(trial.rate, "muon", 0.2, embedding_scale=defaults.EMBEDDING_SCALE)
    size, schedule = trial.batch_rows, Schedule(0.01, "wsd", 0.7)
    engine = Engine(model, Ranks(device), RunSize(size, SEQ_LEN), optimizer, ComputeConfig(compile=True))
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
    with (corpus / "losses.jsonl").open("a") as file:
        print(json.dumps([astuple(trial), loss]), file=file)
    return loss


class Ladder:
    """Takes each trial's loss from the corpus's record, or else has a worker train it."""

    def __init__(self, corpus: Path, device: str, peer: Path | None, workers: ProcessPoolExecutor) -> None:
        (record := corpus / "losses.jsonl").touch()
        self.known = {Trial(*trial): loss for trial, loss in map(json.loads, record.read_text().splitlines())}
        self._start = cache(lambda trial: workers.submit(train, trial, corpus, device, peer))

    def losses(self, trials: Sequence[Trial]) -> list[float]:
        started = {trial: self._start(trial) for trial in trials if trial not in self.known}
        self.known |= {trial: future.result() for trial, future in started.items()}
        return [self.known[trial] for trial in trials]

    def seeds(self, trial: Trial) -> str:
        losses = self.losses([replace(trial, seed=seed) for seed in SEEDS])
        return f"{statistics.fmean(losses):.3f} ± {statistics.stdev(losses):.3f}"

    def swept(self, trial: Trial) -> Trial:
        """Doubles or halves the rate until both neighbours are worse, on the first seed."""
        while True:
            trials = [replace(trial, multiple=trial.multiple * factor) for factor in (1, 0.5, 2)]
            if (best := trials[int(np.nanargmin(self.losses(trials)))]) == trial:
                return trial
            trial = best

    def of_defaults(self, rung: str) -> str:
        trial = Trial("defaults", rung)
        return f"The defaults, {trial.batch_rows} rows at {trial.rate:g}, {trial.flops:.2g} FLOPs: {self.seeds(trial)}"

    def of_peer(self, rung: str) -> str:
        best = self.swept(Trial("peer", rung))
        return f"The peer at {best.multiple:g} times its rates: {self.seeds(best)}"

    def of_sweep(self, rung: str) -> str:
        best = self.swept(Trial("defaults", rung))
        half, same, twice = self.losses([replace(best, multiple=best.multiple * factor) for factor in (0.5, 1, 2)])
        return f"The best rate is {best.multiple:g} times the default: {same:.3f}, against {half:.3f} and {twice:.3f}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("corpus", type=Path, help="a folder that benchmarks.corpus made")
    parser.add_argument("--rungs", nargs="*", default=["64", "128"], choices=RUNGS, help="to train on, by width")
    parser.add_argument("--swept", nargs="*", default=["96"], choices=RUNGS, help="to sweep the default rate on")
    parser.add_argument("--peer", type=Path, help="a Python file that trains another project's model")
    parser.add_argument("--device", default="auto")
    parser.add_argument("--jobs", type=int, default=2, help="runs at once")
    options = parser.parse_args()
    corpus, spawn = options.corpus.resolve(), multiprocessing.get_context("spawn")
    if not (corpus / "train.npy").exists():
        build_rows(corpus)
    with ProcessPoolExecutor(options.jobs, spawn, start_worker, (options.device,)) as workers:
        ladder = Ladder(corpus, options.device, options.peer, workers)
        parts = [(ladder.of_defaults, rung) for rung in options.rungs]
        parts += [(ladder.of_peer, rung) for rung in options.rungs if options.peer]
        parts += [(ladder.of_sweep, rung) for rung in options.swept]
        with ThreadPoolExecutor(len(parts) or 1) as threads:
            for rung, line in [(rung, threads.submit(part, rung)) for part, rung in parts]:
                print(f"Width {rung}. {line.result()}", flush=True)


if __name__ == "__main__":
    main()
