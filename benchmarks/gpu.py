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
import subprocess
import sys
import tempfile
import time
import unittest
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
import safetensors.torch
import torch

from tokenloom.errors import TokenloomError
from tokenloom.storage.arrays import Ragged
from tokenloom.tasks.model.config import ModelConfig, round_up
from tokenloom.tasks.model.decoder import Decoder
from tokenloom.tasks.model.devices import choose_device, describe, peak_tflops, sampling_precision, should_compile
from tokenloom.tasks.model.memory import GIB, MemoryEstimate, RlMemory, SamplingMemory
from tokenloom.tasks.model.sampler import DecoderSampler
from tokenloom.tasks.model.samples import Request, Sampling
from tokenloom.tasks.model.weights import safetensors_parts
from tokenloom.tasks.rl.loss import Learner, LearnerConfig
from tokenloom.tasks.rl.publisher import WeightPublisher
from tokenloom.tasks.train.batch import Batch, Prefetcher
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
MOST_GRADIENT_ERROR, MOST_RATIO_ERROR = 0.1, 0.02
PROMPT_TOKENS, MEAN_SAMPLE = (8, 4) if REHEARSAL else (256, 256)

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
    suite = unittest.defaultTestLoader.loadTestsFromNames(["tests.gpu.checks", "tests.gpu.rl_checks"])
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


def rollout(sampler: DecoderSampler, config: ModelConfig, groups: int, number: int) -> list[list[SimpleNamespace]]:
    """Groups of 8, whose lengths are uneven since a share of the vocabulary ends a sample."""
    prompts = np.random.default_rng(number).integers(config.vocab_size, size=(groups, PROMPT_TOKENS)).tolist()
    requests = [Request(tuple(prompt), tuple(range(8 * at, 8 * at + 8))) for at, prompt in enumerate(prompts)]
    sampling = Sampling(2 * MEAN_SAMPLE, 1.0, tuple(range(config.vocab_size // MEAN_SAMPLE)))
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
    fit = SamplingMemory("", config, PROMPT_TOKENS + 2 * MEAN_SAMPLE, 8 * groups).fit(describe(device, precision))
    found = {"at_once": str(fit), "tokens_per_second": len(logprobs) / seconds, "entropy": -np.mean(logprobs)}
    return found | memory(fit, device)


def rl(config: ModelConfig, device: torch.device) -> Results:
    """A batch's rollout, its update and the hand-over of the weights, in turn on one device."""
    precision, groups = sampling_precision("auto", device), 2 if REHEARSAL else 32
    described, work = (
        describe(device, precision),
        RlMemory(config, PROMPT_TOKENS + 2 * MEAN_SAMPLE, 8 * groups, 2, False, True),
    )
    served, model = (model_of(config, device).place(device, precision) for _ in range(2))
    sampler, fit = DecoderSampler(served, work=work.sampling(described), device=described), work.trainer(described)
    if should_compile(None, device):
        model.compile_layers()
    if fit.recomputes:
        model.checkpoint_activations()
    settings = LearnerConfig(1e-6, 1.0, round_up(fit.rows * fit.tokens, 64), packed=True)
    learner = Learner(settings, model, None, Optimizers(model, OptimizerConfig(1e-6), Ranks(device)), Ranks(device))
    batches, metrics = [], []
    sampled = timed(lambda number: batches.append(rollout(sampler, config, groups, number)), device, 1, 1)
    trained = timed(lambda number: metrics.append(learner.update(batches[number])), device, 1, 1)
    publisher = WeightPublisher(served, copy=lambda tensor, _: (tensor, lambda: True))

    def hand_over(number: int) -> None:
        with tempfile.NamedTemporaryFile() as file:
            file.writelines(safetensors_parts(model.state_dict(), precision))
            file.flush()
            for name, tensor in safetensors.torch.load_file(file.name).items():
                publisher.stage(number + 1, name, tensor)
            publisher.publish(number + 1)

    tokens = sum(len(each.ids) for group in batches[-1] for each in group)
    found = {"rollout_seconds": sampled, "update_seconds": trained, "tokens_per_second": tokens / (sampled + trained)}
    found |= {"handover_seconds": timed(hand_over, device, 1, 1), "grad_norm": metrics[-1]["grad_norm"]}
    return (
        found
        | {"trainer": str(fit), "ratio": metrics[0]["ratio"]}
        | memory(work.sampling(described).fit(described), device)
    )


PARTS: dict[str, tuple[Callable[[ModelConfig, torch.device], Results], ModelConfig]] = {
    "checks": (checks, TINY),
    "nanocoder": (partial(training, rows=256, optimizer="muon"), NANOCODER),
    "minicoder": (partial(training, rows=256, optimizer="muon"), MINICODER),
    "sft": (partial(training, rows=2, optimizer="adamw"), QWEN3),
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
    elif found.get("gradient_error", 0) > MOST_GRADIENT_ERROR or abs(found.get("ratio", 1) - 1) > MOST_RATIO_ERROR:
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
