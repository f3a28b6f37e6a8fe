"""Measures training on two CPU cores: its speed, its data loaders, its memory estimate, and packing conversations.

Each contender runs in a process of its own. Imports are local, so that none counts in another's time or memory.
"""

import itertools
import json
import os
import random
import statistics
import sysconfig
import time
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np

from benchmarks.harness import (
    SMOLLM2,
    code_source,
    in_child,
    materialize,
    run_parts,
    scratch,
    summary_of,
    text_source,
    tokenizer_of,
)
from tokenloom.tasks.common.workers import CHILD_TUNING
from tokenloom.tasks.model.config import ModelConfig
from tokenloom.tasks.model.memory import GIB, Device, SamplingMemory, TrainingMemory

SEQ_LEN = 2048
WARM_STEPS = 2
LOADER_PASSES = 5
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


def steps_of_tokenloom(settings: list[str]) -> list[float]:
    from tokenloom import load_recipe
    from tokenloom.tasks.train.loop import train
    from tokenloom.tasks.train.prepare import pretrain_job

    recipe = load_recipe("recipe.yaml", settings)
    steps = [each.values for each in train(pretrain_job(recipe)) if each.step]
    return [recipe.pretrain.batch_rows * SEQ_LEN / each["tokens_per_second"] for each in steps]


def steps_of_trainer(settings: list[str]) -> list[float]:
    from transformers import AutoConfig, AutoModelForCausalLM, Trainer, TrainerCallback, TrainingArguments

    from tokenloom import load_recipe
    from tokenloom.tasks.train.prepare import pretrain_job

    recipe = load_recipe("recipe.yaml", settings)
    job, block, ends = pretrain_job(recipe), recipe.pretrain, [time.perf_counter()]
    rows = np.concatenate([job.loader.batch(step).ids[:, :-1] for step in range(job.loader.steps)]).astype(np.int64)

    class Clock(TrainerCallback):
        def on_step_end(self, *_: object, **__: object) -> None:
            ends.append(time.perf_counter())

    arguments = TrainingArguments(
        "trainer",
        use_cpu=True,
        bf16=block.precision == "bf16",
        torch_compile=block.compile,
        optim="adamw_torch_fused",
        per_device_train_batch_size=block.micro_rows,
        gradient_accumulation_steps=block.batch_rows // block.micro_rows,
        num_train_epochs=1,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
    )
    config = AutoConfig.for_model(**json.loads(job.setup.files["config.json"]), use_cache=False)
    model = AutoModelForCausalLM.from_config(config)
    data = [{"input_ids": row, "labels": row} for row in rows]
    Trainer(model, arguments, train_dataset=data, callbacks=[Clock()]).train()
    return [end - start for start, end in itertools.pairwise(ends)]


def speed(corpus: Path, steps: int = 7, precision: str = "bf16", compile: bool = False) -> None:
    """Compares pretraining with `transformers`' model under `Trainer`, at the same shape and rows, both with AdamW.

    `Trainer` is spared the masks between documents. It runs as installed, and again with the allocator and OpenMP
    settings that Tokenloom gives its own processes. The rate is from the median step after the first two.
    """
    from tokenloom import load_recipe

    model, rows = load_recipe("nanocoder").model.model_dump(exclude_none=True), 2
    pretrain = {"batch_rows": rows, "micro_rows": 1, "stop_after_tokens": steps * rows * SEQ_LEN, "optimizer": "adamw"}
    compute = {"precision": precision, "compile": compile, "device": "cpu"}
    settings = [f"model={json.dumps(model)}", f"pretrain={json.dumps(pretrain | compute)}"]
    contenders = {
        "Tokenloom": (steps_of_tokenloom, CHILD_TUNING),
        "Trainer": (steps_of_trainer, {}),
        "Trainer with our settings": (steps_of_trainer, CHILD_TUNING),
    }
    with scratch() as folder:
        sources = {"code": code_source(0.75, [corpus / "code"]), "prose": text_source(0.25, [corpus / "prose"])}
        materialize(folder, total_tokens=1_000_000, holdout=0, tokenizer=tokenizer_of(corpus), sources=sources)
        for name, (function, env) in contenders.items():
            seconds, run = in_child(folder, function, settings, env=env)
            rate = rows * SEQ_LEN / statistics.median(seconds[WARM_STEPS:])
            print(f"{name}: {rate:,.0f} tokens/s, {run.peaks[0] / 1e9:.1f} GB", flush=True)


