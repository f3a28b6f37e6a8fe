"""Every check and benchmark for one GPU: `python -m benchmarks.gpu`, from the repository's root.

It needs only torch, numpy, pyarrow, safetensors and transformers, and downloads nothing: weights and rows are random.
Each part runs in a process of its own, prints its results, and adds them to one file. A call ends within ten minutes,
and the next goes on with the parts that are left or have failed. A part fails if what it times computes wrong numbers.

MFU is tokens/s times `ModelConfig.flops_per_token`, over the device's dense bf16 peak. Each row is one document, so
that all the attention in that formula is really computed.
"""

import argparse
import json
import math
import os
import subprocess
import sys
import tempfile
import time
import unittest
import zlib
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import replace
from functools import partial, reduce
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
import safetensors.torch
import torch

from tokenloom.errors import TokenloomError
from tokenloom.storage.arrays import Ragged
from tokenloom.tasks.common.workers import WorkerGroup
from tokenloom.tasks.model.config import ModelConfig, round_up
from tokenloom.tasks.model.decoder import Decoder
from tokenloom.tasks.model.devices import choose_device, describe, peak_tflops, sampling_precision, should_compile
from tokenloom.tasks.model.memory import GIB, MemoryEstimate, RlMemory, SamplingMemory
from tokenloom.tasks.model.sampler import DecoderSampler
from tokenloom.tasks.model.samples import Request, Sampling
from tokenloom.tasks.model.sources import WEIGHTS
from tokenloom.tasks.model.weights import parse_weights, safetensors_parts
from tokenloom.tasks.rl.job import Handover, open_handover
from tokenloom.tasks.rl.loss import Learner, LearnerConfig
from tokenloom.tasks.rl.publisher import WeightPublisher
from tokenloom.tasks.train.batch import Batch, Prefetcher
from tokenloom.tasks.train.checkpoint import OPTIMIZER, BackgroundWriter, HostCopy
from tokenloom.tasks.train.config import ComputeConfig, OptimizerConfig
from tokenloom.tasks.train.distributed import Ranks
from tokenloom.tasks.train.engine import Engine, RunSize
from tokenloom.tasks.train.optim import Optimizers

REHEARSAL = "--rehearse" in sys.argv
NANOCODER = ModelConfig(32768, 2048, 12, 768, 12, 12, 64, 2560, tie_embeddings=False, family="qwen3")
MINICODER = ModelConfig(32768, 2048, 24, 1280, 20, 20, 64, 3328, tie_embeddings=False, family="qwen3")
QWEN3 = ModelConfig(151936, 32768, 28, 1024, 16, 8, 128, 3072, family="qwen3")
TINY = ModelConfig(1024, 32, 1, 64, 1, 1, 64, 64)
CALL_SECONDS, LATEST_START = 570, 240
WARM_STEPS, TIMED_STEPS = 2, 4
PEER_MICRO_ROWS = 8
MOST_ERRORS = {"gradient_error": 0.1, "ratio_error": 0.02, "resume_error": 1e-4}

Results = dict[str, Any]


def model_of(config: ModelConfig, device: torch.device) -> Decoder:
    """No matrix is zero, so every weight has a gradient."""
    torch.manual_seed(0)
    with device:
        model = Decoder(config).to(device)
    for weight in model.parameters():
        if weight.dim() == 2:
            torch.nn.init.normal_(weight, std=0.2 / math.sqrt(config.width))
    return model


def batch_of(config: ModelConfig, rows: int, step: int) -> Batch:
    return Batch.of(
        Ragged.of(
            list(np.random.default_rng(step).integers(1, config.vocab_size, (rows, config.context + 1), np.int32))
        ),
        0,
    )


def timed(
    step: Callable[[int], object], device: torch.device, warm: int = WARM_STEPS, steps: int = TIMED_STEPS
) -> float:
    """The seconds of a warm step."""
    for number in range(warm):
        step(number)
    torch.get_device_module(device).synchronize()
    start = time.perf_counter()
    for number in range(warm, warm + steps):
        step(number)
    torch.get_device_module(device).synchronize()
    return (time.perf_counter() - start) / steps


