"""Compares the estimates of memory with the peak resident memory of real work on the CPU, each in a new process."""

import argparse
import sys
from pathlib import Path

from harness import measure, scratch, verdict

from tokenloom.tasks.common.workers import CHILD_TUNING
from tokenloom.tasks.model.config import ModelConfig
from tokenloom.tasks.model.memory import GIB, Device, SamplingMemory, TrainingMemory

# A model, the rows at once, and whether activations are checkpointed. None stands for sampling.
SHAPES = {
    "NanoCoder, a row of 1,024": (ModelConfig(32768, 1024, 12, 768, 12, 12, 64, 2560), 1, False),
    "24 narrow layers, four rows of 512": (ModelConfig(2048, 512, 24, 256, 4, 2, 64, 704), 4, False),
    "Qwen3's vocabulary, a row of 2,048, checkpointed": (
        ModelConfig(151936, 2048, 8, 256, 4, 2, 64, 768, family="qwen3"),
        1,
        True,
    ),
    "SmolLM2-135M, two rows of 512": (ModelConfig(49152, 512, 30, 576, 9, 3, 64, 1536), 2, False),
    "SmolLM2-135M, sampling 64 rows of 640": (ModelConfig(49152, 640, 30, 576, 9, 3, 64, 1536), 64, None),
}


def work(config: ModelConfig, rows: int, recomputes: bool | None) -> None:
    """Takes steps of two passes while a checkpoint's copy is held, or samples."""
    import numpy as np
    import torch

    from tokenloom.storage.arrays import Ragged
    from tokenloom.tasks.model.decoder import Decoder
    from tokenloom.tasks.model.sampler import DecoderSampler
    from tokenloom.tasks.model.samples import Request, Sampling
    from tokenloom.tasks.train.batch import Batch
    from tokenloom.tasks.train.checkpoint import HostCopy
    from tokenloom.tasks.train.config import ComputeConfig, OptimizerConfig
    from tokenloom.tasks.train.distributed import Ranks
    from tokenloom.tasks.train.engine import Engine, RunSize

    (model := Decoder(config)).initialize(0)
    if recomputes is None:
        request = Request(tuple(range(config.context - 4)), tuple(range(rows)))
        DecoderSampler(model).sample([request], Sampling(4, 1.0, (), 0.95))
        return
    compute = ComputeConfig(micro_rows=rows, precision="fp32", compile=False, activation_checkpointing=recomputes)
    engine = Engine(
        model, Ranks(torch.device("cpu")), RunSize(2 * rows, config.context), OptimizerConfig(1e-4), compute
    )
    ids = np.random.default_rng(0).integers(1, config.vocab_size, (2 * rows, config.context + 1), np.int32)
    engine.step(engine.split(Batch.of(Ragged.of(list(ids[:rows])), 0)), 1e-4)
    _held = HostCopy(model, engine.optimizers, engine.ranks)
    engine.step(engine.split(Batch.of(Ragged.of(list(ids)), 0)), 1e-4)


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    device = Device("cpu", 0)
    for name, (config, rows, recomputes) in SHAPES.items():
        if recomputes is None:
            estimate = SamplingMemory("", config, config.context, rows).estimate(device, rows).bytes
        else:
            estimate = TrainingMemory("", config, config.context, rows).estimate(device, rows, recomputes).bytes
        with scratch() as folder:
            peak = measure([sys.executable, Path(__file__).resolve(), "--child", name], folder, CHILD_TUNING).peaks[0]
        error = estimate / peak - 1
        sizes = f"{estimate / GIB:.2f} GiB against {peak / GIB:.2f}"
        print(f"{name}: {sizes}, {error:+.0%} (20%: {verdict(abs(error) <= 0.2)})", flush=True)


if __name__ == "__main__":
    if sys.argv[1:2] == ["--child"]:
        work(*SHAPES[sys.argv[2]])
    else:
        main()