def loader(corpus: Path, bucket: str) -> None:
    """Times the data loaders alone, on a mixture that it builds in BUCKET, as `s3://NAME`, and then deletes.

    Each pass has a new loader, so it includes the wait for the first shard.
    """
    from torch.utils.data import DataLoader

    from tokenloom import MixtureDataset, load_recipe, run
    from tokenloom.storage.mixtures import mixture_folder
    from tokenloom.storage.store import Store
    from tokenloom.tasks.train.prepare import pretrain_job

    def of_loader() -> Iterator[int]:
        rows = pretrain_job(recipe).loader
        return (int(rows.batch(step).supervised.sum()) for step in range(rows.steps))

    def of_dataset() -> Iterator[int]:
        rows = MixtureDataset(mixture_folder(recipe).location)
        for batch in DataLoader(rows, 32, collate_fn=rows.collate):
            yield int((batch["targets"].numpy() >= 0).sum())

    total = int(0.96 * sum(summary_of(corpus)["tokens"]["code"].values()))
    with scratch() as folder:
        sources = {"code": code_source(1, [corpus / "code"])}
        mixture = {"total_tokens": total, "tokenizer": tokenizer_of(corpus), "sources": sources}
        settings = {"name": "loader", "store": f"{bucket}/{folder.name}", "mixture": mixture, "pretrain": {}}
        (folder / "recipe.yaml").write_text(json.dumps(settings))
        recipe = load_recipe(folder / "recipe.yaml")
    try:
        run(recipe, "mixture")
        for name, tokens_of in {"Pretraining's loader": of_loader, "MixtureDataset": of_dataset}.items():
            rates = []
            for _ in range(LOADER_PASSES):
                counts, start = tokens_of(), time.perf_counter()
                assert sum(counts) == total
                rates.append(total / (time.perf_counter() - start) / 1e6)
            print(f"{name}: {statistics.median(rates):.1f} M tokens/s ({min(rates):.0f} to {max(rates):.0f})")
    finally:
        Store(bucket).delete_folder(folder.name)


def work_on(shape: str) -> None:
    """Takes steps of two passes while a checkpoint's copy is held, or samples."""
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

    config, rows, recomputes = SHAPES[shape]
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


def memory() -> None:
    """Compares the memory estimates with the peak resident memory of real work."""
    device = Device("cpu", 0)
    for name, (config, rows, recomputes) in SHAPES.items():
        if recomputes is None:
            estimate = SamplingMemory("", config, config.context, rows).estimate(device, rows).bytes
        else:
            estimate = TrainingMemory("", config, config.context, rows).estimate(device, rows, recomputes).bytes
        with scratch() as folder:
            peak = in_child(folder, work_on, name, env=CHILD_TUNING)[1].peaks[0]
        print(f"{name}: {estimate / GIB:.2f} GiB against {peak / GIB:.2f}, {estimate / peak - 1:+.0%}", flush=True)


def conversations(count: int) -> Iterator[dict]:
    """One to three exchanges of log-normal lengths, cut from the installed Python source so that no text repeats."""
    from benchmarks.corpus import read_source

    draw, text, paths = random.Random(0), "", iter(sorted(Path(sysconfig.get_path("purelib")).rglob("*.py")))
    for _ in range(count):
        messages = []
        for role in ("user", "assistant") * draw.choice((1, 1, 1, 2, 3)):
            size = 1 + int(draw.lognormvariate(4.8 if role == "user" else 5.8, 0.8))
            while len(text) < size:
                found = (read_source(next(paths)) or "")[:200_000]
                text += "" if "<|" in found or "<fil" in found else found  # TRL would make special tokens of those
            messages.append({"role": role, "content": text[:size].strip()})
            text = text[size:]
        yield {"messages": messages}