def speed(config: ModelConfig, tokens_per_second: float, device: torch.device) -> Results:
    peak = peak_tflops(device)
    mfu = peak and tokens_per_second * config.flops_per_token(config.context) / (peak * 1e12)
    return {"tokens_per_second": tokens_per_second, "mfu": mfu}


def memory(fit: MemoryEstimate, device: torch.device) -> Results:
    """The estimate beside PyTorch's own peaks, which leave out CUDA's context."""
    found = {
        "estimated_gib": fit.bytes / GIB,
        "estimated_parts": {name: size / GIB for name, size in fit.parts.items()},
    }
    if device.type == "cuda":
        found |= {
            "allocated_gib": torch.cuda.max_memory_allocated() / GIB,
            "reserved_gib": torch.cuda.max_memory_reserved() / GIB,
        }
    return found


def forget_peaks(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()


def checks(_: ModelConfig, device: torch.device) -> Results:
    torch.backends.cuda.matmul.allow_tf32 = False  # they compare with fp32
    suite = unittest.defaultTestLoader.loadTestsFromName("benchmarks.gpu_checks")
    done = unittest.TextTestRunner(verbosity=2).run(suite)
    failed = {str(test): text for test, text in done.failures + done.errors}
    return {"passed": done.testsRun - len(failed) - len(done.skipped)} | ({"error": failed} if failed else {})


def first_moments(engine: Engine, batch: Batch) -> dict[str, torch.Tensor]:
    """Takes a first step at a rate of zero, after which the optimizers hold a multiple of each weight's gradient."""
    engine.step(engine.split(batch), 0.0).wait()
    return {name: each.cpu().clone() for name, each in engine.optimizers.state() if name.endswith(("um", "avg"))}


def training(config: ModelConfig, device: torch.device, rows: int, optimizer: str) -> Results:
    """Steps on the defaults, with rows of the model's whole context. The first is held against eager fp32's."""
    rows = 2 if REHEARSAL else rows
    size, settings = RunSize(rows, config.context), OptimizerConfig(6e-4, optimizer, 0.1)
    short = replace(config, context=min(config.context, 2048))
    first, eager = batch_of(short, 2, 0), ComputeConfig(precision="fp32", attention="plain", compile=False)
    plain = first_moments(
        Engine(model_of(config, device), Ranks(device), RunSize(2, short.context), settings, eager), first
    )
    forget_peaks(device)
    engine = Engine(model_of(config, device), Ranks(device), size, settings, ComputeConfig())
    errors = [(each - plain[name]).norm() / plain[name].norm() for name, each in first_moments(engine, first).items()]
    staged = Prefetcher(lambda step: engine.split(batch_of(config, rows, step)), WARM_STEPS + TIMED_STEPS, 2)
    steps = []
    seconds = timed(lambda step: steps.append(engine.step(staged[step], 6e-4)), device)
    last = steps[-1].wait()
    found = {"engine": str(engine), "loss": last.losses[0] / last.tokens[0], "grad_norm": last.grad_norm}
    found["gradient_error"] = float(torch.stack(errors).max())
    return found | speed(config, rows * config.context / seconds, device) | memory(engine.fit, device)


def peer(config: ModelConfig, device: torch.device) -> Results:
    """`transformers`' compiled model under AdamW, on the same step."""
    from transformers import AutoConfig, AutoModelForCausalLM

    torch.backends.cuda.enable_cudnn_sdp(True)  # as PyTorch comes
    theirs = AutoConfig.for_model(**json.loads(config.to_config(0, 0)), use_cache=False)
    model, rows = AutoModelForCausalLM.from_config(theirs).to(device), 2 if REHEARSAL else 256
    optimizer = torch.optim.AdamW(model.parameters(), 6e-4, fused=True)
    forward = torch.compile(model, disable=REHEARSAL)
    parts = torch.tensor(batch_of(config, rows, 0).ids[:, :-1], device=device).long().split(PEER_MICRO_ROWS)

    def step(_: int) -> None:
        for ids in parts:
            with torch.autocast(device.type, torch.bfloat16):
                loss = forward(input_ids=ids, labels=ids).loss
            (loss / len(parts)).backward()
        norms.append(torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0))
        optimizer.step()
        optimizer.zero_grad()

    norms: list[torch.Tensor] = []
    return speed(config, rows * config.context / timed(step, device), device) | {"grad_norm": float(norms[-1])}


def sample_tokens(config: ModelConfig) -> int:
    """A prompt has an eighth of the context, and an answer up to twice that."""
    return 3 * config.context // 8


def rollout(sampler: DecoderSampler, config: ModelConfig, groups: int, number: int) -> list[list[SimpleNamespace]]:
    """Groups of 8, whose lengths are uneven since a share of the vocabulary ends a sample."""
    length = sample_tokens(config) // 3
    prompts = np.random.default_rng(number).integers(config.vocab_size, size=(groups, length)).tolist()
    requests = [Request(tuple(prompt), tuple(range(8 * at, 8 * at + 8))) for at, prompt in enumerate(prompts)]
    sampling = Sampling(2 * length, 1.0, tuple(range(config.vocab_size // length)))
    return [
        [SimpleNamespace(**vars(each), prompt_ids=prompt, reward=at % 2) for at, each in enumerate(group)]
        for prompt, group in zip(prompts, sampler.sample(requests, sampling), strict=True)
    ]


def sampling(config: ModelConfig, device: torch.device) -> Results:
    precision, groups, drawn = sampling_precision("auto", device), 2 if REHEARSAL else 128, []
    sampler = DecoderSampler(model_of(config, device).place_for_sampling(device, precision), fixed_shapes=True)
    forget_peaks(device)
    seconds = timed(lambda number: drawn.append(rollout(sampler, config, groups, number)), device, 1, 1)
    logprobs = [value for group in drawn[-1] for each in group for value in each.logprobs]
    fit = SamplingMemory("", config, sample_tokens(config), 8 * groups).fit(describe(device, precision))
    found = {"at_once": str(fit), "tokens_per_second": len(logprobs) / seconds, "entropy": -np.mean(logprobs)}
    return found | memory(fit, device)


def checkpoint(config: ModelConfig, device: torch.device) -> Results:
    """A checkpoint is copied to the host, and written to the temp folder while steps go on. Loaded, it repeats them."""
    rows, writer = 2 if REHEARSAL else 64, BackgroundWriter()
    settings = OptimizerConfig(6e-4, "muon", 0.1)
    engine = Engine(model_of(config, device), Ranks(device), RunSize(rows, config.context), settings, ComputeConfig())
    losses = []

    def step(number: int) -> None:
        losses.append(engine.step(engine.split(batch_of(config, rows, number)), 6e-4).wait().losses[0])

    def write(folder: Path, copy: HostCopy) -> None:
        start = time.perf_counter()
        for name, data in copy.files().items():
            with (folder / name).open("wb") as file:
                file.writelines([data] if isinstance(data, bytes) else data)
        found["write_seconds"] = time.perf_counter() - start

    def load(folder: Path) -> None:
        engine.model.load_state_dict(parse_weights((folder / WEIGHTS).read_bytes()))
        engine.optimizers.load_state(safetensors.torch.load((folder / OPTIMIZER).read_bytes()))

    def save(folder: Path) -> None:
        writer.submit(write, folder, HostCopy(engine.model, engine.optimizers, engine.ranks))

    found = {"step_seconds": timed(step, device)}
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        found["stall_seconds"] = timed(lambda _: save(folder), device, 0, 1)
        found["step_seconds_while_writing"] = timed(step, device, 0, 3)
        writer.wait()
        found["gib"] = sum(each.stat().st_size for each in folder.iterdir()) / GIB
        found["load_seconds"] = timed(lambda _: load(folder), device, 0, 1)
    timed(step, device, 0, 3)
    found["resume_error"] = float(np.abs(np.divide(losses[-3:], losses[-6:-3]) - 1).max())
    return found | memory(engine.fit, device)


class RlWorker:
    """What RL's two processes share: one device, which they divide by the memory estimate, and the hand-over."""

    def __init__(self, config: ModelConfig, device: torch.device, groups: int, handover: Handover) -> None:
        self.config, self.device, self.groups, self.handover = config, choose_device(device.type), groups, handover
        self.precision = sampling_precision("auto", device)
        self.described = replace(describe(device, self.precision), compiles=should_compile(None, device))
        self.work = RlMemory(config, sample_tokens(config), 8 * groups, 1, has_reference=False, shares_device=True)
        self.model = model_of(config, device).place(device, self.precision)
        self.fit = self.prepare()
        forget_peaks(device)

    def prepare(self) -> MemoryEstimate:
        raise NotImplementedError

    def timed(self, method: str, *args: Any) -> tuple[float, Any]:
        found = []
        return timed(lambda _: found.append(getattr(self, method)(*args)), self.device, 0, 1), found[0]

    def checksum(self) -> int:
        """Of the weights as the sampler should hold them."""
        return reduce(lambda crc, part: zlib.crc32(part, crc), self.weights(), 0)

    def weights(self) -> Iterator[bytes | memoryview]:
        return safetensors_parts(self.model.state_dict(), self.precision)

    def memory(self) -> Results:
        return {"at_once": str(self.fit)} | memory(self.fit, self.device)


class RlSampler(RlWorker):
    def prepare(self) -> MemoryEstimate:
        work = self.work.sampling(self.described)
        self.sampler = DecoderSampler(self.model, work=work, device=self.described)
        self.publisher = WeightPublisher(self.model, copy=lambda tensor, _: (tensor, lambda: True))
        fit = work.fit(self.described)
        return replace(fit, parts={name: size for name, size in fit.parts.items() if name != "the trainer"})

    def take(self, version: int) -> None:
        for name, tensor in safetensors.torch.load_file(self.handover.path_of(version)).items():
            self.publisher.stage(version, name, tensor)
        self.publisher.publish(version)

    def rollout(self, number: int) -> list[list[SimpleNamespace]]:
        return rollout(self.sampler, self.config, self.groups, number)


class RlTrainer(RlWorker):
    def prepare(self) -> MemoryEstimate:
        model, ranks, fit = self.model, Ranks(self.device), self.work.trainer(self.described)
        if self.described.compiles:
            model.compile_layers()
        if fit.recomputes:
            model.checkpoint_activations()
        settings = LearnerConfig(1e-5, 1.0, round_up(fit.rows * fit.tokens, 64), packed=True)
        self.update = Learner(settings, model, None, Optimizers(model, OptimizerConfig(1e-5), ranks), ranks).update
        return fit

    def hand_over(self, version: int) -> None:
        self.handover.put(version, self.weights(), on_part=len)


def rl(config: ModelConfig, device: torch.device) -> Results:
    """RL's sampler and trainer as two processes on one device. They take a batch in turn, and then one at once."""
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [os.getcwd(), os.environ.get("PYTHONPATH")]))
    with ExitStack() as held:
        handover, found = held.enter_context(open_handover(max_lag=1)), {}
        job = config, device, 2 if REHEARSAL else 32, handover
        sampler, trainer = (
            held.enter_context(WorkerGroup(name, f"benchmarks.gpu:{name}", *job, descriptors=handover.descriptors))
            for name in ("RlSampler", "RlTrainer")
        )
        for version in (1, 2):  # the first round warms up
            found["rollout_seconds"], batch = sampler.call("timed", "rollout", version)
            found["update_seconds"], metrics = trainer.call("timed", "update", batch)
            found["hand_over_seconds"], _ = trainer.call("timed", "hand_over", version)
            found["take_seconds"], _ = sampler.call("timed", "take", version)
        in_turn, tokens = sum(found.values()), sum(len(each.ids) for group in batch for each in group)
        if sampler.call("checksum") != trainer.call("checksum"):
            found["error"] = "The sampler did not get the trainer's weights."

        start = time.perf_counter()
        updating = held.enter_context(ThreadPoolExecutor(1)).submit(trainer.call, "update", batch)
        sampler.call("rollout", 2)
        updating.result()
        found["seconds_at_once"] = time.perf_counter() - start
        found |= {
            "tokens_per_second": tokens / in_turn,
            "grad_norm": metrics["grad_norm"],
            "ratio_error": abs(metrics["ratio"] - 1),
        }
        return found | {"sampler": sampler.call("memory"), "trainer": trainer.call("memory")}


PARTS: dict[str, tuple[Callable[[ModelConfig, torch.device], Results], ModelConfig]] = {
    "checks": (checks, TINY),
    "nanocoder": (partial(training, rows=256, optimizer="muon"), NANOCODER),
    "minicoder": (partial(training, rows=256, optimizer="muon"), MINICODER),
    "sft": (partial(training, rows=2, optimizer="adamw"), QWEN3),
    "checkpoint": (checkpoint, MINICODER),
    "sampler": (sampling, MINICODER),
    "rl": (rl, replace(QWEN3, context=2048)),
    "nanocoder-transformers": (peer, NANOCODER),
    "minicoder-transformers": (peer, MINICODER),
}


def run_part(name: str, seconds: float) -> Results:
    command = [sys.executable, "-m", "benchmarks.gpu", "--child", name]
    try:
        done = subprocess.run(command, capture_output=True, text=True, timeout=seconds, check=False)
    except subprocess.TimeoutExpired:
        return {"error": f"It took over {seconds:.0f} s."}
    return {"error": done.stderr[-4000:]} if done.returncode else json.loads(done.stdout.splitlines()[-1])


def measure(name: str) -> Results:
    part, config = PARTS[name]
    try:
        found = part(TINY if REHEARSAL else config, choose_device("cpu" if REHEARSAL else "cuda"))
    except TokenloomError as error:
        return {"error": str(error)}
    if broken := [key for key, value in found.items() if isinstance(value, float) and not math.isfinite(value)]:
        found["error"] = f"Its {broken[0]} is not finite."
    elif any(found.get(key, 0) > most for key, most in MOST_ERRORS.items()):
        found["error"] = "It disagrees with the plain computation."
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"Of {', '.join(PARTS)}. The default is those that the file lacks.")
    parser.add_argument("--out", type=Path, default=Path("gpu.json"))
    parser.add_argument("--rehearse", action="store_true", help="tiny models on the CPU, which measures nothing")
    options, start = parser.parse_args(), time.monotonic()
    if unknown := set(options.parts) - set(PARTS):
        parser.error(f"There is no part {min(unknown)}.")
    if not REHEARSAL and not torch.cuda.is_available():
        parser.error("PyTorch sees no GPU.")
    results = json.loads(options.out.read_text()) if options.out.exists() else {}
    results["machine"] = {"torch": torch.__version__, "device": "cpu" if REHEARSAL else torch.cuda.get_device_name()}
    left = options.parts or [name for name in PARTS if "error" in results.get(name, ["error"])]
    while left and (REHEARSAL or time.monotonic() - start < LATEST_START):
        name = left.pop(0)
        results[name] = measure(name) if REHEARSAL else run_part(name, CALL_SECONDS - (time.monotonic() - start))
        options.out.write_text(json.dumps(results, indent=1))
        print(name, json.dumps(results[name], indent=1), flush=True)
    if left:
        print(f"Run it again for the parts that are left: {' '.join(left)}")
    if failed := [name for name, found in results.items() if "error" in found]:
        sys.exit(f"These parts failed: {', '.join(failed)}. See {options.out}.")


if __name__ == "__main__":
    if sys.argv[1:2] == ["--child"]:
        print(json.dumps(measure(sys.argv[2])))
    else:
        main()