def write_model(folder: Path) -> None:
    """SmolLM2's tokenizer on a tiny model. Both contenders use ChatML, since TRL needs its marks of the answers."""
    from tokenloom.tasks.model.decoder import Decoder
    from tokenloom.tasks.model.sources import WEIGHTS, Pretrained
    from tokenloom.tasks.model.weights import dump_weights
    from tokenloom.tasks.train.tokenizer_files import start_prompter, tokenizer_files

    prompter = replace(start_prompter(Pretrained(SMOLLM2)), template=None)
    model_config = ModelConfig(prompter.vocabulary.size, SEQ_LEN, 1, 8, 1, 1, 8, 8)
    files = {
        "config.json": model_config.to_config(0, 0),
        WEIGHTS: dump_weights(Decoder(model_config)),
        **tokenizer_files(prompter),
    }
    folder.mkdir()
    for name, data in files.items():
        (folder / name).write_bytes(data)


def packed_by_tokenloom(model: str, files: str) -> dict[str, float]:
    """All that `tokenloom sft` does with the data before its first step: check it, hash it and pack it."""
    from tokenloom.configs.schema import Recipe
    from tokenloom.tasks.stages.checks import preflight
    from tokenloom.tasks.stages.registry import stage_of
    from tokenloom.tasks.train.prepare import pack_conversations

    start, sft = time.perf_counter(), {"dataset": {"files": files}, "overlong": "cut", "holdout": 0}
    recipe = Recipe.model_validate(
        {"name": "a", "store": os.path.abspath("store"), "model": {"load": model}, "sft": sft}
    )
    preflight(recipe, ["sft"])
    stage_of(recipe, "sft").bind()
    prepared = pack_conversations(recipe)
    seconds, tally = time.perf_counter() - start, prepared.sets[""]
    return {"seconds": seconds, "tokens": tally.tokens, "supervised": tally.supervised, "fill": prepared.fill}


def packed_by_trl(model: str, files: str, processes: int) -> dict[str, float]:
    from datasets import load_dataset
    from trl import SFTConfig, SFTTrainer

    start = time.perf_counter()
    settings = {"packing": True, "assistant_only_loss": True, "max_length": SEQ_LEN + 1, "use_cpu": True, "bf16": False}
    config = SFTConfig("out", dataset_num_proc=processes if processes > 1 else None, report_to=[], **settings)
    rows = SFTTrainer(model, config, train_dataset=load_dataset("json", data_files=files)["train"]).train_dataset
    seconds, labels = time.perf_counter() - start, rows.with_format("arrow")[:]["labels"].combine_chunks().flatten()
    counts = {"tokens": len(labels), "supervised": int((labels.to_numpy() >= 0).sum())}
    return {"seconds": seconds, **counts, "fill": len(labels) / len(rows) / (SEQ_LEN + 1)}


def packing(count: int = 100_000, rounds: int = 3) -> None:
    """Compares the preparing of conversations for SFT with that of TRL's `SFTTrainer`."""
    contenders = {
        "Tokenloom": (packed_by_tokenloom,),
        "TRL, one process": (packed_by_trl, 1),
        "TRL, two processes": (packed_by_trl, 2),
    }
    results = {name: [] for name in contenders}
    with scratch() as folder:
        write_model(model := folder / "model")
        with (data := folder / "0.jsonl").open("w") as file:
            file.writelines(f"{json.dumps(each)}\n" for each in conversations(count))
        print(f"{count:,} conversations, {data.stat().st_size / 1e6:.0f} MB", flush=True)
        for _, (name, (function, *more)) in itertools.product(range(rounds), contenders.items()):
            with scratch() as own:
                results[name].append(in_child(own, function, model, data, *more))
    for name, runs in results.items():
        seconds, (found, run) = statistics.median(each["seconds"] for each, _ in runs), runs[0]
        counts = f"{found['tokens']:,} tokens, {found['supervised']:,} supervised, {found['fill']:.2%} full"
        print(f"{name}: {seconds:.1f} s, {counts}, {run.peaks[0] / 1e6:,.0f} MB")


if __name__ == "__main__":
    run_parts(speed, loader, memory, packing)
